// Loading an image's picture, objects, labels and maps, and choosing their colours.

const LABEL_LAYERS = { labels: "Prediction", truth: "Mask", errors: "Errors" };
const titleOf = (layer) => LABEL_LAYERS[layer] ?? run.scales[layer]?.title ?? "Image";

// Leaves the planes packed, since a card needs none.
async function loadPicture(image) {
  const content = await contentOf(fileOf(image, "review", ".js"));
  const picture = await createImageBitmap(new Blob([bytesOf(content.picture)]));
  return { ...content, picture, objects: content.objects ? await unpackedObjects(image, content.objects) : [] };
}

async function loadPlanes(image) {
  const content = await loadPicture(image), { width, planes } = content;
  for (const name in planes) planes[name] = await unpacked(planes[name], width);
  if (planes.truth) {
    const { labels, truth } = planes, ignored = run.classes.length;
    planes.errors = { codes: truth.codes.map((label, pixel) => label !== ignored && label !== labels.codes[pixel]) };
  }
  return content;
}

function coloursOf(layer, plane) {
  if (layer === "errors") return [null, run.errorColour];
  return layer in LABEL_LAYERS ? run.palette : mapColours(run.scales[layer], plane);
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
