// The page's sections. `view` holds the chosen run and series, and those that are overlaid.

const KIND_TITLES = {
  leak: "Leak", collapse: "Collapse", overfitting: "Overfitting", mislabeled: "Wrong held-out labels",
  shift: "Shift", better_layer: "A better layer", not_learning: "Not learning",
  ignored_class: "An ignored class", step_bug: "A bug in the step", overconfident: "Overconfident",
  training_labels: "Wrong training labels",
};

function findingsSection({ run, series }) {
  const findings = series.findings.map((finding) => {
    const place = [finding.layer && `in ${finding.layer}`, series.isFit && `from epoch ${finding.epoch}`];
    return html(
      "article", { class: `finding ${finding.kind}` },
      html("h3", {}, KIND_TITLES[finding.kind] ?? finding.kind, html("small", {}, place.filter(Boolean).join(", "))),
      html("p", {}, finding.message),
      html("p", { class: "hint" }, finding.advice),
    );
  });
  const elsewhere = run.series.filter((other) => other !== series && other.findings.length);
  const none = html("article", { class: "finding none" }, html("h3", {}, series.allClear));
  const verdict = html("article", { class: "finding verdict" }, html("h3", {}, "Verdict"), series.verdict.map((line) => html("p", {}, line)));
  return html(
    "section", { id: "findings" },
    html("div", { class: "cards wide" }, findings.length ? findings : none, verdict),
    elsewhere.map((other) => html("p", { class: "caveat" },
      `Findings in ${other.name}: ${other.findings.map((finding) => finding.kind).join(", ")}. Choose it under Data.`)),
  );
}

// Runs that pick their checkpoints by different rules are ranked by their plain error.
function ranked(runs) {
  const key = new Set(runs.map((run) => run.rule)).size > 1 ? "plainOrder" : "order";
  return runs.toSorted((a, b) => a[key].map((value, index) => Math.sign(value - b[key][index])).find(Boolean) ?? 0);
}

function runsSection(view, runs, actions) {
  if (runs.length < 2) return null;
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.hyperparameters)))]
    .filter((key) => new Set(runs.map((run) => run.hyperparameters[key])).size > 1);
  const columns = Object.keys(runs[0].cells).filter((key) => runs.some((run) => run.cells[key] !== "-"));
  const rows = ranked(runs).map((run) => {
    const shown = view.shown.find((entry) => entry.run === run), isChosen = run === view.run;
    const box = html("input", {
      type: "checkbox", "aria-label": `Overlay ${run.name}`, checked: actions.isOverlaid(run) || isChosen,
      disabled: isChosen, onchange: () => actions.toggle(run),
    });
    const name = html("button", { class: isChosen ? "link chosen" : "link", onclick: () => actions.choose(run.id) }, run.name);
    const swatch = html("i", { class: "swatch", style: { background: view.shown.length > 1 && shown ? shown.colour : "none" } });
    return [[box, swatch, name], ...keys.map((key) => run.hyperparameters[key] ?? "-"), ...columns.map((key) => run.cells[key])];
  });
  const all = html("button", { onclick: actions.toggleAll }, view.shown.length > 1 ? "Overlay none" : "Overlay all");
  const hint = html("p", { class: "hint" }, "Best first, each at the epoch to keep. Click a name to open that run, or tick it to overlay its curves. ", all);
  return section("runs", "Runs", hint, table(["run", ...keys, ...columns], rows));
}

// Epochs, unless some run validates several times in one.
function timeline(view) {
  const byEpoch = view.shown.every(({ series }) => new Set(series.epochs).size === series.epochs.length);
  // Under a time budget only some validations have layers.
  const times = (series, group = "modelCharts") => {
    const all = byEpoch ? series.epochs : series.steps;
    return group === "modelCharts" ? all : series.measured.map((index) => all[index]);
  };
  const isAlone = view.shown.length === 1;
  const keep = isAlone && view.series.keep != null ? times(view.series)[view.series.keep] : null;
  return { unit: byEpoch ? "epoch" : "step", times, keep, isAlone };
}

function ownLines(series, chart, times) {
  return chart.lines.map((line, index) => {
    const layer = series.layers[line.layer];
    if (!layer) return { ...line, times, colour: line.isAside ? "#8b95a1" : distinctColour(line.colour ?? index) };
    return { ...line, times, name: layer.short, hint: layer.name, colour: depthColour(line.layer, series.layers.length) };
  });
}

