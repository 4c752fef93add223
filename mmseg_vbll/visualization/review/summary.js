// What is said of the run as a whole: warnings, the promise of `decide`, the inputs that failed, and the metrics.

function showFailures() {
  const box = byId("failed");
  box.hidden = false;
  box.querySelector("summary").textContent = `Not predicted: ${run.failed.length}`;
  box.querySelector("ul").append(...run.failed.map((cause) => element("li", {}, cause)));
}

function showDecisions() {
  const box = byId("decided"), titles = { accept: "Accept", review: "Review", audited: "Audited" };
  const buttons = Object.entries(titles).flatMap(([show, title]) => {
    const count = imagesIn(decisions[show]).length, onclick = () => go({ ...NO_FILTERS, show }, { step: true });
    return count || show !== "audited" ? [element("button", { className: `badge ${show}`, onclick }, `${title}: ${count}`)] : [];
  });
  box.hidden = false;
  box.querySelector(".bar").prepend(...buttons);
  // A saved rule gives no areas.
  box.querySelector("a").hidden = !decisions.audited.length;
  // The promise of `decide` is empty when nothing is accepted, and would read as reassurance.
  const nothing = decisions.audited.length && decisions.review.length && !decisions.accept.length;
  byId("promise").textContent = nothing ? "No image can be accepted at this risk. The decide command prints what would help." : decisions.promise;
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

new Set([run.warning, ...(decisions.warnings ?? [])].filter(Boolean)).forEach((text) => warn(text));
if (decisions.promise) showDecisions();
if (run.failed.length) showFailures();
if (run.metrics) showMetrics();
