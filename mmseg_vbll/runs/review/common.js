// The run's images, and small helpers. Text enters the page only through `element`, so it is never markup.

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const tableRow = (cells, tag = "td") => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const spoken = (name) => name.replaceAll("_", " ").replace(/\bdice\b/, "Dice").replace(/ m2$/, " in m²");
const cssColour = (colour) => `rgb(${colour.join(" ")})`;
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const setTexts = (selector, text) => document.querySelectorAll(selector).forEach((own) => (own.textContent = text));
const warn = (text) => byId("warnings").append(element("p", { className: "warning" }, text));

function figure(value) {
  if (value == null) return "–";
  if (typeof value === "boolean") return value ? "yes" : "no";
  return Number.isInteger(value) || Math.abs(value) >= 999 ? value.toFixed(0) : value.toPrecision(3);
}

const run = JSON.parse(byId("run").textContent);
byId("run").remove();
// Each row of `classes` is a class's index, share, doubt and expected Dice. With a share of 0, only the mask has it.
const images = run.images.map(([name, [height, width], values, classes], row) => ({ name, height, width, values, classes, row }));
const imageNamed = new Map(images.map((image) => [image.name, image]));
const columnIndex = new Map(run.columns.map((name, index) => [name, index]));
const scoreOf = (image, column) => image.values[columnIndex.get(column)];

// Browsers keep files across a reload, even on file://, and a rerun writes new ones under the same names.
const FRESH = `?${Date.now()}`;

function fileOf(image, folder, suffix) {
  // Python spells a byte of a name that is not UTF-8 as a lone surrogate.
  const encoded = [...image.name].map((character) => {
    const code = character.codePointAt(0);
    if (code >= 0xdc80 && code <= 0xdcff) return `%${(code - 0xdc00).toString(16)}`;
    return character === "/" ? "/" : encodeURIComponent(character);
  });
  return `${folder}/${encoded.join("")}${suffix}${FRESH}`;
}

// What a data script sets as its `content`: undefined if it is damaged, and null if it is missing.
async function contentOf(src) {
  const script = element("script", { src });
  const { type } = await new Promise((done) => document.head.append(Object.assign(script, { onload: done, onerror: done })));
  script.remove();
  return type === "load" ? script.content : null;
}
