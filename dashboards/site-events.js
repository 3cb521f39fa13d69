// "What changed": the cases' events, gathered so that one commit or one upgrade is one entry, and the search for them.
const FIRST_EVENTS = 12;

const momentTexts = SITE.moments.map((it) => [it.commit, it.subject, ...it.passed_over].join(" ").toLowerCase());
const versionTexts = SITE.moments.map((it) => Object.entries(it.versions).flat().join(" ").toLowerCase());

// Each word must be found in the case, or in the commits or the software across one of its events.
function searcher(query = "") {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const hits = words.map((word) => momentTexts.flatMap((text, index) => (text.includes(word) ? [index] : [])));
  const inCase = (entry, word) => `${entry.id} ${entry.gpu}`.toLowerCase().includes(word);
  const inEvent = ({ kind, between: [before, after], software, what }, word, index) =>
    `${software.join(" ")} ${what}`.toLowerCase().includes(word) ||
    (["broken", "step", "drift"].includes(kind) && hits[index].some((at) => (at > before || before === after) && at >= before && at <= after));
  const hasEvent = (entry, event) => words.every((word, index) => inCase(entry, word) || inEvent(event, word, index));
  return {
    query,
    hasEvent,
    hasCase: (entry) => words.every((word) => inCase(entry, word)) || entry.events.some((event) => hasEvent(entry, event)),
    runs: () => (words.length ? momentTexts.filter((text, at) => words.every((word) => `${text} ${versionTexts[at]}`.includes(word))).length : 0),
  };
}

function eventList(cases, { kind, events: wanted }, search) {
  const all = cases.filter((entry) => entry.verdict !== "removed").flatMap((entry) =>
    entry.events.filter((event) => (!kind || event.kind === kind) && search.hasEvent(entry, event)).map((event) => ({ entry, event })));
  const size = ({ event }) => Math.abs(Math.log(event.ratio));
  const alike = ({ entry, event }) => {
    const isSudden = event.kind === "step" || event.kind === "broken";
    const where = !isSudden ? (event.kind === "unchecked" ? event.what.split("\n")[0] : entry.op) : event.software.length ? event.software : event.between;
    return JSON.stringify([entry.hardware, entry.imported, event.kind, where, event.ratio > 1, isOver(event)]);
  };
  const urgency = ({ entry, event }) => {
    if (entry.imported || isOver(event)) return 5;
    return { broken: 0, unchecked: 1, flaky: 3 }[event.kind] ?? (event.ratio > 1 && event.quantity !== "error" ? 2 : 4);
  };
  // Changes of about the same size go by their date.
  const gravity = (each) => -d3.bisect([Math.log(1.1), Math.log(1.5)], size(each));
  const byCause = d3.groups(d3.sort(all, urgency, (each) => -size(each)), alike).map(([, group]) => group);
  const groups = d3.sort(byCause, ([first]) => urgency(first), ([first]) => gravity(first), ([first]) => -first.event.between[1]);
  const shown = Number(wanted) || FIRST_EVENTS;
  if (groups.length) return [element("ul", { class: "events" }, groups.slice(0, shown).map(eventItem)), more("events", shown, groups.length, 50)];
  if (search.runs()) return [`“${search.query}” matches ${counted(search.runs(), "run")}, and no change was found there.`];
  if (!cases.length) return [search.query ? `Nothing matches “${search.query}”.` : "No case matches these filters."];
  return [cases.length < SITE.cases.length ? `No change was found in the ${counted(cases.length, "matching case")}.` : "Nothing broke, stepped or drifted."];
}

function eventItem([first, ...others]) {
  const { entry, event } = first;
  const caseLink = (each) => link({ case: each.entry.key }, element("code", {}, each.entry.id));
  const rest = others.slice(0, 200).map((each) => element("p", {}, caseLink(each), each.event.quantity ? ` ${each.event.what}` : ""));
  const group = [first, ...others];
  const [cases, operators] = [new Set(group.map((each) => each.entry.key)), [...new Set(group.map((each) => each.entry.op))]];
  const extent = cases.size > 1 ? `, in ${cases.size} cases of ${operators.length > 3 ? counted(operators.length, "operator") : operators.join(", ")}` : "";
  const what = event.what.split("\n")[0].slice(0, 160);
  return element("li", {}, eventBadge(event), element("div", {},
    element("p", {}, element("b", {}, event.quantity && extent ? what.replace(/ (\S+)$/, " up to $1") : what), extent),
    element("p", {}, caseLink(first), element("span", { class: "quiet" }, ` on ${entry.hardware}`)),
    when(event),
    event.command ? command(event.command) : null,
    others.length ? element("details", {}, element("summary", { class: "quiet" }, `and ${others.length} more`), rest) : null,
  ));
}
