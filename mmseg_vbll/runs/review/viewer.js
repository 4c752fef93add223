// One image at a time: opening and loading it, its scores, and the keys.

// `card` is what the gallery lists: the image, or one of its objects.
const viewer = { image: undefined, card: undefined, content: null, loads: 0 };
const georeferenced = new Set(run.georeferenced);

// An image that the filters leave out can be open, from a link or after an undo. The list's first is then next.
const neighbour = (step) => shownCards()[shownCards().indexOf(viewer.card) + step];

function stepImage(step) {
  if (neighbour(step)) go(placeOf(neighbour(step)));
}

function showScores(image) {
  byId("name").textContent = image.name;
  const rows = COLUMN_MEASURES.map((measure) => [measure.title, measureText(measure, image)]);
  const classes = image.classes.filter(([, , , dice]) => dice != null);
  rows.push(...classes.map(([label, share, , dice]) => [`expected Dice of ${run.classes[label]}`, share ? figure(dice) : "missed"]));
  byId("scores").replaceChildren(...rows.map((row) => tableRow(row)));
  const [labels, maps] = georeferenced.has(image.name) ? [".tif", ".tif"] : [".png", ".npz"];
  const files = [["labels", labels], ["maps", maps], ["panels", ".png"]].filter(([kind]) => run.outputs.includes(kind));
  byId("files").replaceChildren(...files.flatMap((file) => [element("a", { href: fileOf(image, ...file) }, file[0]), " "]));
}

async function load(image) {
  const load = ++viewer.loads, written = run.outputs.includes("review");
  viewer.content = null;
  byId("viewer").setAttribute("aria-busy", true);
  byId("status").textContent = byId("readout").textContent = "";
  const content = written ? await loadPlanes(image).catch(() => null) : null;
  if (load !== viewer.loads) return;
  viewer.content = content;
  setTexts("#objects-named span", "");
  byId("controls").hidden = byId("good").disabled = byId("bad").disabled = !content;
  if (content) renderLayers();
  else {
    stage.show(null, []);
    byId("status").textContent = written
      ? `review/${image.name}.js is missing or damaged. Delete it if it is there, and run predict again.`
      : "The viewer needs the folder `review` beside this page. Run predict again, with `review` among --write.";
  }
  byId("viewer").setAttribute("aria-busy", false);
}

function renderViewer() {
  const image = askedImage(), changed = image !== viewer.image, dialog = byId("viewer");
  Object.assign(viewer, { image, card: askedObject(image) ?? image });
  if (!image) {
    viewer.loads++;
    viewer.content = null;
    stage.show(null, []);
    return dialog.close();
  }
  if (!dialog.open) dialog.showModal();
  const list = shownCards(), index = list.indexOf(viewer.card), kind = inObjects() ? "object" : "image";
  byId("previous").ariaLabel = `Previous ${kind}`;
  byId("next").ariaLabel = `Next ${kind}`;
  byId("position").textContent = index < 0 ? "Not in the list" : `${index + 1} of ${list.length}`;
  byId("badges").replaceChildren(...factsOf(image));
  if (changed) {
    showScores(image);
    load(image);
  } else if (viewer.content) renderLayers();
}

const closeViewer = () => go({ image: "", object: "" }, { step: true });

function nudge(id, steps) {
  if (!viewer.content || byId(id).closest("[hidden]")) return;
  byId(id).stepUp(steps);
  byId(id).dispatchEvent(new Event("input"));
}

const VIEWER_KEYS = {
  arrowleft: () => stepImage(-1),
  arrowright: () => stepImage(1),
  escape: closeViewer,
  "[": () => stepLayer(-1),
  "]": () => stepLayer(1),
  ...zoomKeys(stage),
  w: () => stage.moveMarkBy(0, -24),
  a: () => stage.moveMarkBy(-24, 0),
  s: () => stage.moveMarkBy(0, 24),
  d: () => stage.moveMarkBy(24, 0),
  o: () => nudge("opacity", -10),
  p: () => nudge("opacity", 10),
  ",": () => nudge("threshold", -5),
  ".": () => nudge("threshold", 5),
  h: () => run.objects && byId("outlines").click(),
  // A key that is held down must not mark one image after another. Among objects, a mark would seem to be theirs.
  g: ({ repeat }) => repeat || inObjects() || markShown("good"),
  b: ({ repeat }) => repeat || inObjects() || markShown("bad"),
  x: ({ repeat }) => repeat || inObjects() || markShown(""),
  u: ({ repeat }) => repeat || inObjects() || undoShown(),
};

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), own = key.startsWith("arrow") && event.target.matches("input:not(#outlines), select");
  // Many keyboards type [ and ] with AltGr or Option.
  const shortcut = event.metaKey || ((event.ctrlKey || event.altKey) && !(event.altKey && "[]".includes(key)));
  if (!byId("viewer").open || own || shortcut) return;
  const layer = /^\d$/.test(key) && viewer.content && layersOf(viewer.content)[(Number(key) + 9) % 10];
  if (event.target === byId("limit")) {
    if (key !== "enter" && key !== "escape") return;
    stage.canvas.focus();
  } else if (layer) chooseLayer(layer);
  else if (Object.hasOwn(VIEWER_KEYS, key)) VIEWER_KEYS[key](event);
  else return;
  event.preventDefault();
});
byId("previous").onclick = VIEWER_KEYS.arrowleft;
byId("next").onclick = VIEWER_KEYS.arrowright;
byId("fit").onclick = VIEWER_KEYS.f;
byId("close").onclick = closeViewer;
// Android's back gesture closes a dialog by itself.
byId("viewer").onclose = () => viewer.image && !byId("viewer").open && closeViewer();
// After a drag, the arrows should change the image again, and not the slider.
byId("opacity").onpointerup = byId("threshold").onpointerup = () => stage.canvas.focus();
