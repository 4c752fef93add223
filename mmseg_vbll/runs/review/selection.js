// Which images the place asks for, and in which order.

const RANK_MEANINGS = {
  review_rank: "The images most likely to be predicted wrongly",
  label_next_rank: "The images to label next",
  mistake_rank: "The masks that most likely hold a mistake",
};
const askedClass = () => (askedNumber("class") in run.classes ? askedNumber("class") : null);
const classRow = (image, label) => image.classes.find(([index]) => index === label);
// The classes that the mask has and the prediction lacks: the chosen one or, with none chosen, any.
const missedIn = (image, chosen) => image.classes.flatMap(([label, share]) => (!share && label in run.classes && (chosen ?? label) === label ? [label] : []));
const GROUPS = {
  review: ["to review", (image) => image.decision === "review"],
  accept: ["accepted", (image) => image.decision === "accept"],
  audited: ["audited", (image) => image.decision === "audited"],
  "verdict-good": ["judged good", (image) => image.verdict === "good"],
  "verdict-bad": ["judged bad", (image) => image.verdict === "bad" || image.verdict === "missing"],
  "verdict-missing": ["drawn, but not judged", (image) => image.verdict === "missing"],
  missed: ["with a missed class", (image, label) => missedIn(image, label).length],
  good: ["marked good", (image) => markOf(image) === "good"],
  bad: ["marked bad", (image) => markOf(image) === "bad"],
  unmarked: ["not marked", (image) => !markOf(image)],
};
const FILTER_KEYS = ["show", "unfamiliar", "class", "filter", "least", "most", "search"];
const NO_FILTERS = Object.fromEntries([...FILTER_KEYS, "decision", "page"].map((key) => [key, ""]));

// A measure reads a number from an image. With `lowFirst`, its low values are the ones to look at.
const COLUMN_MEASURES = run.columns.map((name, index) => ({
  name,
  title: spoken(name),
  of: (image) => image.values[index],
  lowFirst: /(_rank|(^|_)dice)$/.test(name) || run.scales[name.replace(/^mean_/, "")]?.low_is_uncertain,
  meaning: run.meanings[name] ?? RANK_MEANINGS[name] ?? (name.startsWith("mean_") ? "The mean of that map" : `By ${spoken(name)}`),
}));
const measureText = (measure, image) => (measure.of(image) == null && measure.name.endsWith("_rank") ? "unranked" : figure(measure.of(image)));

const askedGroup = () => (Object.hasOwn(GROUPS, asked("show")) ? asked("show") : "");

function measures() {
  const label = askedClass(), name = run.classes[label], all = COLUMN_MEASURES.filter(({ name }) => name !== "unfamiliar");
  if (label === null) return all;
  // The model is often sure that a class is absent when it has missed it, and its own scores are then the best.
  const field = (position, ifMissed) => (image) => (missedIn(image, label).length ? ifMissed : classRow(image, label)?.[position]);
  all.push(
    { name: "share", title: `share of ${name}`, of: field(1, 0), meaning: "Its predicted area", ofClass: true },
    { name: "doubt", title: `uncertainty in ${name}`, of: field(2, 1), meaning: "1 − confidence on it", ofClass: true },
  );
  const dice = { name: "class_dice", title: `expected Dice of ${name}`, of: field(3, 0), meaning: "Its expected Dice", ofClass: true };
  return columnIndex.has("expected_dice") ? [...all, { ...dice, lowFirst: true }] : all;
}

const askedMeasure = (key) => measures().find(({ name }) => name === asked(key));

// `compute`, which runs again only when `keyOf` gives something new.
function remembered(keyOf, compute) {
  let key, value;
  return () => {
    const now = JSON.stringify(keyOf());
    if (now !== key) [key, value] = [now, compute()];
    return value;
  };
}

const sortedImages = remembered(
  () => [asked("sort"), asked("reverse"), askedClass()],
  () => {
    const measure = askedMeasure("sort"), direction = asked("reverse") ? -1 : 1;
    if (asked("sort") === "name") {
      const { compare } = new Intl.Collator(undefined, { numeric: true });
      return [...images].sort((a, b) => direction * compare(a.name, b.name));
    }
    const label = askedClass(), missedFirst = label !== null && (!measure || ["review_rank", "expected_dice"].includes(measure.name));
    const keyOf = (image) => (missedFirst && missedIn(image, label).length ? -1 : measure ? measure.of(image) : image.row);
    // An image that lacks the score goes last either way.
    const sign = !measure || measure.lowFirst ? direction : -direction, keys = new Float64Array(images.length);
    for (const image of images) keys[image.row] = sign * (keyOf(image) ?? sign * Number.MAX_VALUE);
    return [...images].sort((a, b) => keys[a.row] - keys[b.row]);
  },
);

// macOS stores é as two characters, and a keyboard types one.
const folded = (text) => text.toLowerCase().normalize("NFC");

// A name has no suffix, and only the folders that tell images apart. What is pasted may be a whole path, in quotes.
function matcherOf(search) {
  const stem = `/${search.replace(/^["']|["']$/g, "").replaceAll("\\", "/").replace(/\.([a-z]\w{0,3})?$/, "")}`;
  return (name) => name.includes(search) || name.endsWith(stem.slice(1)) || stem.endsWith(`/${name}`);
}

function conditions() {
  const text = folded(asked("search")).trim(), matches = matcherOf(text), label = askedClass(), measure = askedMeasure("filter");
  const least = askedNumber("least") ?? -Infinity, most = askedNumber("most") ?? Infinity;
  const group = askedGroup(), inRange = (value) => value != null && value >= least && value <= most;
  return [
    group && ((image) => GROUPS[group][1](image, label)),
    asked("unfamiliar") && columnIndex.has("unfamiliar") && ((image) => scoreOf(image, "unfamiliar")),
    label !== null && ((image) => classRow(image, label)),
    measure && (least > -Infinity || most < Infinity) && ((image) => inRange(measure.of(image))),
    text && ((image) => matches((image.folded ??= folded(image.name)))),
  ].filter(Boolean);
}

let marksListed;
const shownImages = remembered(
  () => {
    // Marking an image must not take it out of the list that the viewer is walking.
    if (!askedImage() || marksListed === undefined) marksListed = marks.changes;
    return [marksListed, ...[...FILTER_KEYS, "sort", "reverse"].map(asked)];
  },
  // No filter applies to the audit, as part of it chosen by a score would be no random sample.
  () => (inAudit() ? [...auditSample] : conditions().reduce((list, holds) => list.filter(holds), [...sortedImages()])),
);
