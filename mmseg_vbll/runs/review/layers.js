// What the viewer draws of an image that has loaded: the chosen layer, its legend, and the values at a pixel.

const stage = new ObjectStage(byId("stage").querySelector("canvas"), showValues);
// The audit is blind: it shows nothing of the model's doubt, nor of a mask.
const layersOf = ({ planes }) => ["image", ...(inAudit() ? ["labels"] : Object.keys({ ...LABEL_LAYERS, ...run.scales })).filter((n) => planes[n])];
const isMap = (layer) => layer in run.scales && layer !== "depth";

function askedLayer(content) {
  const layers = layersOf(content);
  return [asked("layer"), inObjects() && "image", "errors", ...layers.filter(isMap), layers.at(-1)].find((layer) => layers.includes(layer));
}

// A threshold that is set stays, so that its pixels can be compared with another map.
const chooseLayer = (layer) => go(isMap(layer) && askedLimit(byId("reject").value) === null ? { layer, reject: layer } : { layer });

function stepLayer(step) {
  if (!viewer.content) return;
  const layers = layersOf(viewer.content);
  chooseLayer(layers.at((layers.indexOf(askedLayer(viewer.content)) + step) % layers.length));
}

function showValues(x, y) {
  if (!viewer.content) return;
  const { width, height, planes } = viewer.content, pixel = y * width + x;
  const inside = x >= 0 && x < width && y >= 0 && y < height, step = Math.ceil(viewer.image.width / width);
  const textOf = (layer) => {
    const { codes, values } = planes[layer];
    if (!inside) return "–";
    if (planes.valid?.codes[pixel] === 0) return "no data";
    return values ? figure(values[codes[pixel]]) : (run.classes[codes[pixel]] ?? "void");
  };
  const layers = layersOf(viewer.content).filter((layer) => layer !== "image" && layer !== "errors");
  byId("where").textContent = inside ? `At x ${x * step}, y ${y * step}` : "Under the pointer";
  byId("values").replaceChildren(...layers.map((layer) => tableRow([titleOf(layer), textOf(layer)])));
  // On a phone the table is out of sight.
  const main = layers.filter((layer) => ["labels", "depth", "truth", byId("reject").value].includes(layer));
  byId("readout").textContent = inside ? main.map((layer) => `${titleOf(layer)}: ${textOf(layer)}`).join(" · ") : "";
}

function showLegend(content, layer) {
  const scale = run.scales[layer];
  let parts = [];
  if (scale) {
    parts = scaleLegend(scale);
  } else if (layer === "errors") {
    parts = [legendKey(run.errorColour, "The prediction differs from the mask")];
  } else if (layer !== "image") {
    const present = new Uint8Array(2 ** 16), { codes } = content.planes[layer];
    for (let pixel = 0; pixel < codes.length; pixel++) present[codes[pixel]] = 1;
    parts = run.classes.flatMap((name, label) => (present[label] ? [legendKey(run.palette[label], name)] : []));
  }
  byId("legend").replaceChildren(...parts);
}

function showLayerButtons(layers, chosen) {
  if (layers.join() !== [...byId("layers").children].map((button) => button.value).join()) {
    const digit = (index) => (index < 10 ? `${(index + 1) % 10} ` : "");
    const button = (value, index) => element("button", { value, onclick: () => chooseLayer(value) }, digit(index) + titleOf(value));
    byId("layers").replaceChildren(...layers.map(button));
  }
  for (const button of byId("layers").children) button.setAttribute("aria-pressed", button.value === chosen);
}

// Painting takes a pass over the pixels, which a change of opacity does not need.
const layerPictures = remembered(
  () => [viewer.loads, askedLayer(viewer.content), inAudit()],
  () => {
    const { content } = viewer, layer = askedLayer(content), plane = content.planes[layer];
    showLayerButtons(layersOf(content), layer);
    showLegend(content, layer);
    return {
      backdrop: layer === "errors" ? inGrey(content) : content.picture,
      overlay: plane && painted(content, plane.codes, coloursOf(layer, plane)),
      outline: (layer === "labels" || layer === "truth") && outlined(content, plane.codes),
    };
  },
);
const rejectedPicture = remembered(
  () => [viewer.loads, byId("reject").value, askedLimit(byId("reject").value)],
  () => applyThreshold(viewer.content, byId("reject").value, askedLimit(byId("reject").value)),
);

// The view goes to a card's object once, and is then the reader's to move.
const goToObject = remembered(
  () => [viewer.loads, asked("object")],
  () => stage.choose(viewer.content.objects[askedNumber("object") - 1]),
);

function renderLayers() {
  const { content } = viewer, maps = layersOf(content).filter(isMap);
  setOptions(byId("reject"), maps.map((map) => [map, titleOf(map)]), asked("reject"));
  byId("opacity").value = askedNumber("opacity") ?? (inAudit() ? 20 : 70);
  byId("rejecting").hidden = !maps.length;
  setField(byId("limit"), `limit.${byId("reject").value}`);
  const { backdrop, overlay, outline } = layerPictures();
  const layers = [[backdrop, 1], [overlay, byId("opacity").value / 100], [outline, 1], [maps.length && rejectedPicture(), 0.75]];
  stage.show(content, layers.filter(([picture]) => picture));
  if (!run.objects) return;
  byId("outlines").checked = !asked("unoutlined");
  byId("outlines").nextElementSibling.textContent = `Outline the objects (${content.objects.length})`;
  goToObject();
}

byId("opacity").oninput = ({ target }) => go({ opacity: target.value });
byId("outlines").oninput = ({ target }) => go({ unoutlined: target.checked ? "" : "1" });
