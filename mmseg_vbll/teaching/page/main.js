// Starting the page, keeping it in step with the server, and the keys.

const POLL_MS = 1000;

// The address holds the open image and the mode, so that a reload returns to them.
function keepPlace() {
  history.replaceState(null, "", `#${quiz.active ? "questions" : view.image.id + 1}`);
}

const loadState = oneAtATime(async () => {
  try {
    const state = await request("state"), chosen = chosenClass()?.name;
    Object.assign(server, { state, failure: null });
    // Another tab may have removed a class before it.
    const label = labelOf({ className: chosen });
    if (label >= 0) classes.chosen = label;
    renderPanel();
  } catch (error) {
    if (error.status === undefined) throw error;
    server.failure = error;
  }
  if (server.state) renderSaving();
});

// Brings the stage up to date with the marks, whichever tab made them.
async function followChange() {
  await loadState();
  shown.revision = server.failure ? null : server.state.revision;
  if (quiz.active) loadQuestion();
  else openImage(view.image);
}

async function poll() {
  if (!document.hidden || outbox.actions.length) {
    await loadState();
    if (!server.failure) {
      adoptStored();
      const { revision, encoded, unreadable } = server.state, progress = [revision, encoded, unreadable.length].join();
      if (outbox.actions.length) flush();
      else if (revision !== shown.revision) followChange();
      if (progress !== shown.list) {
        server.images = await request("images").catch(() => server.images);
        shown.list = progress;
        renderList();
      }
    }
  }
  if (!server.stopped) setTimeout(poll, POLL_MS);
}

const toggleOverlay = (overlay, otherwise) => chooseOverlay(view.overlay === overlay ? otherwise : overlay);
const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
const KEYS = {
  ...zoomKeys(stage),
  q: showQuestions,
  n: () => setAdding(true),
  escape: () => (stage.stroke ? stage.cancelStroke() : showPainting()),
  "?": () => byId("helping").showModal(),
};
const QUESTION_KEYS = { x: () => answer(null) };
const PAINTING_KEYS = {
  b: () => chooseTool("brush"),
  e: () => chooseTool("eraser"),
  h: () => chooseTool("move"),
  "[": () => resizeBrush(-2),
  "]": () => resizeBrush(2),
  p: () => toggleOverlay("labels", "image"),
  u: () => toggleOverlay("epistemic", "labels"),
  k: () => toggleOverlay("unknown", "labels"),
  arrowleft: () => stepImage(-1),
  arrowright: () => stepImage(1),
};

function holdSpace(held) {
  view.spaceHeld = held;
  renderTools();
}

// What a key does, or nothing if it is the browser's or a control's.
function actionOf(event) {
  const { target, shiftKey, ctrlKey, metaKey, altKey, repeat } = event, key = event.key.toLowerCase();
  if (document.querySelector("dialog[open]")) return;
  if (target.matches("input:not([type=range])")) return key === "escape" && (() => setAdding(false));
  // Many keyboards type [ and ] with AltGr or Option.
  if ((ctrlKey || metaKey || altKey) && !(altKey && "[]".includes(key))) return !altKey && { z: shiftKey ? redo : undo, y: redo }[key];
  if (key === " " || key === "enter") {
    if (target.matches("button")) return;
    return key === " " ? () => holdSpace(true) : () => repeat || stage.clickAtMark();
  }
  if (key in ARROWS && target.matches("input")) return;
  if (key in ARROWS && shiftKey) return () => stage.moveMarkBy(...ARROWS[key].map((step) => 12 * step));
  const action = KEYS[key] ?? (quiz.active ? QUESTION_KEYS : PAINTING_KEYS)[key];
  // A French keyboard types its digits with Shift.
  const label = CLASS_KEYS.indexOf(action ? key : (event.code.match(/^Digit(\d)$/)?.[1] ?? key));
  // A key that is held down must not answer one question after another.
  if (repeat && (label >= 0 || key in QUESTION_KEYS)) return;
  return label >= 0 ? () => chooseClass(label) : action;
}

function listen() {
  document.addEventListener("keydown", (event) => {
    const action = actionOf(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
  document.addEventListener("keyup", ({ key }) => key === " " && holdSpace(false));
  addEventListener("blur", () => holdSpace(false));
  // After a click on a control, Space and the arrows should still act on the image.
  document.addEventListener("click", ({ detail }) => {
    if (detail && document.activeElement.matches(":is(header, main) :is(button, [type=range])")) stage.canvas.focus();
  });
  const clicks = { previous: PAINTING_KEYS.arrowleft, next: PAINTING_KEYS.arrowright, undo, redo, help: KEYS["?"] };
  Object.assign(clicks, { fit: KEYS.f, "zoom-in": KEYS["+"], "zoom-out": KEYS["-"] });
  for (const id in clicks) byId(id).onclick = clicks[id];
  for (const button of document.querySelectorAll(".close")) button.onclick = () => button.closest("dialog").close();
}

async function start() {
  const place = location.hash.slice(1);
  try {
    [server.setup, server.state, server.images] = await Promise.all(["setup", "state", "images"].map((path) => request(path)));
  } catch (error) {
    return Object.assign(byId("trouble"), { hidden: false, textContent: `${error.message} Reload this page to try again.` });
  }
  document.title = `teach · ${server.setup.folder.split(/[\\/]/).at(-1)}`;
  restoreHistory();
  renderTools();
  renderPanel();
  listen();
  shown.revision = server.state.revision;
  openImage(server.images[place - 1] ?? listedImages()[0] ?? server.images[0]);
  if (place === "questions") showQuestions();
  if (server.state.classes.length < 2) byId("new-name").focus();
  poll();
}

start();
