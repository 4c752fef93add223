// One image at a time, with its controls.

const viewer = { list: [], index: 0, content: null, layer: null, overlay: null, rejection: null, pixel: [-1, -1] };
const stage = new Stage(byId("stage").querySelector("canvas"), (...pixel) => showValues(pixel));

const layersOf = ({ planes }) => ["image", ...Object.keys({ ...LABEL_LAYERS, ...run.scales }).filter((n) => planes[n])];
const isMap = (layer) => layer in run.scales && layer !== "depth";

function showValues(pixel = viewer.pixel) {
  viewer.pixel = pixel;
  if (!viewer.content) return;
  const [x, y] = pixel, { width, height, planes } = viewer.content, image = viewer.list[viewer.index];
  const inside = x >= 0 && x < width && y >= 0 && y < height, step = Math.ceil(image.width / width);
  byId("where").textContent = inside ? `At x ${x * step}, y ${y * step}` : "Under the pointer";
  const rows = layersOf(viewer.content).filter((layer) => layer !== "image" && layer !== "errors").map((layer) => {
    const { codes, values } = planes[layer], code = codes[y * width + x];
    if (inside && planes.valid?.codes[y * width + x] === 0) return tableRow([titleOf(layer), "no data"]);
    return tableRow([titleOf(layer), !inside ? "–" : values ? figure(values[code]) : (run.classes[code] ?? "void")]);
  });
  byId("values").replaceChildren(...rows);
}

function showLegend() {
  const { layer, content } = viewer, scale = run.scales[layer];
  const key = (colour, name) => element("span", {}, element("i", { style: `background:${cssColour(colour)}` }), name);
  let parts = [];
  if (scale) {
    const stops = scale.colours.filter((_, index) => index % 15 === 0).map(cssColour);
    const bar = element("span", { className: "bar", style: `background:linear-gradient(to right,${stops})` });
    parts = [bar, ...[figure(scale.bottom), scale.unit, figure(scale.top)].map((text) => element("span", {}, text))];
  } else if (layer === "errors") {
    parts = [key(run.errorColour, "The prediction differs from the mask")];
  } else if (layer !== "image") {
    const present = [...new Set(content.planes[layer].codes)].filter((label) => label < run.classes.length);
    parts = present.sort((a, b) => a - b).map((label) => key(run.palette[label], run.classes[label]));
  }
  byId("legend").replaceChildren(...parts);
}

function redraw() {
  const { content, overlay, rejection } = viewer;
  if (!content) return;
  const layers = [[content.picture, 1], [overlay, byId("opacity").value / 100], [rejection, 0.75]];
  stage.show(content, layers.filter(([picture]) => picture));
}

// The threshold is a value, and not a share, so that it means the same on every image.
function applyThreshold() {
  const { content } = viewer, slider = byId("threshold"), layer = byId("reject").value;
  if (!content) return;
  const share = slider.value / slider.max, below = run.scales[layer].low_is_uncertain;
  const { codes, values } = content.planes[layer];
  const limit = valueAt(run.scales[layer], below ? 1 - share : share);
  const rejected = values.map((value) => share < 1 && (below ? value < limit : value > limit));
  viewer.rejection = share < 1 ? painted(content, codes, rejected.map((is) => is && REJECTED)) : null;
  const kept = keptOf(content, codes, rejected);
  const what = share < 1
    ? `${percent(1 - kept.share)} of the pixels lie ${below ? "below" : "above"} ${figure(limit)}, and are rejected.`
    : "Nothing is rejected.";
  const errors = kept.errorRate === null ? "" : ` Of the pixels kept, ${percent(kept.errorRate)} are wrong.`;
  byId("rejected").textContent = what + errors;
  redraw();
}

function showLayer(layer) {
  const { content } = viewer, plane = content.planes[layer];
  viewer.layer = layer;
  viewer.overlay = plane ? painted(content, plane.codes, coloursOf(layer, plane)) : null;
  for (const button of byId("layers").children) button.setAttribute("aria-pressed", button.value === layer);
  showLegend();
  applyThreshold();
}

function chooseLayer(layer) {
  if (isMap(layer)) byId("reject").value = layer;
  showLayer(layer);
}

function stepLayer(step) {
  if (!viewer.content) return;
  const layers = layersOf(viewer.content);
  chooseLayer(layers.at((layers.indexOf(viewer.layer) + step) % layers.length));
}

