// The site's state, which lives in the address so that a link keeps it, and the pieces that both views are made of.
const KINDS = { broken: "broken", step: "steps", drift: "drifting", flaky: "flaky" };

const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function address(changes) {
  return `#${new URLSearchParams(Object.entries({ ...state(), ...changes }).filter(([, value]) => value))}`;
}

const link = (changes, ...children) => element("a", { href: address(changes) }, ...children);
const badge = (tone, text = tone) => element("span", { class: `badge ${tone}` }, text);

function eventBadge({ kind, ratio }) {
  if (kind === "step") return ratio > 1 ? badge("regressed", "▲ step") : badge("improved", "▼ step");
  return badge(kind === "broken" ? "failed" : "undecided", kind);
}

function when({ kind, between, software }) {
  const [before, after] = between.map((index) => SITE.moments[index]);
  const isSudden = kind === "step" || kind === "broken";
  const range = between[0] === between[1] ? `since its first run, ${after.name}` : `${before.name}..${after.name}`;
  const parts = [range, isSudden && after.started.slice(0, 10), isSudden && after.subject];
  return [element("small", {}, parts.filter(Boolean).join(" · ")), ...software.map((text) => element("small", { class: "software" }, text))];
}
