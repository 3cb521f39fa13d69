// Helpers for both pages. Users' text enters a page only through `element` or a chart's own text, never as markup.
const COLOURS = ["#2f74e0", "#e07b00", "#1a9e77", "#c2569e", "#8a6fd6", "#a6761d", "#5aa9c9", "#d64545", "#8b919a"];

// Create a DOM element. A child may be a node, a string, an array of these, or null for nothing.
function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

// Return the factor between a metric's units, and their names from the smallest up.
function unitsOf(metric) {
  if (metric === "flops") return [1000, ["FLOP/s", "kFLOP/s", "MFLOP/s", "GFLOP/s", "TFLOP/s"]];
  if (metric === "bytes") return [1000, ["B/s", "kB/s", "MB/s", "GB/s"]];
  if (metric === "error") return [1, ["of its limit"]];
  if (metric.endsWith("_us")) return [1000, ["µs", "ms", "s"]];
  if (metric === "peak_bytes" || metric.startsWith("bytes_")) return [1024, ["B", "KiB", "MiB", "GiB"]];
  return [1000, ["", "k", "M", "G"]];
}

// Format a metric's value to three digits, with a fitting unit.
function formatValue(metric, value) {
  const [factor, units] = unitsOf(metric);
  let power = 0;
  while (value >= 999.5 && power < units.length - 1) {
    value /= factor;
    power += 1;
  }
  return `${Number(value.toPrecision(3))} ${units[power]}`;
}

// Create a table from its header cells and its rows of cells.
function table(headers, rows, attributes = {}) {
  const head = element("thead", {}, element("tr", {}, headers));
  const body = element("tbody", {}, rows.map((cells) => element("tr", {}, cells)));
  return element("table", attributes, head, body);
}

// Create a folded table of a chart's values, for readers who cannot point at its tooltips.
// `makeRows` is called when the table is first opened.
function valuesTable(headers, makeRows) {
  const details = element("details", { class: "values" }, element("summary", { class: "quiet" }, "Values"));
  const cells = (tag, texts) => texts.map((text) => element(tag, {}, String(text)));
  const fill = () => {
    const rows = makeRows().map((row) => cells("td", row));
    details.append(element("div", { class: "scroll", tabindex: 0 }, table(cells("th", headers), rows)));
  };
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

// Create a box that shows a shell command, with a button that copies it.
function copyableCommand(text) {
  const button = element("button", { type: "button", class: "copy" }, "Copy");
  return element("div", { class: "command" }, element("pre", {}, text), button);
}

// The clipboard is closed to pages that are served without TLS, and there the selection is left for Ctrl-C.
document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  const copying = navigator.clipboard?.writeText(target.previousElementSibling.textContent) ?? Promise.reject();
  target.textContent = await copying.then(() => "Copied", () => "Press Ctrl-C");
  setTimeout(() => (target.textContent = "Copy"), 2000);
});
