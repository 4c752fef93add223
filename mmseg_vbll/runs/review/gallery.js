// The cards, a page at a time, so that any place among many thousands of images is quick to reach.

const PAGE = 120;
const gallery = { list: null, page: 0 };
const shownCards = () => (inObjects() ? shownObjects() : shownImages());

// An image's mark, decision, verdict and main scores. The audit shows the mark alone, as the rest would sway it.
function factsOf(image, measure) {
  const badge = (kind, text = kind) => element("span", { className: `badge ${kind}` }, text);
  const facts = markOf(image) ? [badge(markOf(image))] : [];
  if (inAudit()) return facts;
  if (image.decision) facts.push(badge(image.decision, image.decision + (image.auditDice == null ? "" : `, Dice ${figure(image.auditDice)}`)));
  if (image.verdict) facts.push(badge(`verdict-${image.verdict}`, image.verdict === "missing" ? "not judged, so bad" : `judged ${image.verdict}`));
  const missed = missedIn(image, askedClass()).map((label) => run.classes[label]);
  if (missed.length) facts.push(badge("missed", `missed: ${missed.length > 3 ? `${missed.length} classes` : missed.join(", ")}`));
  if (scoreOf(image, "unfamiliar")) facts.push(badge("unfamiliar"));
  const named = (...names) => COLUMN_MEASURES.filter(({ name }) => names.includes(name));
  const main = columnIndex.has("expected_dice") ? named("expected_dice", "dice") : named("review_rank", "error_rate");
  const scores = [...new Set([measure, ...main].filter(Boolean))];
  return [...facts, ...scores.map((own) => element("span", {}, `${own.title} ${measureText(own, image)}`))];
}

function card(image, measure) {
  const onclick = () => go(placeOf(image), { step: true });
  const button = element("button", { className: "card", title: image.name, onclick });
  if (run.outputs.includes("review")) {
    const onerror = ({ target }) => target.replaceWith(element("span", { className: "missing" }, `review/${image.name}.jpg is missing or damaged.`));
    // The audit crops the last of the thumbnail's three tiles, which has the errors or the uncertainty.
    const style = inAudit() ? `aspect-ratio: ${(1.98 * image.width) / image.height}` : "";
    button.append(element("img", { loading: "lazy", alt: "", style, onerror, src: fileOf(image, "review", ".jpg") }));
  }
  button.append(element("b", {}, image.name), element("span", { className: "facts" }, ...factsOf(image, measure)));
  return button;
}

function explanation() {
  if (inObjects()) return objectsExplanation();
  if (inAudit()) return "The sample is in random order, and its scores, maps and masks are hidden. Mark an image good if you would use its prediction as it is.";
  const measure = askedMeasure("sort"), third = columnIndex.has("error_rate") ? "errors" : "uncertainty";
  const lowFirst = Boolean(measure?.lowFirst) !== Boolean(asked("reverse"));
  let order = asked("sort") === "name" ? "" : `The images to review come ${asked("reverse") ? "last" : "first"}. `;
  if (measure?.name.endsWith("_rank")) order = `${measure.meaning} come ${lowFirst ? "first" : "last"}. `;
  else if (measure) order = `${measure.meaning}. ${lowFirst ? "Lowest" : "Highest"} first. `;
  return `${order}Each card shows the image, its prediction and its ${third}.`;
}

function renderGallery() {
  const list = shownCards(), pages = Math.max(Math.ceil(list.length / PAGE), 1);
  const page = clamp(Math.floor(askedNumber("page") ?? 1), 1, pages), measure = askedMeasure("sort");
  byId("page").value = page;
  if (list === gallery.list && page === gallery.page) return;
  Object.assign(gallery, { list, page });
  const [all, kind, cardOf] = inObjects() ? [run.objects.count, "object", objectCard] : [images.length, "image", card];
  const shown = list.slice((page - 1) * PAGE, page * PAGE), cards = shown.map((each) => cardOf(each, measure));
  byId("count").textContent = `${list.length} of ${all} ${kind}s`;
  byId("meaning").textContent = list.length || inObjects() ? explanation() : "";
  byId("no-match").hidden = list.length > 0 || !all;
  byId("no-match").firstChild.textContent = `No ${kind} matches. `;
  byId("gallery").replaceChildren(...cards);
  if (inObjects() && run.outputs.includes("review")) drawCrops(shown, cards);
  byId("pages").hidden = pages === 1;
  byId("pages").querySelector("span").textContent = `of ${pages}`;
  byId("previous-page").disabled = page === 1;
  byId("next-page").disabled = page === pages;
}

// Focuses the card at this index of the whole list, turning the page if need be.
function focusCard(index) {
  if (!gallery.list[index]) return;
  const page = Math.floor(index / PAGE) + 1;
  if (page !== gallery.page) go({ page });
  const own = byId("gallery").children[index % PAGE];
  own.focus();
  // After Back, the browser goes on to restore where the page was scrolled to.
  setTimeout(() => own.scrollIntoView({ block: "nearest" }));
}

function turnTo(page) {
  go({ page }, { step: true });
  scrollTo(0, 0);
}

byId("previous-page").onclick = () => turnTo(gallery.page - 1);
byId("next-page").onclick = () => turnTo(gallery.page + 1);
byId("page").onchange = ({ target }) => turnTo(target.value);
byId("gallery").addEventListener("keydown", (event) => {
  const cards = byId("gallery"), index = (gallery.page - 1) * PAGE + [...cards.children].indexOf(event.target);
  const columns = getComputedStyle(cards).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  // Alt and an arrow is the browser's Back or Forward.
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  focusCard(index + step);
});
document.addEventListener("keydown", (event) => {
  if (byId("viewer").open || event.target.matches("input, select") || event.altKey || event.metaKey) return;
  if (event.key === "/") byId("search").focus();
  else if (event.key === "ArrowRight" && event.target === document.body) focusCard((gallery.page - 1) * PAGE);
  else return;
  event.preventDefault();
});
