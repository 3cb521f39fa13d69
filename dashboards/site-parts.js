// The site's state, which lives in the address so that a link keeps it, and the pieces that both views are made of.
const KINDS = { broken: "broken", unchecked: "not checked", step: "steps", drift: "drifting", flaky: "flaky" };

const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function address(changes) {
  return `#${new URLSearchParams(Object.entries({ ...state(), ...changes }).filter(([, value]) => value))}`;
}

const link = (changes, ...children) => element("a", { href: address(changes) }, ...children);
const badge = (tone, text = tone) => element("span", { class: `badge ${tone}` }, text);

const day = (moment) => SITE.moments[moment].started.slice(0, 10);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const isOver = (event) => event.undone !== null || event.undoes;

function eventBadge(event) {
  const { kind, ratio } = event;
  if (isOver(event)) return badge("unchanged", event.undoes ? "undoing" : "undone");
  if (kind === "step" || kind === "drift") return ratio > 1 ? badge("regressed", `▲ ${kind}`) : badge("improved", `▼ ${kind}`);
  return badge(kind === "broken" ? "failed" : "undecided", kind);
}

function when({ kind, between, software, undone }) {
  const [before, after] = between.map((index) => SITE.moments[index]);
  const range = `${before.name}..${after.name}`;
  const within = SITE.moments.slice(between[0] + 1, between[1] + 1);
  const commits = new Set(within.flatMap((moment) => [moment.commit, ...moment.passed_over]).filter((commit) => commit !== before.commit)).size;
  const sudden = [between[0] === between[1] ? `since its first run, ${after.name}` : range, day(between[1]), commits > 1 && `${commits} commits, the last:`, commits > 0 && after.subject];
  const parts = {
    unchecked: [`last ran on ${day(between[1])}, at ${after.name}`],
    drift: [`little by little from ${day(between[0])} to ${day(between[1])}`, range],
    flaky: [`from ${day(between[0])} to ${day(between[1])}`],
  }[kind] ?? sudden;
  if (undone !== null) parts.push(`undone by ${SITE.moments[undone].name} on ${day(undone)}`);
  return [element("small", {}, parts.filter(Boolean).join(" · ")), ...software.map((text) => element("small", { class: "software" }, text))];
}

function more(key, shown, total, step) {
  return shown < total ? element("p", {}, link({ [key]: shown + step }, `Show more (${total - shown} left)`)) : null;
}
