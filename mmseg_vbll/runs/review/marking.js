// The controls for marking: the viewer's buttons, and the progress and downloads above the gallery.

// An image that `decide` judged by its mask needs no mark.
const isLabelled = ({ verdict, runMark }) => !runMark && (verdict === "good" || verdict === "bad");
const needsMark = (image) => !markOf(image) && !isLabelled(image);

function nextUnmarked(after) {
  const start = auditSample.indexOf(after) + 1;
  return [...auditSample.slice(start), ...auditSample.slice(0, start)].find(needsMark);
}

function markShown(mark) {
  // An image that is still loading, or that failed to, cannot have been judged.
  if (mark && !viewer.content) return;
  const { image } = viewer;
  setMark(image, mark);
  const next = mark && (inAudit() ? nextUnmarked(image) : neighbour(1));
  // A zoom would hide most of the next image.
  if (next) stage.fit();
  go({ image: nameInUrl(next || image) });
}

function undoShown() {
  const image = undoMark();
  if (image) go({ image: nameInUrl(image) });
}

// The audit judges the prediction, so it starts with that, thinly over the image.
const AUDIT_PLACE = { show: "audit", view: "", page: "", layer: "", opacity: "" };

// Good marks of the reader's own choosing tell `decide` nothing, and with --random-sample they would bias it.
const auditMarks = () => [...auditSample, ...images.filter((image) => image.verdict || markOf(image) === "bad")];

// Masks that judged only objects or areas give no verdicts, and leave nothing to mark.
const usedSample = new Set(isDecided ? [] : imagesIn(decisions.sample));

function renderMarking() {
  const all = auditSample.length, left = auditSample.filter(needsMark).length, marked = images.filter(markOf);
  const canDownload = auditMarks().some(markOf);
  byId("audit").hidden = !inAudit() && auditSample.every((image) => isLabelled(image) || usedSample.has(image));
  byId("decided").classList.toggle("not-in-audit", !auditSample.every(({ decision }) => decision === "audited"));
  setTexts(".audit-progress", `${all - left} of ${all} marked${auditSample.some(isLabelled) ? " or labelled" : ""}`);
  setTexts(".unmarked", left && canDownload ? `${left} unmarked will count as bad.` : "");
  for (const button of document.querySelectorAll(".download-audit")) button.disabled = !canDownload;
  byId("start-audit").textContent = left === all ? "Start" : left ? "Continue" : "Look again";
  byId("marked").hidden = marked.every(({ drawn }) => drawn);
  const bad = marked.filter((image) => markOf(image) === "bad").length;
  byId("marked").querySelector("b").textContent = `All marks: ${marked.length - bad} good, ${bad} bad`;

  const mark = viewer.image && markOf(viewer.image);
  for (const id of ["good", "bad"]) byId(id).setAttribute("aria-pressed", mark === id);
  byId("unmark").disabled = !mark;
  byId("undo").disabled = !marks.undoable.length;
  byId("unsaved").hidden = marks.stored;
}

byId("good").onclick = () => markShown("good");
byId("bad").onclick = () => markShown("bad");
byId("unmark").onclick = () => markShown("");
byId("undo").onclick = undoShown;
byId("start-audit").onclick = () => go({ ...AUDIT_PLACE, image: nameInUrl(nextUnmarked() ?? auditSample[0]) }, { step: true });
byId("download-marks").onclick = () => downloadMarks(images, "marks.csv");
for (const button of document.querySelectorAll(".download-audit")) button.onclick = () => downloadMarks(auditMarks(), "audit.csv");

// After a click that shows another image, the rest of a double click would land on what nobody has seen.
// Phones do not all count taps in `detail`. A click by the keyboard has none.
let showingClick = null;
addEventListener("click", (event) => {
  const last = showingClick, isNear = last && Math.hypot(event.x - last.x, event.y - last.y) < 40;
  const repeats = event.detail > 0 && isNear && (event.detail > 1 || event.timeStamp - last.timeStamp < 500);
  if (repeats) event.stopPropagation();
  showingClick = repeats || event.target.closest(".card, #start-audit, #marking") ? event : null;
}, true);
// Enter clicks a button again and again while it is held.
addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
