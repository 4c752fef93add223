// Strokes, answers and undos on their way to the disk, and the history that undo and redo step through.
//
// An action stays in the browser's storage until the server confirms it, so any tab can send it later. The server
// ignores a key that it has seen. Images and classes are held by name, since their numbers can change meanwhile.

const outbox = { actions: [], failure: null, done: [], undone: [] };
const storagePrefix = () => `teach:${server.setup.folder}:`;

function enqueue(fields) {
  // Keys sort in the order in which they were made.
  const action = { ...fields, key: `${Math.round(1000 * (performance.timeOrigin + performance.now()))}-${crypto.randomUUID()}` };
  outbox.actions.push(action);
  attempt(() => localStorage.setItem(storagePrefix() + action.key, JSON.stringify(action)));
  flush();
  return action;
}

// Takes over what other tabs, open or closed, have not sent.
function adoptStored() {
  const names = attempt(() => Object.keys(localStorage)) ?? [];
  for (const name of names.filter((name) => name.startsWith(storagePrefix())).sort()) {
    const action = attempt(() => JSON.parse(localStorage.getItem(name)));
    if (action && !outbox.actions.some(({ key }) => key === action.key)) outbox.actions.push(action);
  }
}

const labelOf = ({ className }) => (className === null ? null : server.state.classes.findIndex(({ name }) => name === className));
const imageNamed = (name) => server.images.find((image) => image.name === name);

function send(action) {
  const { key, className, points, radius, question } = action;
  if (action.undoes) return post("undo", { key: action.undoes });
  const image = imageNamed(action.image)?.id;
  if (image === undefined) throw Object.assign(new Error(`The image ${action.image} is gone.`), { status: 400 });
  if (question?.start === server.setup.start) return post("answer", { key, question: question.id, className });
  // An answer from before a restart is still a click, but “can’t tell” must not turn into an erasure.
  if (!question || className !== null) return post("paint", { key, image, className, points, radius });
}

const flush = oneAtATime(async () => {
  while (outbox.actions.length) {
    const [action] = outbox.actions;
    try {
      await send(action);
      confirmMark(action);
      confirmAnswer(action);
    } catch (error) {
      // Only a refusal is final.
      outbox.failure = error.status === 400 ? null : error;
      if (outbox.failure) return renderSaving();
      notify(`Not saved. ${error.message}`);
      outbox.done = outbox.done.filter(({ key }) => key !== action.key);
    }
    outbox.failure = null;
    outbox.actions.shift();
    attempt(() => localStorage.removeItem(storagePrefix() + action.key));
    renderSaving();
    if (!outbox.actions.length) followChange();
  }
});

// What this tab has done outlives a reload.
function keepHistory() {
  attempt(() => sessionStorage.setItem(storagePrefix(), JSON.stringify(outbox.done.slice(-200))));
}

function restoreHistory() {
  outbox.done = attempt(() => JSON.parse(sessionStorage.getItem(storagePrefix()))) ?? [];
}

// Adds a stroke or an answer.
function addMark(fields) {
  outbox.done.push(enqueue(fields));
  outbox.undone = [];
  renderSaving();
}

// Moves the last mark of one list to the other, and shows the image that it is on.
function stepHistory(from, to, apply) {
  const mark = from.pop();
  if (!mark) return;
  to.push(apply(mark));
  renderSaving();
  if (!mark.question) showPainting();
  if (!quiz.active) openImage(imageNamed(mark.image) ?? view.image);
}

const redo = () => stepHistory(outbox.undone, outbox.done, enqueue);
const undo = () =>
  stepHistory(outbox.done, outbox.undone, (mark) => {
    enqueue({ undoes: mark.key });
    return mark;
  });

function troubleText() {
  const failure = server.failure ?? outbox.failure, waiting = outbox.actions.length;
  const kept = waiting ? `This browser keeps ${counted(waiting, "unsaved change")}` : "All your marks are saved";
  if (server.stopped) return `teach has stopped. ${kept}. Run the same command to continue.`;
  if (!failure) return "";
  if (failure.status === 403) return `teach was started again: open the new address that it printed. ${waiting ? "That page saves what this one could not" : kept}.`;
  if (failure.status === 507) return `${server.setup.folder} cannot be written: ${failure.message}. ${kept}, and goes on trying.`;
  if (failure.status) return `${failure.message} ${kept}.`;
  return `teach is not answering. ${kept}. If it has stopped, run the same command again.`;
}

function renderSaving() {
  const state = outbox.failure ? "unsaved" : outbox.actions.length ? "saving" : "saved", trouble = troubleText();
  byId("saved").dataset.state = state;
  setText(byId("saved"), { unsaved: `${outbox.actions.length} not saved`, saving: "Saving…", saved: "✓ Saved" }[state]);
  setText(byId("trouble"), trouble);
  byId("trouble").hidden = !trouble;
  byId("undo").disabled = !outbox.done.length;
  byId("redo").disabled = !outbox.undone.length;
  renderMarks();
  renderWaiting();
}

addEventListener("pagehide", () => server.setup && keepHistory());
addEventListener("beforeunload", (event) => outbox.actions.length && event.preventDefault());