// Of each overlaid run, the lines that `choose` picks, in that run's colour.
function overlaidCards(view, group, choose) {
  const { unit, times } = timeline(view), charts = new Map();
  for (const { run, series, colour, isDashed } of view.shown) {
    for (const chart of series[group]) {
      if (!charts.has(chart.title)) charts.set(chart.title, { ...chart, caveat: "", lines: [] });
      const joined = charts.get(chart.title);
      for (const line of choose(chart, series)) {
        const name = chart.caveat ? `${run.name} (leak)` : run.name;
        joined.lines.push({ ...line, isLimit: isDashed, name, colour, times: times(series, group) });
        if (chart.caveat) joined.caveat = "NOT VALID for the runs with a leak.";
        joined.what = line.name;
      }
    }
  }
  return [...charts.values()].filter((chart) => chart.lines.length)
    .map((chart) => curves({ ...chart, title: chart.what ?? chart.title }, chart.lines, unit, null));
}

function ownCards(view, group) {
  const { unit, times, keep } = timeline(view), { series } = view;
  return series[group].map((chart) => curves(chart, ownLines(series, chart, times(series, group)), unit, keep));
}

function hasCurves(view) {
  return view.shown.some(({ series }) => series.steps.length > 1);
}

function modelSection(view) {
  if (!hasCurves(view)) return null;
  const leading = (chart) => [
    chart.lines.find((line) => chart.isShare && line.isLimit) ?? chart.lines.find((line) => !line.isAside && line.name !== "Training loss"),
  ].filter(Boolean);
  const cards = timeline(view).isAlone ? ownCards(view, "modelCharts") : overlaidCards(view, "modelCharts", leading);
  return cards.length > 0 && section("model", "The model", html("div", { class: "cards" }, cards));
}

function layersSection(view, layerName, onLayer) {
  if (!hasCurves(view)) return null;
  const { series } = view;
  if (timeline(view).isAlone) {
    const within = series.prefix && ` Names are within ${series.prefix}.`;
    const hint = html("p", { class: "hint" }, "Blue is nearest to the input, and red is the output.", within);
    return section("layers", "The layers over time", hint, html("div", { class: "cards" }, ownCards(view, "layerCharts")));
  }
  const names = series.layers.map(({ name }) => name), chosen = names.includes(layerName) ? layerName : names.at(-1);
  const ofLayer = (chart, other) => chart.lines.filter((line) => other.layers[line.layer].name === chosen);
  return section(
    "layers", "One layer in each run",
    html("p", {}, picker("Layer", names.map((name) => [name, name]), chosen, onLayer)),
    html("div", { class: "cards" }, overlaidCards(view, "layerCharts", ofLayer)),
  );
}

function unlabeledSection(view) {
  const { series } = view;
  if (!series.unlabeled.length) return null;
  const cards = series.steps.length > 1 ? ownCards(view, "unlabeledCharts") : series.unlabeledCharts
    .filter((chart) => chart.id === "shift")
    .map((chart) => plainProfile({ ...series, layerCharts: [chart] }, chart, 0));
  return section("unlabeled", "Data without labels", html("p", { class: "hint" }, "At the latest validation:"),
    series.unlabeled.map((line) => html("p", {}, line)), html("div", { class: "cards" }, cards));
}

function tablesSection({ series }) {
  const cards = series.tables.map((found) => card(found, table(found.headings, found.rows)));
  return cards.length > 0 && section("examples", "Examples and classes, at the latest validation", html("div", { class: "cards" }, cards));
}

// The profile and the notes follow the slider. A `position` of null follows the latest validation.
function slidingSections({ series }, position, onSlide) {
  const last = series.measured.length - 1;
  const nearestToKeep = series.measured.findLastIndex((index) => index <= series.keep);
  const [title, body, notes, methods] = [html("output"), html("div"), html("ul"), html("ul")];

  function draw(index) {
    const validation = series.validations[index];
    slider.value = index;
    title.textContent = validation.title + (last > 0 && series.measured[index] === series.keep ? " (the one to keep)" : "");
    body.replaceChildren(...profileCards(series, index));
    const items = (numbers) => numbers.map((note) => html("li", {}, series.texts[note]));
    notes.replaceChildren(...items(validation.notes));
    methods.replaceChildren(...items(validation.methods));
  }

  function slide(index) {
    onSlide(index === last ? null : index);
    draw(index);
  }

  const slider = html("input", { type: "range", min: 0, max: last, "aria-label": "Validation", oninput: () => slide(+slider.value) });
  const toKeep = series.keep != null && html("button", { onclick: () => slide(Math.max(nearestToKeep, 0)) }, "Go to the one to keep");
  draw(Math.min(position ?? last, last));
  return {
    profile: section("profile", "From input to output", html("div", { class: "slider" }, last > 0 && [slider, toKeep], title), body),
    notes: section("notes", "Notes", notes, html("h3", {}, "How the monitor measured"), methods),
  };
}
