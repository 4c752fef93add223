// Unpacking an image's labels and maps, and turning them into colours.

const bytesOf = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const inflated = (text) => new Response(new Blob([bytesOf(text)]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();

// The inverse of `pack_plane`: a code for each pixel and, for a map, the value of each code.
async function unpacked({ codes, first, last, power }, width) {
  const buffer = await inflated(codes);
  if (power === undefined) return { codes: new Uint16Array(buffer) };
  const sums = new Uint8Array(buffer);
  for (let pixel = width; pixel < sums.length; pixel++) sums[pixel] += sums[pixel - width];
  const values = Array.from({ length: 256 }, (_, code) => first + (last - first) * (code / 255) ** power);
  return { codes: sums, values };
}

// A value's position on a colour scale, from 0 to 1, and the inverse.
const shareOf = ({ bottom, top, square_root }, value) => clamp((value - bottom) / (top - bottom), 0, 1) ** (square_root ? 0.5 : 1);
const valueAt = ({ bottom, top, square_root }, share) => bottom + (top - bottom) * share ** (square_root ? 2 : 1);

const mapColours = (scale, { values }) => values.map((value) => scale.colours[Math.round(255 * shareOf(scale, value))]);

// The parts of a `.legend`: one class, or a whole colour scale.
const legendKey = (colour, name) => element("span", {}, element("i", { style: `background:${cssColour(colour)}` }), name);

function scaleLegend({ colours, bottom, top, unit }) {
  const stops = colours.filter((_, index) => index % 15 === 0).map(cssColour);
  const bar = element("span", { className: "scale", style: `background:linear-gradient(to right,${stops})` });
  return [bar, ...[figure(bottom), unit, figure(top)].map((text) => element("span", {}, text))];
}

// A canvas in which each pixel has the colour of its code. A code with no colour is clear, as is a pixel with no data.
function painted({ width, height, planes }, codes, colours) {
  const table = new Uint32Array(2 ** 16), bytes = new Uint8Array(table.buffer);
  colours.forEach((colour, code) => colour && bytes.set([...colour, 255], 4 * code));
  const pixels = new ImageData(width, height), words = new Uint32Array(pixels.data.buffer);
  const valid = planes?.valid?.codes;
  for (let pixel = 0; pixel < words.length; pixel++) words[pixel] = valid && !valid[pixel] ? 0 : table[codes[pixel]];
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}
