// A chart of curves against time. Each line has `name`, `colour`, `times` and `values`.

const PLOT = { width: 440, height: 210, left: 50, right: 430, top: 14, bottom: 178 };
const MOST_DOTS = 25;

function roundTicks(low, high, wholeOnly) {
  const rough = (high - low) / 5, unit = 10 ** Math.floor(Math.log10(rough));
  let step = [1, 2, 5, 10].map((factor) => factor * unit).find((size) => size >= rough);
  if (wholeOnly) step = Math.max(1, step);
  const first = Math.ceil(low / step), count = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length: count }, (_, index) => +((first + index) * step).toPrecision(12));
}

function extent(lists) {
  let low = Infinity, high = -Infinity;
  for (const values of lists) {
    for (const value of values) {
      if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  if (low > high) return [0, 1];
  const room = Math.abs(high) / 10 || 1;
  return high - low > 1e-9 * room ? [low, high] : [low - room, high + room];
}

function valueAxis(chart, lines) {
  const [least, most] = extent(lines.map((line) => line.values.filter((value) => value > 0)));
  const isLog = chart.isLog && least > 0 && most > 20 * least;
  const scaled = (value) => (value == null ? NaN : isLog ? Math.log10(value) : value);
  const includes = chart.isShare && chart.baseline == null ? [] : chart.includes; // errors near 80% would merge
  const [low, high] = extent([includes, ...lines.map((line) => line.values)].map((v) => v.map(scaled)));
  const margin = (high - low) / 20, start = low === 0 && !isLog ? 0 : low - margin, end = high + margin;
  const place = (value) => PLOT.bottom - ((scaled(value) - start) / (end - start)) * (PLOT.bottom - PLOT.top);
  const ticks = roundTicks(start, end, isLog).map((tick) => (isLog ? 10 ** tick : tick));
  const label = (tick) => (chart.isShare ? `${+(100 * tick).toPrecision(4)}%` : formatted(tick));
  return { place, ticks, label };
}

function curve(line, x, y) {
  const points = line.values.map((value, index) => [x(line.times[index]), y(value)]);
  const isDrawn = (index) => Number.isFinite(points[index]?.[1]);
  const drawn = points.filter((_, index) => isDrawn(index));
  const steps = drawn.map(([px, py], index) => `${index ? "L" : "M"}${px.toFixed(1)} ${py.toFixed(1)}`);
  const dashes = line.isLimit ? "6 4" : line.isAside ? "1.5 3.5" : null;
  const dots = drawn.length <= MOST_DOTS ? drawn : [];
  return [
    svg("path", { class: "curve", d: steps.join(""), stroke: line.colour, "stroke-dasharray": dashes }),
    dots.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.2, fill: line.colour })),
  ];
}

function nearestIndex(times, time) {
  return times.reduce((best, other, index) => (Math.abs(other - time) < Math.abs(times[best] - time) ? index : best), 0);
}

function tooltipRows(chart, lines, unit, time) {
  const allTimes = lines.flatMap((line) => line.times[nearestIndex(line.times, time)]);
  const shown = allTimes[nearestIndex(allTimes, time)];
  const rows = lines.filter((line) => line.times.includes(shown)).map((line) => {
    const value = formatted(line.values[line.times.lastIndexOf(shown)], chart.isShare);
    return html("div", {}, html("i", { style: { background: line.colour } }), line.name, html("b", {}, value));
  });
  return [html("div", {}, `${unit} ${shown}`), ...rows];
}

// `keep` is the time of the checkpoint to keep, or null.
function curves(chart, lines, unit, keep) {
  const [first, last] = extent(lines.map((line) => line.times));
  const x = (time) => PLOT.left + ((time - first) / (last - first)) * (PLOT.right - PLOT.left);
  const { place: y, ticks, label } = valueAxis(chart, lines);
  const across = (value, kind) => svg("line", { class: kind, x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) });
  const tooltip = html("div", { class: "tooltip", hidden: true });

  function point(event) {
    const box = plot.getBoundingClientRect(), share = (event.clientX - box.left) / box.width;
    const time = first + ((share * PLOT.width - PLOT.left) / (PLOT.right - PLOT.left)) * (last - first);
    tooltip.replaceChildren(...tooltipRows(chart, lines, unit, time));
    tooltip.className = share < 0.55 ? "tooltip right" : "tooltip";
    tooltip.hidden = false;
  }

  const plot = svg(
    "svg",
    {
      viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": chart.title,
      onpointermove: point, onpointerleave: () => (tooltip.hidden = true),
    },
    ticks.map((tick) => [across(tick, "grid"), svg("text", { x: PLOT.left - 6, y: y(tick) + 4, "text-anchor": "end" }, label(tick))]),
    roundTicks(first, last, true).map((tick) => svg("text", { x: x(tick), y: PLOT.bottom + 15, "text-anchor": "middle" }, formatted(tick))),
    svg("text", { x: (PLOT.left + PLOT.right) / 2, y: PLOT.height - 3, "text-anchor": "middle" }, unit),
    chart.baseline != null && across(chart.baseline, "baseline"),
    keep != null && [
      svg("line", { class: "keep", x1: x(keep), x2: x(keep), y1: PLOT.top, y2: PLOT.bottom }),
      svg("text", { class: "keep", x: Math.min(x(keep), PLOT.right - 6), y: PLOT.top - 4, "text-anchor": "middle" }, "keep"),
    ],
    lines.map((line) => curve(line, x, y)),
  );
  return card(chart, html("div", { class: "plot" }, plot, tooltip), legend(lines));
}
