// The cards. They are made a batch at a time as the page scrolls, so that thousands of images stay quick.

const BATCH = 60;
const RANK_MEANINGS = {
  review_rank: "The images most likely to be predicted wrongly",
  label_next_rank: "The images least familiar to the model, by epistemic uncertainty and novelty",
  mistake_rank: "The masks that most likely hold a mistake",
};
let shown = [];

// How to read each score from an image, and whether its low values are the ones to look at.
function measures() {
  const all = run.columns.map((name) => ({
    name,
    title: spoken(name),
    of: (image) => image.scores[name],
    lowFirst: name.endsWith("_rank") || run.scales[name.replace(/^mean_/, "")]?.low_is_uncertain,
    meaning: run.meanings[name] ?? RANK_MEANINGS[name] ?? "The mean of that map over the image",
  }));
  if (byId("class").value === "") return all;
  const label = Number(byId("class").value), own = (image) => image.classes.get(label), name = run.classes[label];
  return [
    ...all,
    { name: "share", title: `share of ${name}`, of: (image) => own(image)?.share, meaning: "Its predicted area" },
    { name: "doubt", title: `uncertainty in ${name}`, of: (image) => own(image)?.doubt, meaning: "1 − confidence on it" },
  ];
}

function fillChoices() {
  for (const [id, extra] of [["sort", [new Option("name", "name")]], ["filter", []]]) {
    const options = [...measures().map(({ title, name }) => new Option(title, name)), ...extra];
    const wanted = [byId(id).value, "error_rate", "review_rank"];
    byId(id).replaceChildren(...options);
    byId(id).value = wanted.find((name) => options.some((option) => option.value === name));
  }
}

const chosen = (id) => measures().find(({ name }) => name === byId(id).value);

function card(image, index, measure) {
  const button = element("button", { className: "card", title: image.name, onclick: () => openViewer(shown, index) });
  if (run.outputs.includes("review")) {
    button.append(element("img", { loading: "lazy", alt: "", src: fileOf(image, "review", ".jpg") }));
  }
  const score = measure ? `${measure.title} ${figure(measure.of(image))}` : "";
  button.append(element("b", {}, image.name), element("span", {}, score));
  return button;
}

function cardAt(index) {
  const gallery = byId("gallery"), first = gallery.children.length, measure = chosen("sort");
  if (index >= first) {
    gallery.append(...shown.slice(first, index + BATCH).map((image, more) => card(image, first + more, measure)));
  }
  return gallery.children[index];
}

function matches() {
  const text = byId("search").value.toLowerCase(), label = byId("class").value, measure = chosen("filter");
  const least = byId("least").valueAsNumber, most = byId("most").valueAsNumber;
  const inRange = (value) => (value == null ? isNaN(least) && isNaN(most) : !(value < least || value > most));
  return images.filter(
    (image) =>
      image.name.toLowerCase().includes(text) &&
      (label === "" || image.classes.has(Number(label))) &&
      inRange(measure.of(image)),
  );
}

function refresh() {
  const measure = chosen("sort"), collator = new Intl.Collator(undefined, { numeric: true });
  const direction = byId("reverse").checked ? -1 : 1;
  const key = (image) => (measure.of(image) ?? NaN) * (measure.lowFirst ? direction : -direction);
  // An image that lacks the score goes last either way.
  shown = matches().sort((a, b) =>
    measure ? isNaN(key(a)) - isNaN(key(b)) || key(a) - key(b) || 0 : direction * collator.compare(a.name, b.name),
  );
  byId("count").textContent = `${shown.length} of ${images.length} images`;
  const third = run.columns.includes("error_rate") ? "errors" : "uncertainty";
  const about = measure ? `${measure.meaning}${direction > 0 ? ", worst first" : ""}. ` : "";
  byId("meaning").textContent = `${about}Each card shows the image, its prediction and its ${third}.`;
  byId("gallery").replaceChildren();
  cardAt(0);
}

byId("gallery").addEventListener("keydown", (event) => {
  const gallery = byId("gallery"), index = [...gallery.children].indexOf(event.target);
  const columns = getComputedStyle(gallery).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (!step) return;
  event.preventDefault();
  cardAt(index + step)?.focus();
});
document.addEventListener("keydown", (event) => {
  if (byId("viewer").open || event.target.matches("input, select")) return;
  if (event.key === "/") byId("search").focus();
  else if (event.key === "ArrowRight" && event.target === document.body) cardAt(0)?.focus();
  else return;
  event.preventDefault();
});
byId("viewer").addEventListener("close", () => cardAt(viewer.index).focus());

const nearEnd = new IntersectionObserver(
  ([entry]) => {
    if (!entry.isIntersecting || !cardAt(byId("gallery").children.length)) return;
    // On a tall screen the end can still be in view, which would not be reported again.
    nearEnd.unobserve(entry.target);
    nearEnd.observe(entry.target);
  },
  { rootMargin: "1000px" },
);

byId("class-choice").hidden = !run.classes.length;
byId("class").append(new Option("any", ""), ...run.classes.map((name, label) => new Option(name, label)));
byId("class").addEventListener("input", fillChoices);
document.querySelector("header").addEventListener("input", refresh);
fillChoices();
refresh();
nearEnd.observe(byId("more"));
