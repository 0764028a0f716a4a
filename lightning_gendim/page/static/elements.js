// Elements, colours and numbers. Text only ever enters the page as text nodes.

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(node.style, value);
    else if (value !== false && value != null) node.setAttribute(key, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const DISTINCT_COLOURS = [
  "#2f7ed8", "#e8791b", "#1fa37a", "#d6455d", "#9467d6",
  "#b8960c", "#19a7c4", "#d562b5", "#8a6d57", "#78909c",
];

function distinctColour(index) {
  return DISTINCT_COLOURS[index % DISTINCT_COLOURS.length];
}

// From blue at the input through green to red at the output, visible in both themes.
function depthColour(depth, count) {
  const share = count > 1 ? depth / (count - 1) : 1;
  return `oklch(${0.58 + 0.16 * Math.sin(Math.PI * share)} 0.17 ${275 - 255 * share})`;
}

function formatted(value, isShare) {
  if (value == null) return "–";
  if (isShare) return `${(100 * value).toFixed(1)}%`;
  const size = Math.abs(value);
  if (size >= 1e6 || (size > 0 && size < 1e-3)) return value.toExponential(1).replace("e+", "e");
  return size >= 100 ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(3));
}

function legend(entries) {
  const items = entries.map(({ name, colour, isLimit, isAside, hint }) => {
    const style = { borderTopColor: colour, borderTopStyle: isLimit ? "dashed" : isAside ? "dotted" : "solid" };
    return html("span", { title: hint }, html("i", { style }), name);
  });
  return html("div", { class: "legend" }, items);
}

function card({ title, sentence, caveat }, ...children) {
  return html(
    "article", { class: "card" },
    html("h3", {}, title),
    html("p", { class: "hint" }, sentence),
    caveat && html("p", { class: "caveat" }, caveat),
    children,
  );
}

function section(id, title, ...children) {
  return html("section", { id }, html("h2", {}, title), children);
}

function table(headings, rows) {
  const head = html("thead", {}, html("tr", {}, headings.map((text) => html("th", {}, text))));
  const body = rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell))));
  return html("div", { class: "scroll" }, html("table", {}, head, html("tbody", {}, body)));
}

function picker(label, options, chosen, onChoice) {
  const items = options.map(([value, text]) => html("option", { value, selected: value === chosen }, text));
  const select = html("select", { "aria-label": label, onchange: () => onChoice(select.value) }, items);
  return html("label", {}, `${label} `, select);
}
