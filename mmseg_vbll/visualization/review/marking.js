// The controls for marking: the viewer's buttons, and the progress and downloads above the gallery.

function nextUnmarked(after) {
  const start = auditSample.indexOf(after) + 1;
  return [...auditSample.slice(start), ...auditSample.slice(0, start)].find((image) => !markOf(image));
}

function markShown(mark) {
  // An image that has not appeared yet cannot have been judged.
  if (byId("viewer").getAttribute("aria-busy") === "true") return;
  const { image } = viewer;
  setMark(image, mark);
  const next = mark && (inAudit() ? nextUnmarked(image) : neighbour(1));
  go({ image: nameInUrl(next || image) });
}

function undoShown() {
  const image = undoMark();
  if (image) go({ image: nameInUrl(image) });
}

// The audit judges the prediction, so it starts with that, thinly over the image.
const AUDIT_PLACE = { show: "audit", page: "", layer: "", opacity: "" };

function renderMarking() {
  const done = auditSample.filter(markOf).length, all = auditSample.length, marked = markedImages();
  const decided = auditSample.every(({ decision }) => decision === "audited");
  // An audit may have been done with masks instead.
  byId("audit").hidden = !done && !inAudit() && decided;
  byId("decided").classList.toggle("not-in-audit", !decided);
  const skipped = auditSample.findLastIndex(markOf) + 1 - done;
  for (const note of document.querySelectorAll(".skipped")) {
    note.textContent = skipped ? `${skipped} skipped. Mark them too, or the sample is not random.` : "";
  }
  for (const span of document.querySelectorAll(".audit-progress")) span.textContent = `${done} of ${all} marked`;
  for (const button of document.querySelectorAll(".download-audit")) button.disabled = !done;
  byId("start-audit").textContent = done === 0 ? "Start" : done < all ? "Continue" : "Look again";
  byId("marked").hidden = marked.length === done;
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
byId("unmark").onclick = () => markShown(undefined);
byId("undo").onclick = undoShown;
byId("start-audit").onclick = () => go({ ...AUDIT_PLACE, image: nameInUrl(nextUnmarked() ?? auditSample[0]) }, { step: true });
byId("download-marks").onclick = () => downloadMarks(markedImages(), "marks.csv");
for (const button of document.querySelectorAll(".download-audit")) button.onclick = () => downloadMarks(auditSample, "audit.csv");
