// The reviewer's marks, good or bad by image name: storing them, undoing, and the CSV file.

// Chromium gives all pages on file:// one storage.
const MARKS_KEY = `mmseg-vbll marks 1 ${run.id ?? ""} ${location.pathname.replace(/index\.html$/, "")}`;
// The `edits` are this browser's, and lie over the marks that `decide` has read. An empty one clears such a mark.
const marks = { edits: new Map(), undoable: [], changes: 0, stored: true };

// A mark is stored with the expected Dice, and lapses if a new file under the same name gave another prediction.
function markOf(image) {
  const edit = marks.edits.get(image.name), lapsed = edit && Math.abs(edit.dice - scoreOf(image, "expected_dice")) > 0.001;
  return edit && !lapsed ? edit.mark : (image.runMark ?? "");
}

// Whether `decide` would find something else, given this image's mark.
function outdatesDecisions(image) {
  const { runMark = "", verdict, decision, drawn } = image, mark = markOf(image);
  if (mark === runMark) return false;
  return runMark !== "" || (verdict ? mark !== verdict : drawn || (mark === "bad" && decision === "accept"));
}

// Once storing has failed, the marks in memory are the only whole copy.
function withStorage(action) {
  try {
    if (marks.stored) action();
  } catch {
    marks.stored = false;
  }
}

function readMarks() {
  const stored = () => JSON.parse(localStorage.getItem(MARKS_KEY)) ?? [];
  withStorage(() => (marks.edits = new Map(stored().map(([name, mark, dice]) => [name, { mark, dice }]))));
  marks.changes++;
}

// Returns the mark that the image had.
function writeMark(image, mark) {
  // Another tab may have added some.
  readMarks();
  const earlier = markOf(image);
  if (mark || image.runMark) marks.edits.set(image.name, { mark, dice: scoreOf(image, "expected_dice") });
  else marks.edits.delete(image.name);
  withStorage(() => localStorage.setItem(MARKS_KEY, JSON.stringify([...marks.edits].map(([name, edit]) => [name, edit.mark].concat(edit.dice ?? [])))));
  return earlier;
}

function setMark(image, mark) {
  marks.undoable.push([image, writeMark(image, mark)]);
}

// Returns the image whose mark was put back, if any.
function undoMark() {
  const [image, earlier] = marks.undoable.pop() ?? [];
  if (image) writeMark(image, earlier);
  return image;
}

// A name as scores.csv has it, which a spreadsheet takes for no formula, number or date. A test holds the two together.
function asText(name) {
  const lower = name.toLowerCase();
  const risky = /^[\p{White_Space}\x1c-\x1f]*[=+\-@]|^['\t\r]/u.test(name);
  const rest = lower.replace(/(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*/g, "");
  const numeric = (/\d/.test(name) && /^[\d.,:/\-+e% ]*$/.test(rest)) || lower === "true" || lower === "false";
  return risky || numeric ? `'${name}` : name;
}

function downloadMarks(chosen, filename) {
  const cell = (text) => (/[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  // `decide` refuses the marks of another model. The letter keeps a spreadsheet from reading its hash as a number.
  const model = cell(`m${run.id.slice(0, 12)}`);
  const rows = [...new Set(chosen)].filter(markOf).map((image) => `${cell(asText(image.name))},${markOf(image)},${model}\r\n`);
  // A byte of a name that is not UTF-8 is escaped, as in scores.csv.
  const text = `\ufeffname,mark,model\r\n${rows.join("")}`.replace(/\p{Surrogate}/gu, (half) => `\\u${half.charCodeAt(0).toString(16)}`);
  element("a", { href: URL.createObjectURL(new Blob([text], { type: "text/csv" })), download: filename }).click();
}
