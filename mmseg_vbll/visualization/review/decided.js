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
for (const image of imagesIn(Object.keys(decisions.dice ?? {}))) image.auditDice = decisions.dice[image.name];

// In the order drawn, so that its first part is a random sample too, and a later draw comes after it.
const auditSample = imagesIn(decisions.audit);
const inAudit = () => asked("show") === "audit" && auditSample.length > 0;
