// Helpers for the history site's two views. The site's state lives in the URL's fragment, so that a link keeps it.

// The states by which cases are counted and filtered, the worst first. Each has a label, a badge's style, and a test of
// an event. `holdsFor` may also say that a case is in the state without such an event.
const CASE_STATES = {
  broken: { label: "broken", style: "failed", matches: (event) => event.kind === "broken" },
  regressed: { label: "over the limit", style: "regressed", matches: (event) => event.is_over_limit, holdsFor: (entry) => entry.is_over_limit },
  unchecked: { label: "not checked", style: "undecided", matches: (event) => event.kind === "unchecked" },
  step: { label: "with steps", style: "undecided", matches: (event) => event.kind === "step" },
  drift: { label: "drifting", style: "undecided", matches: (event) => event.kind === "drift" },
  flaky: { label: "flaky", style: "undecided", matches: (event) => event.kind === "flaky" },
};

// Return the filters, the sort order and the open case, from the URL.
function currentState() {
  const state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!Object.hasOwn(CASE_STATES, state.kind)) delete state.kind;
  return state;
}

// Return the URL fragment of the current state with some keys changed. An empty value removes its key.
function urlWith(changes) {
  const entries = Object.entries({ ...currentState(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

const stateLink = (changes, ...children) => element("a", { href: urlWith(changes) }, ...children);
const badge = (style, text = style) => element("span", { class: `badge ${style}` }, text);

const dateOfRun = (index) => SITE.moments[index].started.slice(0, 10);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Return whether a step was taken back later, or itself takes an earlier step back.
const isCancelledOut = (event) => event.undone !== null || event.undoes;

// Create the coloured label that names an event's kind and direction.
function eventBadge(event) {
  const { kind, ratio } = event;
  if (isCancelledOut(event)) return badge("unchanged", event.undoes ? "undoing" : "undone");
  if (kind === "step" || kind === "drift") return ratio > 1 ? badge("regressed", `▲ ${kind}`) : badge("improved", `▼ ${kind}`);
  return badge(CASE_STATES[kind].style, CASE_STATES[kind].label);
}

// Return the phrases that place an event in time: its dates, and the commits in which to look for its cause.
function describeEventPeriod(entry, { kind, between: [first, last] }) {
  const [before, after] = [SITE.moments[first], SITE.moments[last]];
  const range = `${before.name}..${after.name}`;
  if (kind === "unchecked") {
    const since = entry.is_judged ? `not checked since ${dateOfRun(first)}` : "never checked";
    return [since, `last ran on ${dateOfRun(last)}, at ${after.name}`];
  }
  if (kind === "drift") return [`little by little from ${dateOfRun(first)} to ${dateOfRun(last)}`, range];
  if (kind === "flaky") return [`from ${dateOfRun(first)} to ${dateOfRun(last)}`];

  const commits = new Set(SITE.moments.slice(first + 1, last + 1).flatMap((run) => [run.commit, ...run.passed_over]));
  commits.delete(before.commit);
  const phrases = [first === last ? `since its first run, ${after.name}` : range, dateOfRun(last)];
  if (commits.size > 1) phrases.push(`${commits.size} commits${after.subject ? `, the last: ${after.subject}` : ""}`);
  else if (commits.size === 1 && after.subject) phrases.push(after.subject);
  return phrases;
}

// Create the small print under an event: when it happened, what undid it, and which software changed with it.
function eventDetails(entry, event) {
  const phrases = describeEventPeriod(entry, event);
  if (event.undone !== null) phrases.push(`undone by ${SITE.moments[event.undone].name} on ${dateOfRun(event.undone)}`);
  const software = event.software.map((text) => element("small", { class: "software" }, text));
  return [element("small", {}, phrases.join(" · ")), ...software];
}

// Create the labels that follow the heading of some events of one kind.
function eventLabels(events) {
  const labels = [];
  if (events.some((event) => event.is_over_limit)) labels.push(" ", badge("regressed", CASE_STATES.regressed.label));
  if (events[0].is_unusual_use) labels.push(" ", badge("undecided", "in unusual use"));
  return labels;
}

// Create what an event's run said about the case, or return null if it said nothing.
const eventMessage = (event) => (event.message ? element("p", { class: "message" }, event.message) : null);

// Create the commands that look into an event, each under a line that says what it is for.
function suggestedCommands(event) {
  return event.suggestions.map(({ purpose, command }) => element("div", { class: "suggestion" }, element("small", {}, `${purpose}:`), copyableCommand(command)));
}

// Create a link that shows `step` more items, whose number the state holds under `key`. Return null if all are shown.
function showMoreLink(key, shown, total, step) {
  if (shown >= total) return null;
  return element("p", {}, stateLink({ [key]: shown + step }, `Show more (${total - shown} left)`));
}
