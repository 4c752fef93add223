// Rejecting the pixels beyond a threshold. It is a value of a map, so it means the same on every image.

const REJECTED = [0, 229, 255];
const askedLimit = (map) => askedNumber(`limit.${map}`);

// The numbers of pixels with data, of those kept, and of the labelled and the wrong among the kept.
function countsInImage({ planes }, codes, rejected) {
  let all = 0, kept = 0, labelled = 0, wrong = 0;
  const truth = planes.truth?.codes, errors = planes.errors?.codes, ignored = run.classes.length;
  const valid = planes.valid?.codes;
  for (let pixel = 0; pixel < codes.length; pixel++) {
    if (valid && !valid[pixel]) continue;
    all++;
    if (rejected[codes[pixel]]) continue;
    kept++;
    if (truth && truth[pixel] !== ignored) {
      labelled++;
      wrong += errors[pixel];
    }
  }
  return { all, kept, labelled, wrong };
}

// The same for the run, interpolated in what `merge_counts` gives.
function countsInRun(map, limit) {
  const { edges, all, labelled, wrong } = run.counts[map];
  const value = limit === null ? Infinity : run.scales[map].low_is_uncertain ? -limit : limit;
  const above = edges.findIndex((edge) => edge > value);
  const upTo = (pixels) => {
    if (!pixels || above === 0) return 0;
    if (above < 0) return pixels.at(-1);
    const part = (value - edges[above - 1]) / (edges[above] - edges[above - 1]);
    return pixels[above - 1] + part * (pixels[above] - pixels[above - 1]);
  };
  return { all: all.at(-1), kept: upTo(all), labelled: upTo(labelled), wrong: upTo(wrong) };
}

// Shows the threshold and its figures, and returns a canvas of the rejected pixels, if there is a threshold.
function applyThreshold(content, map, limit) {
  const scale = run.scales[map], below = scale.low_is_uncertain, { codes, values } = content.planes[map];
  const rejected = values.map((value) => limit !== null && (below ? value < limit : value > limit));
  const slider = byId("threshold"), share = limit === null ? 1 : below ? 1 - shareOf(scale, limit) : shareOf(scale, limit);
  slider.value = Math.round(share * slider.max);
  byId("reject").dataset.map = map;

  const counts = [countsInImage(content, codes, rejected), ...(run.counts?.[map] ? [countsInRun(map, limit)] : [])];
  const ratio = (part, whole) => (whole ? percent(clamp(part / whole, 0, 1)) : "–");
  byId("rejected").replaceChildren(
    tableRow(["", "This image", "Whole run"].slice(0, 1 + counts.length), "th"),
    tableRow([limit === null ? "Rejected" : `Rejected: ${below ? "below" : "above"} ${limit}`, ...counts.map(({ all, kept }) => ratio(all - kept, all))]),
    ...(columnIndex.has("error_rate") ? [tableRow(["Wrong, of those kept", ...counts.map(({ labelled, wrong }) => ratio(wrong, labelled))])] : []),
  );
  return limit === null ? null : painted(content, codes, rejected.map((is) => is && REJECTED));
}

// A scale from 100.2 to 100.4 needs more digits than one from 0 to 1.
const rounded = ({ bottom, top }, value, digits) => Number(value.toPrecision(digits + Math.ceil(Math.log10(Math.max(Math.abs(bottom) / (top - bottom), 1)))));

// The slider's right end is no threshold.
byId("threshold").oninput = ({ target }) => {
  const map = byId("reject").value, scale = run.scales[map], share = target.value / target.max;
  const limit = rounded(scale, valueAt(scale, scale.low_is_uncertain ? 1 - share : share), 3);
  go({ [`limit.${map}`]: share < 1 ? limit : "" });
};
byId("limit").oninput = ({ target }) => go({ [`limit.${byId("reject").value}`]: target.value });
// Another map has its own threshold. If it has none yet, it starts with one that rejects as much of the run.
byId("reject").oninput = ({ target }) => {
  const map = target.value, before = target.dataset.map, limit = askedLimit(before), counts = run.counts?.[map];
  if (limit === null || askedLimit(map) !== null || !counts || !run.counts[before]) return go({ reject: map });
  const { all, kept } = countsInRun(before, limit);
  const edge = counts.edges[counts.all.findIndex((pixels) => pixels >= (kept / all) * counts.all.at(-1))];
  go({ reject: map, [`limit.${map}`]: rounded(run.scales[map], run.scales[map].low_is_uncertain ? -edge : edge, 4) });
};
