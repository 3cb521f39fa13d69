// Draw the history site's overview: what changed, a matrix of operators and hardware, and every case.
// The filters narrow all three. An `entry` is a case's row in SITE.cases.
(() => {
  const FIRST_CASES = 100;
  const form = document.getElementById("filters");

  const distinctValues = (cases, key) => d3.sort(new Set(cases.map((entry) => entry[key])));
  const isRemoved = (entry) => entry.verdict === "removed";
  const isActive = (entry) => !entry.imported && !isRemoved(entry);
  const hasOpenEvent = (entry, kind) => !isRemoved(entry) && entry.events.some((event) => event.kind === kind && !isCancelledOut(event));
  const countWithOpenEvent = (cases, kind) => cases.filter((entry) => hasOpenEvent(entry, kind)).length;
  const recentChange = (entry) => (entry.recent[0] ? entry.recent.at(-1) / entry.recent[0] - 1 : 0);

  // By the header of the column to sort by.
  const SORT_KEYS = {
    case: (entry) => entry.id,
    verdict: (entry) => (isRemoved(entry) ? 9 : ["failed", "regressed", "error", "undecided", "skipped", entry.verdict].indexOf(entry.verdict)),
    "last ran": (entry) => entry.ran,
    latest: (entry) => -(entry.recent.at(-1) ?? 0),
    change: (entry) => -recentChange(entry),
  };

  // Create the cell that counts one operator's cases on one hardware, and those with each kind of event.
  function matrixCell(op, hardware, cases) {
    const links = [];
    if (cases.length) links.push(stateLink({ op, hardware, kind: "" }, `${cases.length} ${cases.length > 1 ? "cases" : "case"}`));
    for (const [kind, label] of Object.entries({ ...EVENT_KIND_LABELS, step: "stepped" })) {
      const count = countWithOpenEvent(cases, kind);
      if (count) links.push(stateLink({ op, hardware, kind }, badge(kind === "broken" ? "failed" : "undecided", `${count} ${label}`)));
    }
    return element("td", { class: "flags" }, links);
  }

  // Return the nodes of a table with a row for each operator and a column for each hardware.
  function operatorMatrix(allCases) {
    const cases = allCases.filter(isActive);
    if (!cases.length) return [];
    const columns = distinctValues(cases, "hardware");
    const groups = d3.group(cases, (entry) => entry.op, (entry) => entry.hardware);
    const rows = distinctValues(cases, "op").map((op) => [
      element("th", { scope: "row" }, op),
      ...columns.map((hardware) => matrixCell(op, hardware, groups.get(op).get(hardware) ?? [])),
    ]);
    return [table(["operator", ...columns].map((name) => element("th", {}, name)), rows)];
  }

  // Create a tiny line chart of the values.
  function sparkline(values) {
    const [least, most] = d3.extent(values);
    const middle = (least + most) / 2;
    const halfRange = Math.max((most - least) / 2, middle * 0.05) || 1; // so that noise does not look like a change
    const line = d3.line((_, index) => (90 * index) / (values.length - 1), (value) => 11 - (10 * (value - middle)) / halfRange);
    const svg = d3.create("svg").attr("viewBox", "0 0 90 22").attr("class", "spark").attr("aria-hidden", true);
    svg.append("path").attr("d", line(values));
    return svg.node();
  }

  // Create a column's header, as a link that sorts by that column or reverses its order.
  function sortableHeader(name, sortedBy, isReversed) {
    const alignment = { class: ["last ran", "latest", "change"].includes(name) ? "number" : "" };
    if (name !== sortedBy) return element("th", alignment, stateLink({ sort: name, reverse: "" }, name));
    const link = stateLink({ sort: name, reverse: isReversed ? "" : "1" }, `${name} ${isReversed ? "↑" : "↓"}`);
    return element("th", { "aria-sort": isReversed ? "ascending" : "descending", ...alignment }, link);
  }

  // Return the cells of a case's row. Only a case that was measured in its last run shows values.
  function caseCells(entry) {
    const latest = entry.is_current ? [formatValue(entry.quantity, entry.recent.at(-1)), element("small", {}, SITE.labels[entry.quantity])] : [];
    const hasTrend = entry.is_current && entry.recent.length > 1;
    return [
      element("td", {}, badge(entry.verdict)),
      element("td", { class: "whole" }, stateLink({ case: entry.key }, element("code", {}, entry.id)), element("small", {}, entry.gpu)),
      element("td", { class: "number", "data-label": "last ran" }, dateOfRun(entry.ran)),
      element("td", { class: "number" }, latest),
      element("td", { class: "number" }, hasTrend ? d3.format("+.1%")(recentChange(entry)) : []),
      element("td", {}, hasTrend ? sparkline(entry.recent) : []),
    ];
  }

  // Return the nodes of a table of cases, sorted and cut short as the state says.
  function caseTable(cases, state) {
    const sortedBy = Object.hasOwn(SORT_KEYS, state.sort) ? state.sort : "verdict";
    const sorted = d3.sort(cases, SORT_KEYS[sortedBy]);
    if (state.reverse) sorted.reverse();
    const shown = Number(state.rows) || FIRST_CASES;
    const rows = sorted.slice(0, shown).map(caseCells);
    if (!rows.length) return [];
    const headers = ["verdict", "case", "last ran", "latest", "change"].map((name) => sortableHeader(name, sortedBy, state.reverse));
    headers.push(element("th", {}, "last 30 runs"));
    return [table(headers, rows, { class: "cards" }), showMoreLink("rows", shown, sorted.length, 500)];
  }

  // By the id of the section that each fills.
  const SECTIONS = {
    events: eventList,
    matrix: operatorMatrix,
    cases: (cases, state) => caseTable(cases.filter((entry) => !entry.imported), state),
    imported: (cases, state) => caseTable(cases.filter((entry) => entry.imported), state),
  };
  let overviewUrl = null; // what the overview was last drawn for
  let placeInOverview = null; // where the reader was when a case was opened

  // Show the case that the URL names, or else the overview, at the place where the reader left it.
  function showCurrentView() {
    const state = currentState();
    const overview = document.getElementById("overview");
    const openedCase = SITE.cases.find((entry) => entry.key === state.case);
    const isReturning = overview.hidden && !openedCase;
    if (openedCase && !overview.hidden) placeInOverview = { top: scrollY, link: document.activeElement };
    overview.hidden = Boolean(openedCase);
    document.getElementById("case").hidden = !openedCase;
    if (openedCase) return openCase(openedCase);

    const url = urlWith({ case: "" });
    if (url !== overviewUrl) {
      overviewUrl = url;
      drawOverview(state);
    }
    if (isReturning && placeInOverview) {
      placeInOverview.link.focus({ preventScroll: true });
      scrollTo(0, placeInOverview.top);
    }
  }

  // Return whether a case has the operator, the hardware and the kind of event that the state asks for.
  function passesFilters(entry, { op, hardware, kind }) {
    return (!op || entry.op === op) && (!hardware || entry.hardware === hardware) && (!kind || hasOpenEvent(entry, kind));
  }

  // Set the filters from the state, and fill each section with the cases that pass them.
  function drawOverview(state) {
    for (const field of form.elements) {
      const value = state[field.name] ?? "";
      if (field.value !== value) field.value = value;
    }
    const search = createSearch(state.q);
    const cases = SITE.cases.filter((entry) => search.matchesCase(entry) && passesFilters(entry, state));
    const focusedSection = document.activeElement.closest("section");
    const focusedIndex = focusedSection && [...focusedSection.querySelectorAll("a")].indexOf(document.activeElement);
    for (const [id, createNodes] of Object.entries(SECTIONS)) {
      const nodes = createNodes(cases, state, search).filter(Boolean);
      document.querySelector(`#${id} > div`).replaceChildren(...nodes);
      document.getElementById(id).hidden = !nodes.length;
    }
    focusedSection?.querySelectorAll("a")[focusedIndex]?.focus({ preventScroll: true }); // a keyboard keeps its place
  }

  // Fill the drop-down filters with the operators, the hardware and the kinds of event.
  function fillFilterOptions() {
    const choices = {
      op: distinctValues(SITE.cases, "op").map((name) => [name, name]),
      hardware: distinctValues(SITE.cases, "hardware").map((name) => [name, name]),
      kind: Object.entries(EVENT_KIND_LABELS),
    };
    for (const [name, options] of Object.entries(choices)) {
      form.elements[name].append(...[["", "all"], ...options].map(([value, label]) => element("option", { value }, label)));
    }
  }

  // Count the cases with each kind of event in the page's header, and colour the header by the worst of them.
  function drawHeadline() {
    const active = SITE.cases.filter(isActive);
    const labels = Object.entries({ ...EVENT_KIND_LABELS, step: "with steps" });
    const counts = labels.map(([kind, label]) => `${countWithOpenEvent(active, kind)} ${label}`);
    const clauses = [`${formatCount(active.length, "case")}: ${counts.join(", ")}`];
    const removed = SITE.cases.filter(isRemoved).length;
    if (removed) clauses.push(`${removed} removed`);
    const imported = SITE.cases.filter((entry) => entry.imported).length;
    if (imported) clauses.push(`${imported} imported`);

    const headline = document.getElementById("headline");
    headline.querySelector(".reason").textContent = clauses.join("; ");
    const isInDoubt = countWithOpenEvent(active, "unchecked") || !active.length || headline.querySelector(".trouble");
    if (countWithOpenEvent(active, "broken")) headline.className = "fail";
    else headline.className = isInDoubt ? "undecided" : "pass";
  }

  fillFilterOptions();
  drawHeadline();
  history.scrollRestoration = "manual";
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    history.replaceState(null, "", urlWith(Object.fromEntries(new FormData(form))));
    showCurrentView();
  });
  addEventListener("hashchange", showCurrentView);
  showCurrentView();
})();
