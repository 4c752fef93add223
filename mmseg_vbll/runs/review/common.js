// The run's images and their files, and small helpers.

const spoken = (name) => name.replaceAll("_", " ").replace(/\bdice\b/, "Dice").replace(/ m2$/, " in m²");
const setTexts = (selector, text) => document.querySelectorAll(selector).forEach((own) => (own.textContent = text));
const warn = (text) => byId("warnings").append(element("p", { className: "warning" }, text));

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
