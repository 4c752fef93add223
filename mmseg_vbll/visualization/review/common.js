// The run's images, and small helpers. Text enters the page only through `element`, so it is never markup.

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const tableRow = (cells, tag = "td") => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
const figure = (value) => (value == null ? "–" : Number.isInteger(value) ? `${value}` : value.toPrecision(3));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const spoken = (name) => name.replaceAll("_", " ");
const cssColour = (colour) => `rgb(${colour.join(" ")})`;

const images = run.images.map(([name, [height, width], values, classes]) => ({
  name,
  height,
  width,
  scores: Object.fromEntries(run.columns.map((column, index) => [column, values[index]])),
  classes: new Map(classes.map(([index, share, doubt]) => [index, { share, doubt }])),
}));

function fileOf(image, folder, suffix) {
  // Python spells a byte of a name that is not UTF-8 as a lone surrogate.
  const encoded = [...image.name].map((character) => {
    const code = character.codePointAt(0);
    if (code >= 0xdc80 && code <= 0xdcff) return `%${(code - 0xdc00).toString(16)}`;
    return character === "/" ? "/" : encodeURIComponent(character);
  });
  return `${folder}/${encoded.join("")}${suffix}`;
}
