// What `pick` and `decide` wrote to decisions.js, beside the page.

async function loadDecisions() {
  const content = await contentOf(`decisions.js${FRESH}`);
  if (content?.version === 1) return content;
  if (content) warn("decisions.js is from a newer mmseg-vbll, so no decision is shown. Run predict again with that version.");
  if (content === undefined) warn("decisions.js is damaged, so no decision is shown. Run decide again.");
  return {};
}

// FNV-1a, with a last mixing so that names which differ in one digit land far apart.
function hashOf(text) {
  let hash = 0x811c9dc5;
  for (const character of text) hash = Math.imul(hash ^ character.codePointAt(0), 0x01000193);
  hash = Math.imul(hash ^ (hash >>> 16), 0x85ebca6b);
  hash = Math.imul(hash ^ (hash >>> 13), 0xc2b2ae35);
  return (hash ^ (hash >>> 16)) >>> 0;
}

const decisions = await loadDecisions();
const imagesIn = (names = []) => names.map((name) => imageNamed.get(name)).filter(Boolean);
for (const decision of ["accept", "review", "audited"]) {
  for (const image of imagesIn(decisions[decision])) image.decision = decision;
}
for (const image of imagesIn(Object.keys(decisions.dice ?? {}))) image.auditDice = decisions.dice[image.name];

// In an order that has nothing to do with any score, so that the first part of the sample is a random sample too.
const auditSample = imagesIn(decisions.audit).sort((a, b) => hashOf(a.name) - hashOf(b.name));
const inAudit = () => asked("show") === "audit" && auditSample.length > 0;
