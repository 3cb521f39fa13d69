// What both pages share. Users' text enters a page only through `element` or a chart's own text, never as markup.
const COLOURS = ["#2f74e0", "#e07b00", "#1a9e77", "#c2569e", "#8a6fd6", "#a6761d", "#5aa9c9", "#d64545", "#8b919a"];

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

function amount(metric, value) {
  const scales = {
    peak_bytes: [1024, ["B", "KiB", "MiB", "GiB"]],
    flops: [1000, ["FLOP/s", "kFLOP/s", "MFLOP/s", "GFLOP/s", "TFLOP/s"]],
    bytes: [1000, ["B/s", "kB/s", "MB/s", "GB/s"]],
    error: [1, ["of its limit"]],
  };
  const usual = metric.endsWith("_us") ? [1000, ["µs", "ms", "s"]] : metric.startsWith("bytes_") ? scales.peak_bytes : [1000, ["", "k", "M", "G"]];
  const [step, units] = scales[metric] ?? usual;
  let power = 0;
  while (value >= 999.5 && power < units.length - 1) [value, power] = [value / step, power + 1];
  return `${Number(value.toPrecision(3))} ${units[power]}`;
}

function table(headers, rows, attributes = {}) {
  const head = element("thead", {}, element("tr", {}, headers));
  return element("table", attributes, head, element("tbody", {}, rows.map((cells) => element("tr", {}, cells))));
}

// What a chart's tooltips say, for those without a pointer. The rows are made when it is first opened.
function valuesOf(headers, rows) {
  const details = element("details", { class: "values" }, element("summary", { class: "quiet" }, "Values"));
  const cells = (tag, texts) => texts.map((text) => element(tag, {}, String(text)));
  const fill = () => details.append(element("div", { class: "scroll", tabindex: 0 }, table(cells("th", headers), rows().map((row) => cells("td", row)))));
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

const command = (text) => element("div", { class: "command" }, element("pre", {}, text), element("button", { type: "button", class: "copy" }, "Copy"));

// The clipboard is closed to pages that are served without TLS, and there the selection is left for Ctrl-C.
document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  const copying = navigator.clipboard?.writeText(target.previousElementSibling.textContent) ?? Promise.reject();
  target.textContent = await copying.then(() => "Copied", () => "Press Ctrl-C");
  setTimeout(() => (target.textContent = "Copy"), 2000);
});
