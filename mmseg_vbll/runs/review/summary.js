// What is said of the run as a whole: warnings, the promise of `decide`, the inputs that failed, and the metrics.

function showFailures() {
  const box = byId("failed");
  box.hidden = false;
  box.querySelector("summary").textContent = `Not predicted: ${run.failed.length}`;
  box.querySelector("ul").append(...run.failed.map((cause) => element("li", {}, cause)));
}

function showDecisions() {
  const titles = { accept: "Accept", review: "Review", audited: "Audited", "verdict-bad": "Judged bad" };
  const buttons = Object.entries(titles).flatMap(([show, title]) => {
    const count = images.filter(GROUPS[show][1]).length, onclick = () => go({ ...NO_FILTERS, show }, { step: true });
    return count || show === "accept" ? [element("button", { className: `badge ${show}`, onclick }, `${title}: ${count}`)] : [];
  });
  byId("decided").hidden = false;
  byId("decided").querySelector(".bar").prepend(...buttons);
  // A saved rule gives no areas.
  byId("decided").querySelector("a").hidden = !decisions.audited.length;
  // A promise about no images would read as reassurance.
  const nothing = decisions.review.length && !decisions.accept.length;
  byId("promise").textContent = nothing ? "No image can be accepted. The command that decided prints why." : decisions.promise;
}

// Marks can put the decisions out of date. An earlier release also stored warnings that its promise did not hold.
function renderOutdated() {
  const changed = isDecided ? images.filter(outdatesDecisions).length : 0, doubts = decisions.warnings ?? [];
  const hasSample = auditSample.length > 0 || Boolean(decisions.audited?.length);
  const cause = doubts.length ? doubts.join(" ") : `${changed} of the marks changed since they were made.`;
  document.body.classList.toggle("outdated", changed + doubts.length > 0);
  setTexts("#outdated b", `The decisions are out of date, and their promise does not hold. ${cause}`);
  setTexts("#outdated span", hasSample ? "Download audit.csv, run this again, and reload:" : "Draw a sample and reload, to audit this run:");
  setTexts("#outdated code", hasSample ? DECIDE : "mmseg-vbll pick RUN --count 50 --for audit");
  byId("outdated").querySelector("button").hidden = !hasSample;
}

function showMetrics() {
  const overall = [], classes = [], maps = new Map();
  for (const [key, value] of Object.entries(run.metrics)) {
    const dot = key.indexOf("."), owner = key.slice(0, dot), name = key.slice(dot + 1);
    if (dot < 0) overall.push([spoken(key), figure(value)]);
    else if (owner === "IoU") classes.push([name, figure(value)]);
    else maps.set(owner, { ...maps.get(owner), [name]: figure(value) });
  }
  const table = (head, rows) =>
    element("div", { className: "table" }, element("table", {}, tableRow(head, "th"), ...rows.map((row) => tableRow(row))));
  const mapTable = table(
    ["Map", ...Object.keys(maps.get("total")).map(spoken)],
    [...maps].map(([name, scores]) => [spoken(name), ...Object.values(scores)]),
  );
  const box = byId("metrics");
  box.hidden = false;
  // Labels that only mark unknown objects give no scores of classes, and no plots.
  if (!classes.length) {
    box.querySelector("summary").textContent = "Metrics of unknown objects";
    box.querySelector("div").append(mapTable);
    return;
  }
  const headline = ["mIoU", "NLL", "ECE"].map((name) => `${name}\u00a0${figure(run.metrics[name])}`);
  box.querySelector("summary").textContent = `Metrics and plots: ${headline.join(" · ")}`;
  box.querySelector("div").append(
    table(["Metric", ""], overall),
    table(["Class", "IoU"], classes),
    mapTable,
    element("img", { src: `plots/reliability.png${FRESH}`, alt: "Reliability diagram" }),
    element("img", { src: `plots/risk_coverage.png${FRESH}`, alt: "Risk–coverage curves" }),
  );
}

const DECIDE = decisions.command ?? "mmseg-vbll decide RUN --labels audit.csv";
setTexts("#audit code", DECIDE);
if (run.warning) warn(run.warning);
if (isDecided) showDecisions();
if (run.failed.length) showFailures();
if (run.metrics) showMetrics();