function showControls(content) {
  const layers = layersOf(content), maps = layers.filter(isMap), rejectBy = byId("reject").value;
  if (layers.join() !== [...byId("layers").children].map((button) => button.value).join()) {
    const digit = (index) => (index < 10 ? `${(index + 1) % 10} ` : "");
    const button = (value, index) =>
      element("button", { value, onclick: () => chooseLayer(value) }, digit(index) + titleOf(value));
    byId("layers").replaceChildren(...layers.map(button));
    byId("reject").replaceChildren(...maps.map((layer) => new Option(titleOf(layer), layer)));
    byId("reject").value = maps.includes(rejectBy) ? rejectBy : maps[0];
    if (!maps.includes(rejectBy)) byId("threshold").value = byId("threshold").max;
  }
  showLayer([viewer.layer, "errors", ...maps].find((layer) => layers.includes(layer)));
  showValues();
}

async function showImage(index) {
  const image = viewer.list[index];
  if (!image) return;
  viewer.index = index;
  byId("name").textContent = image.name;
  byId("place").textContent = `${index + 1} of ${viewer.list.length}`;
  byId("scores").replaceChildren(...run.columns.map((name) => tableRow([spoken(name), figure(image.scores[name])])));
  const [labels, maps] = run.georeferenced.includes(image.name) ? [".tif", ".tif"] : [".png", ".npz"];
  const files = [["labels", labels], ["maps", maps], ["panels", ".png"]].filter(([kind]) => run.outputs.includes(kind));
  byId("files").replaceChildren(...files.flatMap((file) => [element("a", { href: fileOf(image, ...file) }, file[0]), " "]));

  // The last image must not stay under this one's name.
  viewer.content = null;
  byId("values").replaceChildren();
  byId("viewer").setAttribute("aria-busy", true);
  const content = run.outputs.includes("review") ? await loadPlanes(image).catch(() => null) : null;
  if (viewer.list[viewer.index] !== image) return;
  viewer.content = content;
  byId("status").textContent = content ? "" : "The viewer needs the folder `review` beside this page. `--write` chooses it.";
  if (content) showControls(content);
  else Object.assign(stage, { size: null }).draw();
  byId("viewer").setAttribute("aria-busy", false);
}

function openViewer(list, index) {
  viewer.list = list;
  byId("viewer").showModal();
  showImage(index);
}

function nudge(id, steps) {
  byId(id).stepUp(steps);
  byId(id).dispatchEvent(new Event("input"));
}

function move(right, down) {
  stage.moveBy(right, down);
  stage.point();
}

const VIEWER_KEYS = {
  arrowleft: () => showImage(viewer.index - 1),
  arrowright: () => showImage(viewer.index + 1),
  "[": () => stepLayer(-1),
  "]": () => stepLayer(1),
  "+": () => stage.zoomBy(1.5),
  "=": () => stage.zoomBy(1.5),
  "-": () => stage.zoomBy(1 / 1.5),
  f: () => stage.fit(),
  w: () => move(0, -24),
  a: () => move(-24, 0),
  s: () => move(0, 24),
  d: () => move(24, 0),
  o: () => nudge("opacity", -10),
  p: () => nudge("opacity", 10),
  ",": () => nudge("threshold", -5),
  ".": () => nudge("threshold", 5),
};

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), own = key.startsWith("arrow") && event.target.matches("input, select");
  if (!byId("viewer").open || own || event.ctrlKey || event.metaKey || event.altKey) return;
  const layer = /^\d$/.test(key) && viewer.content && layersOf(viewer.content)[(Number(key) + 9) % 10];
  if (layer) chooseLayer(layer);
  else if (Object.hasOwn(VIEWER_KEYS, key)) VIEWER_KEYS[key]();
  else return;
  event.preventDefault();
});
byId("previous").onclick = VIEWER_KEYS.arrowleft;
byId("next").onclick = VIEWER_KEYS.arrowright;
byId("close").onclick = () => byId("viewer").close();
// After a drag, the arrows should change the image again, and not the slider.
byId("opacity").onpointerup = byId("threshold").onpointerup = () => stage.canvas.focus();
byId("opacity").oninput = redraw;
byId("threshold").oninput = byId("reject").oninput = applyThreshold;
