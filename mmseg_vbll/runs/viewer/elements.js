// Making elements and writing numbers. Text enters a page only through `element`, so it is never markup.

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const tableRow = (cells, tag = "td") => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const cssColour = (colour) => `rgb(${colour.join(" ")})`;
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function figure(value) {
  if (value == null) return "–";
  if (typeof value === "boolean") return value ? "yes" : "no";
  return Number.isInteger(value) || Math.abs(value) >= 999 ? value.toFixed(0) : value.toPrecision(3);
}
