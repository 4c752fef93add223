// The header's controls. Each one's id is its key in the place.

// Leaves equal options alone, since replacing them would close a list that is open.
function setOptions(select, pairs, value) {
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) !== JSON.stringify(pairs)) select.replaceChildren(...pairs.map(([key, title]) => new Option(title, key)));
  select.value = pairs.some(([key]) => key === value) ? value : (pairs[0]?.[0] ?? "");
}

// Shows what was typed under this key of the place. Setting an equal value would move the caret.
function setField(input, key) {
  if (input.value !== asked(key)) input.value = asked(key);
  input.setAttribute("aria-invalid", input.matches(".number") && asked(key).trim() !== "" && askedNumber(key) === null);
}

// Marks come and go, but the other groups are worth offering only if the run has such images.
const USEFUL_GROUPS = Object.keys(GROUPS).filter((group) => ["good", "bad", "unmarked"].includes(group) || images.some((image) => GROUPS[group][1](image)));

function renderFilters() {
  const scores = measures().map(({ name, title }) => [name, title]);
  const groups = [...new Set([...USEFUL_GROUPS, askedGroup()])].filter(Boolean).map((group) => [group, GROUPS[group][0]]);
  setOptions(byId("show"), [["", "all"], ...(auditSample.length ? [["audit", "the audit sample"]] : []), ...groups], asked("show"));
  setOptions(byId("sort"), [["", "order of scores.csv"], ...scores, ["name", "name"]], asked("sort"));
  setOptions(byId("class"), [["", "any"], ...Object.entries(inObjects() ? run.objects.names : run.classes)], inObjects() ? asked("class") : `${askedClass()}`);
  setOptions(byId("decision"), [["", "any"], ...Object.entries(OUTCOMES).map(([letter, { title }]) => [letter, title])], asked("decision"));
  for (const button of byId("views").children) button.setAttribute("aria-pressed", Boolean(button.value) === inObjects());
  setOptions(byId("filter"), scores, asked("filter") || "expected_dice");
  for (const id of ["least", "most", "search"]) setField(byId(id), id === "search" || askedMeasure("filter") ? id : "");
  for (const id of ["reverse", "unfamiliar"]) byId(id).checked = asked(id) !== "";
  document.body.classList.toggle("audit", inAudit());
  document.body.classList.toggle("objects", inObjects());
}

// What else a control's change implies. A range belongs to the score that it was typed for.
function consequences({ id, value }) {
  const noRange = { least: "", most: "" };
  if (id === "least" || id === "most") return { filter: byId("filter").value };
  if (id === "filter") return noRange;
  if (id === "class" && askedMeasure("filter")?.ofClass) return noRange;
  return id === "show" && value === "audit" ? AUDIT_PLACE : {};
}

let typingIn = null;
document.querySelector("header").addEventListener("input", ({ target }) => {
  const value = target.type === "checkbox" ? (target.checked ? "1" : "") : target.value;
  // All that is typed into one field is one step for Back.
  go({ page: "", ...consequences(target), [target.id]: value }, { step: typingIn !== target });
  typingIn = target.matches(".number, #search") ? target : null;
  scrollTo(0, 0);
});
document.querySelector("header").addEventListener("focusout", () => (typingIn = null));
addEventListener("popstate", () => (typingIn = null));

byId("no-match").querySelector("button").onclick = () => go(NO_FILTERS, { step: true });
byId("class").parentElement.hidden = !run.classes.length;
byId("decision").parentElement.hidden = !outcomes.size;
byId("unfamiliar").parentElement.hidden = !columnIndex.has("unfamiliar");
