// One validation against depth: a row of bars for each layer.

const TERMS = [
  { name: "transport", colour: "#2f7ed8", hint: "From W1: how far the sample may lie from the true distribution" },
  { name: "concentration", colour: "#8fc1f0", hint: "From the diameter: the luck of this sample" },
  { name: "label noise", colour: "#e8791b", hint: "From how often neighbours have other labels" },
  { name: "label concentration", colour: "#f3c08c", hint: "The luck of this sample's labels" },
];

function valuesAt(series, id, index) {
  const lines = series.layerCharts.find((chart) => chart.id === id)?.lines ?? [];
  return series.layers.map((_, depth) => lines.find((line) => line.layer === depth)?.values[index] ?? null);
}

// So that a bar means the same wherever the slider stands.
function largestEver(chart) {
  chart.largest ??= extent([[0, ...chart.includes], ...chart.lines.map((line) => line.values)])[1];
  return chart.largest;
}

function segment(share, background, opacity = 1) {
  return html("span", { style: { width: `${100 * Math.max(0, Math.min(share, 1))}%`, background, opacity } });
}

// `describe(depth)` gives a layer's segments and its text.
function bars(series, marks, describe) {
  const rows = series.layers.map((layer, depth) => {
    const [segments, text] = describe(depth);
    const tags = marks[depth].map((mark) => html("em", { class: mark === "collapsed" && "bad" }, mark));
    return [
      html("div", { class: "name", title: layer.name }, layer.short),
      html("div", { class: "bar" }, segments),
      html("div", { class: "value" }, text, tags),
    ];
  });
  return html("div", { class: "bars" }, rows);
}

function marksAmong(validation, wanted) {
  return validation.marks.map((marks) => marks.filter((mark) => wanted.includes(mark)));
}

function logLength(value, chart) {
  chart.least ??= extent(chart.lines.map((line) => line.values.filter((other) => other > 0)))[0];
  const start = Math.log10(chart.least) - 0.5;
  return value > 0 ? (Math.log10(value) - start) / (Math.log10(largestEver(chart)) - start) : 0;
}

function certifiedProfile(series, chart, index) {
  const validation = series.validations[index], errors = valuesAt(series, "probe_error", index);
  const limits = valuesAt(series, chart.id, index), largest = largestEver(chart);
  const own = validation.error == null ? "" : ` The model itself errs ${formatted(validation.error, true)}.`;
  const sentence = `A linear head's held-out error on each layer and, fainter, the most that its true error can be. Lower is better.${own}`;
  const body = bars(series, marksAmong(validation, ["best probe", "collapsed"]), (depth) => {
    const colour = depthColour(depth, series.layers.length), [error, limit] = [errors[depth], limits[depth]];
    if (limit == null) return [[], "–"];
    const segments = [segment(error / largest, colour), segment((limit - error) / largest, colour, 0.35)];
    return [segments, `${formatted(error, true)} ≤ ${formatted(limit, true)}`];
  });
  return card({ title: "Certified error by layer", sentence, caveat: chart.caveat }, body);
}

function boundProfile(series, chart, index) {
  const validation = series.validations[index], bounds = valuesAt(series, chart.id, index);
  const sentence = "The paper's Eq. (1) on a log scale, coloured by each term's share; it is loose, and only compares layers. Lower is better.";
  const body = bars(series, marksAmong(validation, ["best", "best hidden", "collapsed"]), (depth) => {
    const length = logLength(bounds[depth], chart), terms = validation.terms[depth] ?? [];
    const segments = terms.map((term, place) => segment((length * term) / (bounds[depth] || 1), TERMS[place].colour));
    return [segments, formatted(bounds[depth])];
  });
  const used = TERMS.filter((_, place) => validation.terms.some((terms) => terms?.[place] > 0));
  return card({ title: "The bound and its terms", sentence }, body, legend(used));
}

function plainProfile(series, chart, index) {
  const values = valuesAt(series, chart.id, index);
  chart.lowest ??= Math.min(0, extent([[0, 1], ...chart.lines.map((line) => line.values)])[0]);
  const { lowest } = chart, range = largestEver(chart) - lowest;
  const body = bars(series, series.layers.map(() => []), (depth) => {
    const value = values[depth], length = chart.isLog ? logLength(value, chart) : Math.abs(value) / range;
    const before = segment((Math.min(value, 0) - lowest) / range, "none"); // a negative bar ends at 0
    return [[before, segment(length, depthColour(depth, series.layers.length))], formatted(value, chart.isShare)];
  });
  return card({ ...chart, title: chart.isLog ? `${chart.title}, on a log scale` : chart.title }, body);
}

function profileCards(series, index) {
  const special = { certified_probe_error: certifiedProfile, bound: boundProfile };
  const leading = series.layerCharts.filter((chart) => chart.id in special);
  const others = series.layerCharts.filter((chart) => chart.inProfile && !(chart.id in special));
  return [
    html("div", { class: "cards wide" }, leading.map((chart) => special[chart.id](series, chart, index))),
    html("div", { class: "cards" }, others.map((chart) => plainProfile(series, chart, index))),
  ];
}
