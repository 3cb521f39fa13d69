// Build the "What changed" list, in which the events of one kind and one cause are one item, and search it.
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

  function isInEvent({ kind, between: [before, after], software, title, message }, word) {
    if (`${software.join(" ")} ${title} ${message}`.toLowerCase().includes(word)) return true;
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

// Divide occurrences into their groups. The most urgent and then the largest come first, within each group too.
function groupWorstFirst(occurrences) {
  const sorted = d3.sort(occurrences, ({ event }) => event.urgency, ({ event }) => -event.size, ({ event }) => -event.between[1]);
  return d3.groups(sorted, ({ event }) => event.group).map(([, group]) => group);
}

// Return the groups of these cases' events, as far as they match the state's filter and the search.
function findEventGroups(cases, state, search) {
  const occurrences = [];
  for (const entry of cases) {
    if (entry.verdict === "removed") continue;
    for (const event of entry.events) {
      const isWanted = !state.kind || CASE_STATES[state.kind].matches(event);
      if (isWanted && search.matchesEvent(entry, event)) occurrences.push({ entry, event });
    }
  }
  return groupWorstFirst(occurrences);
}

// Return the nodes that list the first groups of events. The state holds their number under `key`.
function eventList(groups, state, key) {
  if (!groups.length) return [];
  const shown = Number(state[key]) || FIRST_EVENTS;
  const list = element("ul", { class: "events" }, groups.slice(0, shown).map(eventGroupItem));
  return [list, showMoreLink(key, shown, groups.length, 50)];
}

// Return the sentence that stands in place of a list without events.
function explainEmptyEventList(cases, search) {
  const runs = search.countMatchingRuns();
  if (runs) return `“${search.query}” matches ${formatCount(runs, "run")}, and no change was found there.`;
  if (!cases.length) return search.query ? `Nothing matches “${search.query}”.` : "No case matches these filters.";
  if (cases.length < SITE.cases.filter((entry) => !entry.imported).length) return `No change was found in the ${formatCount(cases.length, "matching case")}.`;
  return "Nothing broke, stepped or drifted.";
}

// Return a suffix such as ", in 5 cases of softmax" for a group of occurrences, or "" if all are of one case.
function describeAffectedCases(group) {
  const caseCount = new Set(group.map(({ entry }) => entry.id)).size;
  if (caseCount === 1) return "";
  const operators = [...new Set(group.map(({ entry }) => entry.op))];
  return `, in ${caseCount} cases of ${operators.length > 3 ? formatCount(operators.length, "operator") : operators.join(", ")}`;
}

// Return the heading of a group of occurrences: their kind of fault, or the worst change in each quantity.
function describeGroup(group) {
  if (!group[0].event.quantity) return group[0].event.title;
  const changes = d3.groups(group, ({ event }) => event.quantity).map(([quantity, [worst, ...others]]) => {
    return others.length ? `${SITE.labels[quantity]} up to ${worst.event.change}` : worst.event.title;
  });
  return changes.join(", ");
}

// Return a line that names the hardware of a group of occurrences. Of several, each has its worst change.
function describeHardware(group) {
  const byHardware = d3.groups(group, ({ entry }) => entry.hardware);
  const names = byHardware.map(([hardware, [{ event }]]) => {
    if (byHardware.length === 1 || !event.quantity) return hardware;
    return `${hardware} (${event.quantity === group[0].event.quantity ? event.change : event.title})`;
  });
  return `on ${new Intl.ListFormat("en").format(names)}`;
}

const caseLink = ({ key, id }) => stateLink({ case: key }, element("code", {}, id));

// Create a folded list of a group's other occurrences, each with its own figure or message. It is filled when opened.
function otherOccurrences(worst, others) {
  const hasOtherHardware = others.some(({ entry }) => entry.hardware !== worst.entry.hardware);
  const summary = `and ${others.length} more${hasOtherHardware ? ", by case and hardware" : ""}`;
  const details = element("details", {}, element("summary", { class: "quiet" }, summary));
  const period = ({ entry, event }) => JSON.stringify([describeEventPeriod(entry, event), event.software]);
  const createItem = ({ entry, event }) => element("div", { class: "other" },
    element("p", {}, caseLink(entry), event.quantity ? ` ${event.title}` : "", element("span", { class: "quiet" }, ` on ${entry.hardware}`)),
    eventMessage(event),
    period({ entry, event }) === period(worst) ? null : eventDetails(entry, event),
  );
  details.addEventListener("toggle", () => details.append(...others.map(createItem)), { once: true });
  return details;
}

// Create the list item for a group of occurrences: the worst in full, and the others folded away.
function eventGroupItem(group) {
  const [worst, ...others] = group;
  const { entry, event } = worst;
  const affected = describeAffectedCases(group);
  return element("li", {}, eventBadge(event), element("div", {},
    element("h3", {}, element("b", {}, describeGroup(group)), affected, eventLabels(group.map((occurrence) => occurrence.event))),
    element("small", { class: "hardware" }, describeHardware(group)),
    eventDetails(entry, event),
    element("p", { class: "example" }, affected ? element("span", { class: "quiet" }, event.size ? "Worst: " : "Such as ") : null, caseLink(entry)),
    eventMessage(event),
    suggestedCommands(event),
    others.length ? otherOccurrences(worst, others) : null,
  ));
}
