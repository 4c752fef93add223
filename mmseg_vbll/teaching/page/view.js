// The open image: loading its picture, marks and prediction, and the tools and overlays that act on it.

const LEGENDS = { epistemic: ["settled", "more marks would help"], unknown: ["familiar", "unlike your marks"] };
// `picture`, `marks` and `layers` belong to `image`, and are null until they have loaded.
const view = {
  image: null, picture: null, marks: null, layers: null, problem: "",
  tool: "brush", spaceHeld: false, overlay: "labels", opacity: { labels: 25, epistemic: 70, unknown: 70 },
};
const currentTool = () => (quiz.active || view.spaceHeld ? "move" : view.tool);

const stage = new PaintStage(byId("canvas"), {
  marksCanvas: byId("marks"),
  cursor: byId("cursor"),
  brush() {
    const colour = currentTool() === "eraser" ? null : chosenClass()?.colour;
    return currentTool() === "move" || colour === undefined || !view.picture ? null : { colour, diameter: byId("size").valueAsNumber };
  },
  onStroke: ({ points, radius, colour }) => addMark({ image: view.image.name, className: colour && chosenClass().name, points, radius }),
  onPoint(x, y) {
    const { layers, picture: image } = view, inside = layers && image && x >= 0 && x < image.width && y >= 0 && y < image.height;
    const pixel = inside && Math.floor((y * layers.height) / image.height) * layers.width + Math.floor((x * layers.width) / image.width);
    byId("pointed").textContent = (inside && view.overlay === "labels" && server.state.classes[layers.labels[pixel]]?.name) || "";
  },
});

async function openImage(image) {
  if (image.id !== view.image?.id) {
    stage.cancelStroke();
    Object.assign(view, { image, picture: null, marks: null, layers: null, problem: "" });
    setText(byId("name"), image.name);
    setText(byId("position"), `${(image.id + 1).toLocaleString("en")} of ${server.images.length.toLocaleString("en")}`);
    keepPlace();
    revealInList();
    renderWaiting();
  }
  await loadPicture();
  if (!quiz.active) await Promise.all([loadMarks(), loadLayers()]);
}

// Wraps a job on the open image, whose result goes into `view` unless another image has been opened meanwhile.
function loader(job, render) {
  return oneAtATime(async () => {
    const { image } = view;
    const loaded = await job(`images/${image.id}`).catch((error) => (isAway(error) ? null : { problem: error.message }));
    if (image !== view.image || !loaded) return;
    Object.assign(view, loaded);
    render();
  });
}

const loadPicture = loader(async (path) => {
  return view.picture ? null : { picture: await createImageBitmap(await request(`${path}/picture`, {}, "blob")) };
}, renderStage);

const loadMarks = loader(async (path) => ({ marks: await request(`${path}/marks`) }), renderMarks);

const loadLayers = loader(async (path) => {
  const map = view.overlay in LEGENDS ? view.overlay : null, found = await request(`${path}/layers${map ? `/${map}` : ""}`);
  if (!found) return { layers: null };
  const { revision, width, height, planes } = found, colours = server.state.classes.map(({ colour }) => colour);
  const labels = (await unpacked(planes.labels, width)).codes, pictures = { labels: painted(found, labels, colours) };
  if (map) pictures[map] = painted(found, (await unpacked(planes[map], width)).codes, server.setup.colours[map]);
  const outlines = { width, height, colours, paths: traceOutlines(labels, width, height, colours.length) };
  return { layers: { revision, width, height, labels, pictures, outlines }, problem: "" };
}, renderStage);

function renderStage() {
  // The last image stays until the next one has come.
  if (!view.picture && !view.problem) return;
  const layers = quiz.active || view.overlay === "image" ? null : view.layers, overlay = layers?.pictures[view.overlay];
  const { question } = quiz;
  Object.assign(stage, { outlines: layers?.outlines, cross: quiz.active && question?.image === view.image.id ? question : null });
  const isNew = view.picture !== stage.size;
  stage.show(view.picture, [[view.picture, 1], ...(overlay ? [[overlay, view.opacity[view.overlay] / 100]] : [])]);
  if (isNew) stage.fit();
  renderMarks();
  renderWaiting();
}

function waitingText() {
  const { picture, layers, overlay, problem } = view, { can_predict, revision } = server.state;
  if (problem) return problem;
  if (quiz.active) return quiz.open ? "" : outbox.actions.length ? "Saving your answer…" : "Choosing a question…";
  if (!picture) return "Loading…";
  const isCurrent = layers?.pictures[overlay] && layers.revision >= revision;
  return can_predict && overlay !== "image" && !isCurrent ? "Predicting…" : "";
}

function renderWaiting() {
  const text = waitingText();
  byId("stage").ariaBusy = Boolean(text);
  setText(byId("waiting"), text);
}

// Shows a saved stroke, or its undoing, until the server's own list has come.
function confirmMark(action) {
  if (!view.marks) return;
  view.marks = view.marks.filter(({ key }) => key !== action.undoes && key !== action.key);
  if (action.image === view.image.name && !action.question) view.marks.push({ ...action, label: labelOf(action) });
}

function renderMarks() {
  const { actions, failure } = outbox, undone = new Set(actions.map(({ undoes }) => undoes));
  const waiting = actions.filter(({ image, question }) => image === view.image?.name && !question);
  const marks = [...(view.marks ?? []), ...waiting.map((action) => ({ ...action, label: labelOf(action), unsaved: failure }))];
  const visible = quiz.active || view.overlay === "image" || !view.picture ? [] : marks.filter(({ key }) => !undone.has(key));
  stage.showMarks(visible.map((mark) => ({ ...mark, colour: server.state.classes[mark.label]?.colour })));
}

function renderTools() {
  for (const button of byId("tools").children) button.ariaPressed = button.value === view.tool;
  for (const button of byId("overlays").children) button.ariaPressed = button.value === view.overlay;
  byId("stage").dataset.tool = currentTool();
  byId("fill").hidden = view.overlay === "image";
  byId("opacity").value = view.opacity[view.overlay];
  const stops = server.setup.colours[view.overlay]?.filter((_, index) => index % 15 === 0).map(cssColour);
  const bar = stops && element("span", { className: "scale", style: `background:linear-gradient(to right,${stops})` });
  byId("legend").replaceChildren(...(bar ? [bar, ...LEGENDS[view.overlay].map((text) => element("span", {}, text))] : []));
  stage.drawCursor();
}

function chooseTool(tool) {
  stage.cancelStroke();
  view.tool = tool;
  renderTools();
}

function chooseOverlay(overlay) {
  view.overlay = overlay;
  if (overlay in LEGENDS && !server.state.can_predict) notify("This map appears once two classes have marks.");
  renderTools();
  renderStage();
  if (overlay in LEGENDS) loadLayers();
}

function resizeBrush(steps) {
  byId("size").stepUp(steps);
  stage.drawCursor();
}

for (const button of byId("tools").children) button.onclick = () => chooseTool(button.value);
for (const button of byId("overlays").children) button.onclick = () => chooseOverlay(button.value);
byId("opacity").oninput = ({ target }) => {
  view.opacity[view.overlay] = target.valueAsNumber;
  renderStage();
};
byId("canvas").addEventListener("pointerdown", () => {
  if (currentTool() === "brush" && !chosenClass()) notify("Name a class first.");
  // A stroke that vanished as it ended would seem lost.
  else if (currentTool() !== "move" && view.overlay === "image") chooseOverlay("labels");
});
