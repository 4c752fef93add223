// What `pick` and `decide` wrote to decisions.js, beside the page.

async function loadDecisions() {
  const content = await contentOf(`decisions.js${FRESH}`);
  if (content?.version === 1) return content;
  if (content) warn("decisions.js is from a newer mmseg-vbll, so no decision is shown. Run predict again with that version.");
  if (content === undefined) warn("decisions.js is damaged, so no decision is shown. Run decide again.");
  return {};
}

const decisions = await loadDecisions();
const imagesIn = (names = []) => names.map((name) => imageNamed.get(name)).filter(Boolean);
for (const decision of ["accept", "review", "audited"]) {
  for (const image of imagesIn(decisions[decision])) image.decision = decision;
}
// Files of earlier releases have no verdicts and no marks.
for (const [key, field] of [["dice", "auditDice"], ["verdicts", "verdict"], ["marks", "runMark"]]) {
  for (const image of imagesIn(Object.keys(decisions[key] ?? {}))) image[field] = decisions[key][image.name];
}
const isDecided = images.some(({ decision }) => decision);

// In the order drawn, so that its first part is a random sample too, and a later draw comes after it.
const auditSample = imagesIn(decisions.audit);
for (const image of auditSample) image.drawn = true;
const inAudit = () => asked("show") === "audit" && auditSample.length > 0;
