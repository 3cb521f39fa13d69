// One case's history. Its figures arrive in a script of their own, which calls `showCase`.
function openCase(entry) {
  const heading = element("h2", { tabindex: -1 }, badge(entry.verdict), " ", element("code", {}, entry.id));
  const events = entry.events.map((event) => element("li", {}, eventBadge(event), element("div", {}, element("pre", {}, event.what), when(event))));
  document.getElementById("case").replaceChildren(
    element("p", { class: "back" }, link({ case: "" }, "← All cases")),
    heading,
    element("p", { class: "quiet" }, entry.gpu),
    element("ul", { class: "events" }, events),
    element("div", { class: "histories" }),
  );
  heading.focus();
  const script = element("script", { src: `cases/${entry.key}.js` });
  script.onload = () => script.remove();
  script.onerror = () => document.querySelector(".histories").append("Its figures are missing: keep the folder `cases` beside this page.");
  document.body.append(script);
}

function showCase(key, { series, failures }) {
  if (state().case !== key) return;
  const entry = SITE.cases.find((each) => each.key === key);
  const holder = document.querySelector(".histories");
  const failed = new Set(failures);
  holder.replaceChildren(
    ...Object.entries(series).map(([quantity, [moments, values]]) => {
      const points = moments.map((moment, run) => ({ run, value: values[run], failed: failed.has(moment), ...SITE.moments[moment] }));
      const steps = entry.events
        .filter((event) => event.kind === "step" && event.quantity === quantity)
        .map((event) => ({ run: moments.indexOf(event.between[1]) - 0.5, what: event.what.split(" ").pop() }));
      const caption = element("figcaption", {}, element("b", {}, SITE.labels[quantity]), ` ${amount(quantity, values.at(-1))}`);
      return element("figure", {}, caption, historyChart(quantity, points, steps, holder.clientWidth - 28));
    }),
  );
}

function historyChart(quantity, points, steps, width) {
  const at = { x: "run", y: "value" };
  const [least, most] = d3.extent(points, (point) => point.value);
  const margin = Math.max((most - least) * 0.1, most * 0.02) || 1;
  const ticks = d3.ticks(0, points.length - 1, width / 160).filter(Number.isInteger);
  return Plot.plot({
    width,
    height: 220,
    marginLeft: 62,
    marginRight: 36,
    ariaLabel: `${SITE.labels[quantity]} over ${points.length} runs`,
    x: { type: "linear", label: null, ticks, tickFormat: (run) => points[run].name, inset: 10 },
    y: { label: null, grid: true, ticks: 5, domain: [Math.max(least - margin, 0), most + margin], tickFormat: quantity === "error" ? "~g" : (value) => amount(quantity, value) },
    marks: [
      Plot.ruleX(steps, { x: "run", strokeDasharray: "3 3", strokeOpacity: 0.6 }),
      Plot.text(steps, { x: "run", text: "what", frameAnchor: "top", dy: -14, fontWeight: 600 }),
      Plot.line(points, { ...at, stroke: COLOURS[0] }),
      Plot.dot(points.length <= 80 ? points : [], { ...at, fill: COLOURS[0], r: 2.5 }),
      Plot.dot(points.filter((point) => point.failed), { ...at, symbol: "times", stroke: "var(--bad)", r: 4 }),
      Plot.tip(points, Plot.pointerX({ ...at, title: (point) => `${amount(quantity, point.value)}\n${point.name} · ${point.started}\n${point.subject}` })),
    ],
  });
}
