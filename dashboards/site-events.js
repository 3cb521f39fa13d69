// Build the "What changed" list, in which the events of one commit or one upgrade are one item, and search it.
// An `entry` is a case's row in SITE.cases, and an `occurrence` is one { entry, event }.
const FIRST_EVENTS = 12;

const commitTexts = SITE.moments.map((run) => [run.commit, run.subject, ...run.passed_over].join(" ").toLowerCase());
const versionTexts = SITE.moments.map((run) => Object.entries(run.versions).flat().join(" ").toLowerCase());

// Return the predicates for a search query. Each word must be found in a case, or in one of its events' text, commits
// or software.
function createSearch(query = "") {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const runsByWord = new Map(words.map((word) => [word, d3.range(commitTexts.length).filter((run) => commitTexts[run].includes(word))]));

  const isInCase = (entry, word) => `${entry.id} ${entry.gpu}`.toLowerCase().includes(word);

  function isInEvent({ kind, between: [before, after], software, what }, word) {
    if (`${software.join(" ")} ${what}`.toLowerCase().includes(word)) return true;
    if (!["broken", "step", "drift"].includes(kind)) return false;
    return runsByWord.get(word).some((run) => run === after || (before < run && run < after));
  }

  const matchesEvent = (entry, event) => words.every((word) => isInCase(entry, word) || isInEvent(event, word));
  const matchesCase = (entry) => words.every((word) => isInCase(entry, word)) || entry.events.some((event) => matchesEvent(entry, event));

  function countMatchingRuns() {
    if (!words.length) return 0;
    return commitTexts.filter((text, run) => words.every((word) => `${text} ${versionTexts[run]}`.includes(word))).length;
  }

  return { query, matchesEvent, matchesCase, countMatchingRuns };
}

// Return a key that is equal for the occurrences that are likely to have one cause.
function causeKey({ entry, event }) {
  let cause = entry.op;
  if (event.kind === "step" || event.kind === "broken") cause = event.software.length ? event.software : event.between;
  else if (event.kind === "unchecked") cause = event.what.split("\n")[0];
  return JSON.stringify([entry.hardware, entry.imported, event.kind, cause, event.ratio > 1, isCancelledOut(event)]);
}

// Rank an occurrence by how much attention it needs. The most urgent is 0.
function urgencyRank({ entry, event }) {
  if (entry.imported || isCancelledOut(event)) return 5;
  if (event.kind === "broken") return 0;
  if (event.kind === "unchecked") return 1;
  if (event.kind === "flaky") return 3;
  return event.ratio > 1 && event.quantity !== "error" ? 2 : 4;
}

// Group occurrences by their likely cause. The most urgent and largest come first, within each group too.
function groupByCause(occurrences) {
  const size = ({ event }) => Math.abs(Math.log(event.ratio));
  const sorted = d3.sort(occurrences, urgencyRank, (occurrence) => -size(occurrence));
  const groups = d3.groups(sorted, causeKey).map(([, group]) => group);
  // Sizes count only roughly, so that changes of about the same size go by their date.
  const sizeClass = (occurrence) => d3.bisect([Math.log(1.1), Math.log(1.5)], size(occurrence));
  return d3.sort(groups, ([first]) => urgencyRank(first), ([first]) => -sizeClass(first), ([first]) => -first.event.between[1]);
}

// Return the nodes that list these cases' events, as far as they match the state's filter and the search.
function eventList(cases, state, search) {
  const occurrences = [];
  for (const entry of cases) {
    if (entry.verdict === "removed") continue;
    for (const event of entry.events) {
      if ((!state.kind || event.kind === state.kind) && search.matchesEvent(entry, event)) occurrences.push({ entry, event });
    }
  }
  const groups = groupByCause(occurrences);
  if (!groups.length) return [explainEmptyEventList(cases, search)];
  const shown = Number(state.events) || FIRST_EVENTS;
  const list = element("ul", { class: "events" }, groups.slice(0, shown).map(eventGroupItem));
  return [list, showMoreLink("events", shown, groups.length, 50)];
}

// Return the sentence that stands in place of a list without events.
function explainEmptyEventList(cases, search) {
  const runs = search.countMatchingRuns();
  if (runs) return `“${search.query}” matches ${formatCount(runs, "run")}, and no change was found there.`;
  if (!cases.length) return search.query ? `Nothing matches “${search.query}”.` : "No case matches these filters.";
  if (cases.length < SITE.cases.length) return `No change was found in the ${formatCount(cases.length, "matching case")}.`;
  return "Nothing broke, stepped or drifted.";
}

// Return a suffix such as ", in 5 cases of softmax" for a group of occurrences, or "" if all are of one case.
function describeAffectedCases(group) {
  const caseCount = new Set(group.map(({ entry }) => entry.key)).size;
  if (caseCount === 1) return "";
  const operators = [...new Set(group.map(({ entry }) => entry.op))];
  return `, in ${caseCount} cases of ${operators.length > 3 ? formatCount(operators.length, "operator") : operators.join(", ")}`;
}

// Create the list item for a group of occurrences: the first in full, and the others folded away.
function eventGroupItem(group) {
  const [{ entry, event }, ...others] = group;
  const caseLink = ({ key, id }) => stateLink({ case: key }, element("code", {}, id));
  const affected = describeAffectedCases(group);
  let title = event.what.split("\n")[0].slice(0, 160);
  if (event.quantity && affected) title = title.replace(/ (\S+)$/, " up to $1");
  const otherLines = others.slice(0, 200).map((other) => element("p", {}, caseLink(other.entry), other.event.quantity ? ` ${other.event.what}` : ""));
  return element("li", {}, eventBadge(event), element("div", {},
    element("p", {}, element("b", {}, title), affected),
    element("p", {}, caseLink(entry), element("span", { class: "quiet" }, ` on ${entry.hardware}`)),
    eventDetails(event),
    event.command ? copyableCommand(event.command) : null,
    others.length ? element("details", {}, element("summary", { class: "quiet" }, `and ${others.length} more`), otherLines) : null,
  ));
}
