// The run's objects: their decisions, which of them the place asks for, and their cards.

// By the letters of decisions.js. On the image, a line's dashes tell them apart as well as its colour.
const OUTCOMES = {
  r: { title: "review", badge: "review", colour: [255, 160, 40], dashes: [6, 4] },
  a: { title: "accept", badge: "accept", colour: [80, 255, 120] },
  t: { title: "judged real", badge: "verdict-good", colour: [110, 200, 255], dashes: [16, 3] },
  f: { title: "judged false", badge: "verdict-bad", colour: [255, 90, 110], dashes: [2, 4] },
};
const outcomes = new Map(Object.entries(decisions.objects?.outcomes ?? {}));
const outcomeOf = (image, number) => OUTCOMES[outcomes.get(image.name)?.[number - 1]];

// Those that the gallery holds, the least sure first. The viewer gets all of an image's from its script.
const objects = (run.objects?.listed ?? []).map(([row, number, label, confidence]) => {
  return { image: images[row], number, label, confidence, outcome: outcomeOf(images[row], number) };
});
const inObjects = () => Boolean(run.objects) && asked("view") === "objects" && !inAudit();
const askedObject = (image) => (inObjects() ? objects.find((each) => each.image === image && `${each.number}` === asked("object")) : undefined);
const objectName = ({ label, number }) => `${run.objects.names[label]} ${number}`;

const shownObjects = remembered(
  () => ["class", "decision", "search", "reverse"].map(asked),
  () => {
    const text = folded(asked("search")).trim(), matches = matcherOf(text);
    const label = Object.hasOwn(run.objects.names, asked("class")) ? Number(asked("class")) : null;
    const outcome = outcomes.size > 0 && Object.hasOwn(OUTCOMES, asked("decision")) && OUTCOMES[asked("decision")];
    const named = new Set(images.filter(({ name }) => !text || matches(folded(name))));
    const list = objects.filter((each) => named.has(each.image) && (label ?? each.label) === each.label && (!outcome || each.outcome === outcome));
    return asked("reverse") ? list.reverse() : list;
  },
);

function objectsExplanation() {
  const { count, ends, step } = run.objects;
  if (!count) return "The model found no objects.";
  return [
    `The ${asked("reverse") ? "surest" : "least sure"} objects come first.`,
    count > objects.length ? `Of each class, this gallery holds only the ${ends} least sure and the ${ends} surest. The viewer and objects.csv have all.` : "",
    step > 1 ? `Large images are shown up to ${step} times coarser than they are, so small objects look blurred. The outlines are exact.` : "",
  ].join(" ");
}

function objectCard(object) {
  const onclick = () => go(placeOf(object), { step: true }), { outcome } = object, side = Math.round(160 * devicePixelRatio);
  const crop = run.outputs.includes("review") ? [element("canvas", { width: side, height: side })] : [];
  const badge = outcome ? [element("span", { className: `badge ${outcome.badge}` }, outcome.title)] : [];
  const facts = element("span", { className: "facts" }, ...badge, element("span", {}, `confidence ${object.confidence.toFixed(3)}`));
  const { name } = object.image;
  return element("button", { className: "card", title: name, onclick }, ...crop, element("b", {}, objectName(object)), facts, element("small", {}, name));
}

// A scene's script is large, and has every page's objects, so the last one is kept.
let cropped = {};

// Fills the cards an image at a time, until others take their place.
async function drawCrops(shown, cards) {
  for (const image of new Set(shown.map((object) => object.image))) {
    if (cropped.image !== image) cropped = { image, loading: loadPicture(image).catch(() => null) };
    const content = await cropped.loading;
    if (!cards[0].isConnected) return;
    shown.forEach((object, index) => {
      if (object.image !== image) return;
      const canvas = cards[index].firstChild, whole = content?.objects[object.number - 1];
      if (whole) drawCrop(canvas, content.picture, whole);
      else canvas.replaceWith(element("span", { className: "missing" }, `review/${image.name}.js is missing or damaged.`));
    });
  }
}

function showObjectDecisions() {
  const letters = [...outcomes.values()].join(""), box = byId("objects-decided"), { promise } = decisions.objects;
  const buttons = Object.entries(OUTCOMES).flatMap(([decision, { title, badge }]) => {
    const count = letters.length - letters.replaceAll(decision, "").length;
    const onclick = () => go({ ...NO_FILTERS, view: "objects", decision }, { step: true });
    return count || decision === "a" ? [element("button", { className: `badge ${badge}`, onclick }, `${title[0].toUpperCase()}${title.slice(1)}: ${count}`)] : [];
  });
  const key = ({ title, colour, dashes = [1, 0] }) => {
    const background = `repeating-linear-gradient(90deg, ${cssColour(colour)} 0 ${dashes[0]}px, #000 0 ${dashes[0] + dashes[1]}px)`;
    return element("span", {}, element("i", { style: `background:${background}` }), title);
  };
  byId("outcomes").append(...Object.values(OUTCOMES).map(key));
  box.hidden = false;
  box.querySelector("b").after(...buttons);
  box.querySelector("p").textContent = promise ?? (letters.includes("r") ? "No object can be accepted. The command that decided prints why." : "");
}

if (outcomes.size) showObjectDecisions();
for (const button of byId("views").children) button.onclick = () => go({ view: button.value, page: "" }, { step: true });
document.body.classList.toggle("has-objects", Boolean(run.objects));
