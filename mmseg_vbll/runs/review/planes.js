// An image's labels and maps: loading them, and turning them into colours.

const LABEL_LAYERS = { labels: "Prediction", truth: "Mask", errors: "Errors" };
const titleOf = (layer) => LABEL_LAYERS[layer] ?? run.scales[layer]?.title ?? "Image";
const bytesOf = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

async function unpacked({ codes, first, last, power }, width) {
  const stream = new Blob([bytesOf(codes)]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  if (power === undefined) return { codes: new Uint16Array(buffer) };
  const sums = new Uint8Array(buffer);
  for (let pixel = width; pixel < sums.length; pixel++) sums[pixel] += sums[pixel - width];
  const values = Array.from({ length: 256 }, (_, code) => first + (last - first) * (code / 255) ** power);
  return { codes: sums, values };
}

async function loadPlanes(image) {
  const { width, height, picture, planes } = await contentOf(fileOf(image, "review", ".js"));
  for (const name in planes) planes[name] = await unpacked(planes[name], width);
  if (planes.truth) {
    const { labels, truth } = planes, ignored = run.classes.length;
    planes.errors = { codes: truth.codes.map((label, pixel) => label !== ignored && label !== labels.codes[pixel]) };
  }
  return { width, height, planes, picture: await createImageBitmap(new Blob([bytesOf(picture)])) };
}

// A value's position on a colour scale, from 0 to 1, and the inverse.
const shareOf = ({ bottom, top, square_root }, value) => clamp((value - bottom) / (top - bottom), 0, 1) ** (square_root ? 0.5 : 1);
const valueAt = ({ bottom, top, square_root }, share) => bottom + (top - bottom) * share ** (square_root ? 2 : 1);

function coloursOf(layer, plane) {
  if (layer === "errors") return [null, run.errorColour];
  if (layer in LABEL_LAYERS) return run.palette;
  const scale = run.scales[layer];
  return plane.values.map((value) => scale.colours[Math.round(255 * shareOf(scale, value))]);
}

// A canvas in which each pixel has the colour of its code. A code with no colour is clear, as is a pixel with no data.
function painted({ width, height, planes }, codes, colours) {
  const table = new Uint32Array(2 ** 16), bytes = new Uint8Array(table.buffer);
  colours.forEach((colour, code) => colour && bytes.set([...colour, 255], 4 * code));
  const pixels = new ImageData(width, height), words = new Uint32Array(pixels.data.buffer);
  const valid = planes.valid?.codes;
  for (let pixel = 0; pixel < words.length; pixel++) words[pixel] = valid && !valid[pixel] ? 0 : table[codes[pixel]];
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

// The edge of each class's regions, in its colour. It lets a faint overlay be judged against the image.
function outlined(content, codes) {
  const { width, height } = content, edges = new Uint16Array(codes.length).fill(2 ** 16 - 1);
  const reach = Math.ceil(Math.max(width, height) / 400), down = reach * width;
  const compare = (pixel, other) => {
    if (codes[pixel] === codes[other]) return;
    edges[pixel] = codes[pixel];
    edges[other] = codes[other];
  };
  for (let pixel = 0; pixel < codes.length; pixel++) {
    if (pixel % width < width - reach) compare(pixel, pixel + reach);
    if (pixel + down < codes.length) compare(pixel, pixel + down);
  }
  return painted(content, edges, run.palette);
}

// Red errors are lost on a red photograph.
function inGrey({ width, height, picture }) {
  const canvas = element("canvas", { width, height }), context = canvas.getContext("2d");
  context.drawImage(picture, 0, 0);
  context.globalCompositeOperation = "saturation";
  context.fillRect(0, 0, width, height);
  return canvas;
}
