// The overview: what changed, a matrix of operators and hardware, and every case. The filters narrow all three.
(() => {
  const FIRST_CASES = 100;
  const form = document.getElementById("filters");
  const distinct = (cases, key) => d3.sort(new Set(cases.map((each) => each[key])));
  const has = (entry, kind) => entry.verdict !== "removed" && entry.events.some((event) => event.kind === kind && !isOver(event));
  const change = (entry) => (entry.recent[0] ? entry.recent.at(-1) / entry.recent[0] - 1 : 0);
  const ORDERS = {
    case: (entry) => entry.id,
    verdict: (entry) => (entry.verdict === "removed" ? 9 : ["failed", "regressed", "error", "undecided", "skipped", entry.verdict].indexOf(entry.verdict)),
    "last ran": (entry) => entry.ran,
    latest: (entry) => -(entry.recent.at(-1) ?? 0),
    change: (entry) => -change(entry),
  };

  function matrix(all) {
    const cases = all.filter((entry) => !entry.imported && entry.verdict !== "removed");
    if (!cases.length) return [];
    const [columns, groups] = [distinct(cases, "hardware"), d3.group(cases, (each) => each.op, (each) => each.hardware)];
    const cell = (op, hardware) => {
      const own = groups.get(op).get(hardware) ?? [];
      const counts = Object.entries(KINDS).map(([kind, label]) => [kind, label, own.filter((entry) => has(entry, kind)).length]);
      const flags = counts.filter(([, , count]) => count).map(([kind, label, count]) =>
        link({ op, hardware, kind }, badge(kind === "broken" ? "failed" : "undecided", `${count} ${kind === "step" ? "stepped" : label}`)));
      return element("td", { class: "flags" }, own.length ? [link({ op, hardware, kind: "" }, `${own.length} ${own.length > 1 ? "cases" : "case"}`), ...flags] : "");
    };
    const rows = distinct(cases, "op").map((op) => [element("th", { scope: "row" }, op), ...columns.map((hardware) => cell(op, hardware))]);
    return [table(["operator", ...columns].map((name) => element("th", {}, name)), rows)];
  }

  function sparkline(values) {
    const [least, most] = d3.extent(values);
    const middle = (least + most) / 2;
    const reach = Math.max((most - least) / 2, middle * 0.05) || 1; // so that noise does not look like news
    const svg = d3.create("svg").attr("viewBox", "0 0 90 22").attr("class", "spark").attr("aria-hidden", true);
    svg.append("path").attr("d", d3.line((_, index) => (90 * index) / (values.length - 1), (value) => 11 - (10 * (value - middle)) / reach)(values));
    return svg.node();
  }

  function caseTable(cases, { sort, reverse, rows: wanted }) {
    const order = Object.hasOwn(ORDERS, sort) ? sort : "verdict";
    const sorted = d3.sort(cases, ORDERS[order]);
    if (reverse) sorted.reverse();
    const header = (name) => {
      const arrow = name !== order ? "" : reverse ? " ↑" : " ↓";
      const attributes = name === order ? { "aria-sort": reverse ? "ascending" : "descending" } : {};
      return element("th", { ...attributes, class: ["last ran", "latest", "change"].includes(name) ? "number" : "" }, link({ sort: name, reverse: name === order && !reverse ? "1" : "" }, name + arrow));
    };
    const shown = Number(wanted) || FIRST_CASES;
    const rows = sorted.slice(0, shown).map((entry) => [
      element("td", {}, badge(entry.verdict)),
      element("td", { class: "whole" }, link({ case: entry.key }, element("code", {}, entry.id)), element("small", {}, entry.gpu)),
      element("td", { class: "number", "data-label": "last ran" }, day(entry.ran)),
      element("td", { class: "number" }, entry.is_current ? [amount(entry.quantity, entry.recent.at(-1)), element("small", {}, SITE.labels[entry.quantity])] : []),
      element("td", { class: "number" }, entry.is_current && entry.recent.length > 1 ? d3.format("+.1%")(change(entry)) : []),
      element("td", {}, entry.is_current && entry.recent.length > 1 ? sparkline(entry.recent) : []),
    ]);
    const headers = [...["verdict", "case", "last ran", "latest", "change"].map(header), element("th", {}, "last 30 runs")];
    return rows.length ? [table(headers, rows, { class: "cards" }), more("rows", shown, sorted.length, 500)] : [];
  }

  const VIEWS = {
    events: eventList,
    matrix,
    cases: (cases, now) => caseTable(cases.filter((entry) => !entry.imported), now),
    imported: (cases, now) => caseTable(cases.filter((entry) => entry.imported), now),
  };
  // The address that the overview was drawn for, and where the reader was when a case was opened.
  let [drawnFor, left] = [null, null];

  function draw() {
    const now = state();
    const [overview, opened] = [document.getElementById("overview"), SITE.cases.find((entry) => entry.key === now.case)];
    const comesBack = overview.hidden && !opened;
    if (opened && !overview.hidden) left = { top: scrollY, link: document.activeElement };
    overview.hidden = Boolean(opened);
    document.getElementById("case").hidden = !opened;
    if (opened) return openCase(opened);
    if (drawnFor !== (drawnFor = address({ case: "" }))) drawOverview(now);
    if (comesBack && left) {
      left.link.focus({ preventScroll: true });
      scrollTo(0, left.top);
    }
  }

  function drawOverview(now) {
    for (const field of form.elements) if (field.value !== (now[field.name] ?? "")) field.value = now[field.name] ?? "";
    const search = searcher(now.q);
    const cases = SITE.cases.filter(
      (entry) => search.hasCase(entry) && ["op", "hardware"].every((key) => !now[key] || entry[key] === now[key]) && (!now.kind || has(entry, now.kind)),
    );
    const focused = document.activeElement.closest("section");
    const position = focused && [...focused.querySelectorAll("a")].indexOf(document.activeElement);
    for (const [id, view] of Object.entries(VIEWS)) {
      const parts = view(cases, now, search).filter(Boolean);
      document.querySelector(`#${id} > div`).replaceChildren(...parts);
      document.getElementById(id).hidden = !parts.length;
    }
    focused?.querySelectorAll("a")[position]?.focus({ preventScroll: true }); // a keyboard keeps its place
  }

  const choices = {
    op: distinct(SITE.cases, "op").map((name) => [name, name]),
    hardware: distinct(SITE.cases, "hardware").map((name) => [name, name]),
    kind: Object.entries(KINDS),
  };
  for (const [name, options] of Object.entries(choices)) {
    form.elements[name].append(...[["", "all"], ...options].map(([value, label]) => element("option", { value }, label)));
  }
  const own = SITE.cases.filter((entry) => !entry.imported && entry.verdict !== "removed");
  const count = (kind) => own.filter((entry) => has(entry, kind)).length;
  const news = Object.entries({ ...KINDS, step: "with steps" }).map(([kind, words]) => `${count(kind)} ${words}`);
  const apart = Object.entries({ removed: (entry) => entry.verdict === "removed", imported: (entry) => entry.imported })
    .map(([words, is]) => [SITE.cases.filter(is).length, words])
    .flatMap(([number, words]) => (number ? [`${number} ${words}`] : []));
  document.querySelector("#headline .reason").textContent = [`${counted(own.length, "case")}: ${news.join(", ")}`, ...apart].join("; ");
  const isInDoubt = count("unchecked") || !own.length || document.querySelector("#headline .trouble");
  document.getElementById("headline").className = count("broken") ? "fail" : isInDoubt ? "undecided" : "pass";
  history.scrollRestoration = "manual";
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    history.replaceState(null, "", address(Object.fromEntries(new FormData(form))));
    draw();
  });
  addEventListener("hashchange", draw);
  draw();
})();
