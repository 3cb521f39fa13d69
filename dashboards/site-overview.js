// The overview: what changed, a matrix of operators and hardware, and every case. The filters narrow all three.
(() => {
  const [FIRST_EVENTS, FIRST_CASES] = [12, 100];
  const form = document.getElementById("filters");
  const distinct = (cases, key) => d3.sort(new Set(cases.map((each) => each[key])));
  const has = (entry, kind) => entry.events.some((event) => event.kind === kind);
  const change = (entry) => (entry.recent[0] ? entry.recent.at(-1) / entry.recent[0] - 1 : 0);
  const ORDERS = {
    case: (entry) => entry.id,
    verdict: (entry) => ["failed", "regressed", "error", "undecided", entry.verdict].indexOf(entry.verdict),
    latest: (entry) => -(entry.recent.at(-1) ?? 0),
    change: (entry) => -change(entry),
  };

  function table(headers, rows) {
    const head = element("thead", {}, element("tr", {}, headers));
    return element("table", {}, head, element("tbody", {}, rows.map((cells) => element("tr", {}, cells))));
  }

  function more(key, shown, total, step) {
    return shown < total ? element("p", {}, link({ [key]: shown + step }, `Show more (${total - shown} left)`)) : null;
  }

  // One commit tends to move many cases, so those that moved alike between the same runs make one entry.
  function eventList(cases, { kind, events: wanted }) {
    const all = cases.flatMap((entry) => entry.events.filter((event) => !kind || event.kind === kind).map((event) => ({ entry, event })));
    const size = ({ event }) => Math.abs(Math.log(event.ratio));
    const alike = ({ entry, event }) => JSON.stringify([entry.op, entry.gpu, event.kind, event.between, event.quantity, event.ratio > 1]);
    const urgency = ({ event }) => (event.kind === "broken" ? 0 : event.ratio < 1 ? 3 : event.kind === "step" ? 1 : 2);
    const groups = d3.groups(d3.sort(all, urgency, (each) => -size(each)), alike).map(([, group]) => group);
    const shown = Number(wanted) || FIRST_EVENTS;
    const caseLink = ({ entry }) => link({ case: entry.key }, element("code", {}, entry.id));
    const items = groups.slice(0, shown).map(([first, ...others]) => {
      const rest = others.slice(0, 50).map((each) => element("p", {}, caseLink(each), ` ${each.event.kind === "broken" ? "" : each.event.what}`));
      const summary = element("summary", { class: "quiet" }, `and ${others.length} more ${others.length > 1 ? "cases" : "case"} of ${first.entry.op}`);
      const what = element("p", {}, element("b", {}, first.event.what.split("\n")[0].slice(0, 160)));
      const where = element("p", {}, caseLink(first), element("span", { class: "quiet" }, ` on ${first.entry.hardware}`));
      return element("li", {}, eventBadge(first.event), element("div", {}, what, where, when(first.event), others.length ? element("details", {}, summary, rest) : null));
    });
    return items.length ? [element("ul", { class: "events" }, items), more("events", shown, groups.length, 50)] : ["Nothing broke, stepped or drifted."];
  }

  function matrix(cases) {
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
      return element("th", { ...attributes, class: ["latest", "change"].includes(name) ? "number" : "" }, link({ sort: name, reverse: name === order && !reverse ? "1" : "" }, name + arrow));
    };
    const shown = Number(wanted) || FIRST_CASES;
    const rows = sorted.slice(0, shown).map((entry) => [
      element("td", {}, badge(entry.verdict)),
      element("td", {}, link({ case: entry.key }, element("code", {}, entry.id)), element("small", {}, entry.gpu)),
      element("td", { class: "number" }, entry.quantity ? [amount(entry.quantity, entry.recent.at(-1)), element("small", {}, SITE.labels[entry.quantity])] : ""),
      element("td", { class: "number" }, entry.recent.length > 1 ? d3.format("+.1%")(change(entry)) : ""),
      element("td", {}, entry.recent.length > 1 ? sparkline(entry.recent) : ""),
    ]);
    const headers = [...["verdict", "case", "latest", "change"].map(header), element("th", {}, "last 30 runs")];
    return rows.length ? [table(headers, rows), more("rows", shown, sorted.length, 500)] : ["No case matches."];
  }

  function draw() {
    const now = state();
    const opened = SITE.cases.find((entry) => entry.key === now.case);
    document.getElementById("overview").hidden = Boolean(opened);
    document.getElementById("case").hidden = !opened;
    if (opened) return openCase(opened);
    for (const field of form.elements) if (field.value !== (now[field.name] ?? "")) field.value = now[field.name] ?? "";
    const words = (now.q ?? "").toLowerCase().split(/\s+/);
    const cases = SITE.cases.filter(
      (entry) =>
        words.every((word) => entry.id.toLowerCase().includes(word)) &&
        ["op", "hardware"].every((key) => !now[key] || entry[key] === now[key]) &&
        (!now.kind || has(entry, now.kind)),
    );
    const focused = document.activeElement.closest("section");
    const position = focused && [...focused.querySelectorAll("a")].indexOf(document.activeElement);
    for (const [id, view] of Object.entries({ events: eventList, matrix, cases: caseTable })) {
      document.querySelector(`#${id} > div`).replaceChildren(...view(cases, now).filter(Boolean));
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
  const count = (kind) => SITE.cases.filter((entry) => has(entry, kind)).length;
  const news = [`${count("broken")} broken`, `${count("step")} with steps`, `${count("drift")} drifting`, `${count("flaky")} flaky`];
  document.querySelector("#headline .reason").textContent = `${SITE.cases.length.toLocaleString("en")} cases: ${news.join(", ")}`;
  document.getElementById("headline").className = count("broken") ? "fail" : "pass";
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    history.replaceState(null, "", address(Object.fromEntries(new FormData(form))));
    draw();
  });
  addEventListener("hashchange", draw);
  draw();
})();
