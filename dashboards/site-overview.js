// Draw the history site's overview: what changed, a matrix of operators and hardware, and every case.
// The filters narrow all three. An `entry` is a case's row in SITE.cases.
(() => {
  const FIRST_CASES = 100;
  const form = document.getElementById("filters");
  const moreFilters = form.querySelector("details");

  const distinctValues = (cases, key) => d3.sort(new Set(cases.map((entry) => entry[key])));
  const isRemoved = (entry) => entry.verdict === "removed";
  const isActive = (entry) => !entry.imported && !isRemoved(entry);
  const ownCases = (cases) => cases.filter((entry) => !entry.imported);
  const importedCases = (cases) => cases.filter((entry) => entry.imported);
  const recentChange = ({ recent }) => (recent[0] ? recent.at(-1) / recent[0] - 1 : 0);

  // Return whether a case is now in one of the CASE_STATES.
  function isInState(entry, kind) {
    const { matches, holdsFor } = CASE_STATES[kind];
    return !isRemoved(entry) && (holdsFor?.(entry) || entry.events.some((event) => matches(event) && !isCancelledOut(event)));
  }

  // Return the name, the label and the style of each state that some of these cases are in, with their count.
  function countByState(cases) {
    const states = Object.entries(CASE_STATES).map(([kind, state]) => ({ kind, ...state, count: cases.filter((entry) => isInState(entry, kind)).length }));
    return states.filter(({ count }) => count);
  }

  // By the header of the column to sort by.
  const SORT_KEYS = {
    case: (entry) => entry.id,
    verdict: (entry) => (isRemoved(entry) ? 9 : ["failed", "regressed", "error", "undecided", "skipped", entry.verdict].indexOf(entry.verdict)),
    "last ran": (entry) => entry.ran,
    latest: (entry) => -(entry.figures[0]?.recent.at(-1) ?? 0),
    change: (entry) => -(d3.max(entry.figures, recentChange) ?? 0),
  };

  // Create the cell that counts one operator's cases on one hardware, and those with each kind of event.
  function matrixCell(op, hardware, cases) {
    const links = [];
    if (cases.length) links.push(stateLink({ op, hardware, kind: "" }, `${cases.length} ${cases.length > 1 ? "cases" : "case"}`));
    for (const { kind, label, style, count } of countByState(cases)) links.push(stateLink({ op, hardware, kind }, badge(style, `${count} ${label}`)));
    return element("td", { class: "flags", "data-label": hardware }, links);
  }

  // Return the nodes of a table with a row for each operator and a column for each hardware.
  function operatorMatrix(allCases) {
    const cases = allCases.filter(isActive);
    if (!cases.length) return [];
    const columns = distinctValues(cases, "hardware");
    const groups = d3.group(cases, (entry) => entry.op, (entry) => entry.hardware);
    const rows = distinctValues(cases, "op").map((op) => [
      element("th", { scope: "row", class: "whole" }, op),
      ...columns.map((hardware) => matrixCell(op, hardware, groups.get(op).get(hardware) ?? [])),
    ]);
    return [table(["operator", ...columns].map((name) => element("th", {}, name)), rows, { class: "cards" })];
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

  // Create the latest value of one of a case's figures, with its date if the case has run since.
  function latestValue(entry, { quantity, run, recent }) {
    const date = dateOfRun(run) === dateOfRun(entry.ran) ? "" : `, ${dateOfRun(run)}`;
    return element("div", { class: "figure" }, formatValue(quantity, recent.at(-1)), element("small", {}, SITE.labels[quantity], date));
  }

  // Return the cells of a case's row. The last three have a line for each of its figures.
  function caseCells(entry) {
    const hasTrend = entry.figures.some(({ recent }) => recent.length > 1);
    const trendLines = (create) => (hasTrend ? entry.figures.map((figure) => element("div", { class: "figure" }, figure.recent.length > 1 ? create(figure) : null)) : []);
    const origin = entry.is_only_tried ? " · tried by explore or --set" : "";
    return [
      element("td", {}, badge(entry.verdict)),
      element("td", { class: "whole" }, caseLink(entry), element("small", {}, entry.gpu, origin)),
      element("td", { class: "number", "data-label": "last ran" }, dateOfRun(entry.ran)),
      element("td", { class: "number latest" }, entry.figures.map((figure) => latestValue(entry, figure))),
      element("td", { class: "number" }, trendLines((figure) => d3.format("+.1%")(recentChange(figure)))),
      element("td", {}, trendLines((figure) => sparkline(figure.recent))),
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

  // Return the nodes that say what changed in the project's own cases, or why there is nothing to say.
  function ownEvents(cases, state, search) {
    const groups = findEventGroups(ownCases(cases), state, search);
    if (groups.length) return eventList(groups, state, "events");
    const hasOnlyImports = cases.length && !ownCases(cases).length;
    return hasOnlyImports ? [] : [explainEmptyEventList(ownCases(cases), search)];
  }

  // By the id of the section that each fills.
  const SECTIONS = {
    events: ownEvents,
    matrix: operatorMatrix,
    cases: (cases, state) => caseTable(ownCases(cases), state),
    "imported-events": (cases, state, search) => eventList(findEventGroups(importedCases(cases), state, search), state, "importedEvents"),
    imported: (cases, state) => caseTable(importedCases(cases), state),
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
    return (!op || entry.op === op) && (!hardware || entry.hardware === hardware) && (!kind || isInState(entry, kind));
  }

  // Set the filters from the state, and fill each section with the cases that pass them.
  function drawOverview(state) {
    for (const field of form.elements) {
      const value = state[field.name] ?? "";
      if (field.value !== value) field.value = value;
    }
    if (state.op || state.hardware || state.kind) moreFilters.open = true;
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
      kind: Object.entries(CASE_STATES).map(([kind, { label }]) => [kind, label]),
    };
    for (const [name, options] of Object.entries(choices)) {
      form.elements[name].append(...[["", "all"], ...options].map(([value, label]) => element("option", { value }, label)));
    }
  }

  // Count the project's own cases in each state in the page's header, and colour the header by the worst of them.
  function drawHeadline() {
    const active = SITE.cases.filter(isActive);
    const states = countByState(active);
    const links = states.map(({ kind, label, count }) => element("a", { href: `#kind=${kind}` }, `${count} ${label}`));
    const removed = SITE.cases.filter(isRemoved).length;
    const headline = document.getElementById("headline");
    const reason = headline.querySelector(".reason");
    if (active.length) {
      reason.append(`${formatCount(active.length, "case")}: `, ...links.flatMap((link) => [", ", link]).slice(1));
      if (!links.length) reason.append("nothing is broken or has changed");
    } else {
      reason.append("No case of the project's own");
    }
    if (removed) reason.append(`; ${removed} removed`);

    const kinds = new Set(states.map(({ kind }) => kind));
    const isInDoubt = kinds.has("unchecked") || !active.length || headline.querySelector(".trouble");
    if (kinds.has("broken") || kinds.has("regressed")) headline.className = "fail";
    else headline.className = isInDoubt ? "undecided" : "pass";
  }

  // On a phone the drop-down filters start folded, which leaves the first screen to the worst fault.
  const wideScreen = matchMedia("(min-width: 46.01rem)");
  moreFilters.open = wideScreen.matches;
  wideScreen.addEventListener("change", () => (moreFilters.open ||= wideScreen.matches));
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
