// An image's labels and maps: loading them, and turning them into colours.

const REJECTED = [0, 229, 255];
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
  const script = element("script", { src: fileOf(image, "review", ".js") });
  await new Promise((onload, onerror) => document.head.append(Object.assign(script, { onload, onerror })));
  script.remove();
  const { width, height, picture, planes } = script.content;
  for (const name in planes) planes[name] = await unpacked(planes[name], width);
  if (planes.truth) {
    const { labels, truth } = planes, ignored = run.classes.length;
    planes.errors = { codes: truth.codes.map((label, pixel) => label !== ignored && label !== labels.codes[pixel]) };
  }
  return { width, height, planes, picture: await createImageBitmap(new Blob([bytesOf(picture)])) };
}

// A value's position on a colour scale, from 0 to 1, and the inverse.
const shareOf = ({ bottom, top, square_root }, value) =>
  Math.min(Math.max((value - bottom) / (top - bottom), 0), 1) ** (square_root ? 0.5 : 1);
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

// The share and the error rate of the pixels with data whose codes are not marked in `rejected`.
function keptOf({ planes }, codes, rejected) {
  let all = 0, kept = 0, labelled = 0, wrong = 0;
  const truth = planes.truth?.codes, errors = planes.errors?.codes, ignored = run.classes.length;
  const valid = planes.valid?.codes;
  for (let pixel = 0; pixel < codes.length; pixel++) {
    if (valid && !valid[pixel]) continue;
    all++;
    if (rejected[codes[pixel]]) continue;
    kept++;
    if (truth && truth[pixel] !== ignored) {
      labelled++;
      wrong += errors[pixel];
    }
  }
  return { share: all ? kept / all : 1, errorRate: labelled ? wrong / labelled : null };
}
