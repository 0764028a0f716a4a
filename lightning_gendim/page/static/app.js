// The reader's choices, and the page that follows from them and from the runs.

class Page {
  constructor(root) {
    [this.header, this.main] = [html("header"), html("main")];
    root.append(this.header, this.main);
    Object.assign(this, { runs: [], problems: [], overlaid: new Set(), position: null });
  }

  // Each run has `id`, `name` and its content. The first is opened unless another was chosen.
  show(runs, problems) {
    this.runId ??= runs[0]?.id;
    this.runs = runs.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
    this.problems = problems;
    this.draw();
  }

  change(choices) {
    Object.assign(this, choices);
    this.draw();
  }

  view() {
    const run = this.runs.find(({ id }) => id === this.runId) ?? this.runs[0];
    const series = run.series.find(({ name }) => name === this.seriesName) ?? run.series[0];
    const shown = this.runs.filter((other) => other === run || this.overlaid.has(other.id))
      .map((other) => ({ run: other, series: other.series.find(({ name }) => name === series.name) }))
      .filter((entry) => entry.series)
      .map((entry, index) => ({ ...entry, colour: distinctColour(index), isDashed: index >= DISTINCT_COLOURS.length }));
    return { run, series, shown };
  }

  actions(view) {
    return {
      isOverlaid: (run) => this.overlaid.has(run.id),
      choose: (runId) => this.change({ runId, position: null }),
      toggle: (run) => {
        if (!this.overlaid.delete(run.id)) this.overlaid.add(run.id);
        this.draw();
      },
      toggleAll: () => this.change({ overlaid: new Set(view.shown.length > 1 ? [] : this.runs.map(({ id }) => id)) }),
    };
  }

  drawHeader(view) {
    const runs = this.runs.map(({ id, name }) => [id, name]), names = view.run.series.map(({ name }) => [name, name]);
    const key = JSON.stringify([runs, names, view.run.id, view.series.name]);
    if (key === this.headerKey) return; // an open list would close at every new validation
    this.headerKey = key;
    this.header.replaceChildren(
      html("h1", {}, "Generalization"),
      picker("Run", runs, view.run.id, this.actions(view).choose),
      picker("Data", names, view.series.name, (seriesName) => this.change({ seriesName, position: null })),
    );
  }

  draw() {
    try {
      this.drawSections();
    } catch (error) {
      this.main.replaceChildren(html("p", { class: "problem" }, `This run cannot be drawn: ${error.message}`));
    }
  }

  drawSections() {
    const problems = this.problems.map((text) => html("p", { class: "problem" }, text));
    if (!this.runs.length) {
      const waiting = "No history yet. It appears after the first validation of a Trainer that has a GeneralizationMonitor.";
      this.main.replaceChildren(...problems, html("p", {}, waiting));
      return;
    }
    const view = this.view();
    this.drawHeader(view);
    const { profile, notes } = slidingSections(view, this.position, (at) => (this.position = at));
    const sections = [
      findingsSection(view),
      runsSection(view, this.runs, this.actions(view)),
      modelSection(view),
      unlabeledSection(view),
      layersSection(view, this.layerName, (layerName) => this.change({ layerName })),
      profile,
      tablesSection(view),
      notes,
    ];
    const scrolled = [...this.main.querySelectorAll(".scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
    this.main.replaceChildren(...problems, ...sections.filter(Boolean));
    this.main.querySelectorAll(".scroll").forEach((box, index) => box.scrollTo(...(scrolled[index] ?? [0, 0])));
  }
}
