// Show one case's history.

// Show a case's heading and events, and load the script with its figures, which calls `showCase`.
function openCase(entry) {
  const heading = element("h2", { tabindex: -1 }, badge(entry.verdict), " ", element("code", {}, entry.id));
  const events = entry.events.map((event) => element("li", {}, eventBadge(event), element("div", {},
    element("h3", {}, element("b", {}, event.title), eventLabels([event])),
    eventDetails(entry, event),
    eventMessage(event),
    suggestedCommands(event),
  )));
  if (entry.unlisted_events) events.push(element("li", {}, element("span", {}), `and ${entry.unlisted_events} lesser changes, which \`kernelgate history\` lists`));
  document.getElementById("case").replaceChildren(
    element("p", { class: "back" }, stateLink({ case: "" }, "← All cases")),
    heading,
    element("p", { class: "quiet" }, `${entry.gpu} · last ran on ${dateOfRun(entry.ran)}, at ${SITE.moments[entry.ran].name}`),
    element("ul", { class: "events" }, events),
    element("div", { class: "histories" }),
  );
  heading.focus();
  const script = element("script", { src: `cases/${entry.key}.js` });
  script.onload = () => script.remove();
  script.onerror = () => document.querySelector(".histories").append("Its figures are missing: keep the folder `cases` beside this page.");
  document.body.append(script);
}

// Draw a chart for each quantity of a case, unless the reader has left the case meanwhile.
function showCase(key, { series, failures, regressions, limits }) {
  if (currentState().case !== key) return;
  const entry = SITE.cases.find((candidate) => candidate.key === key);
  const container = document.querySelector(".histories");
  container.replaceChildren(
    ...Object.entries(series).map(([quantity, [measured, values]]) => {
      const failed = new Set([...failures, ...(regressions[quantity] ?? [])]);
      // A run that failed without a value has its place too.
      const moments = d3.sort(new Set([...measured, ...failures]));
      const byMoment = new Map(d3.zip(measured, values));
      const points = moments.map((moment, run) => ({ run, value: byMoment.get(moment), failed: failed.has(moment), ...SITE.moments[moment] }));
      const steps = entry.events
        .filter((event) => event.kind === "step" && event.quantity === quantity)
        .map((event) => ({ run: moments.indexOf(event.between[1]) - 0.5, change: event.change }));
      const formatPoint = (point) => (point.value === undefined ? "failed, with no value" : formatValue(quantity, point.value));
      let latest = formatPoint(points.at(-1));
      if (entry.imported) latest += ` on ${dateOfRun(moments.at(-1))}`;
      else if (moments.at(-1) !== entry.ran) latest = "not measured in its last run";
      const rows = () => points.map((point) => [point.started.slice(0, 10), point.name, formatPoint(point), point.subject]).reverse();
      return element("figure", {},
        element("figcaption", {}, element("b", {}, SITE.labels[quantity]), ` ${latest}`),
        points.length > 1 ? historyChart(quantity, points, steps, limits[quantity], formatPoint, container.clientWidth - 28) : null,
        valuesTable(["date", "commit", SITE.labels[quantity], "subject"], rows),
      );
    }),
  );
}

// Plot a quantity over the runs, with its steps, its limit and a cross for each failure.
function historyChart(quantity, points, steps, limit, formatPoint, width) {
  const limits = limit === undefined ? [] : [limit];
  const [least, most] = d3.extent([...points.map((point) => point.value), ...limits]);
  const margin = Math.max((most - least) * 0.1, most * 0.02) || 1;
  const position = { x: "run", y: "value" };
  const positionOrTop = { x: "run", y: (point) => point.value ?? most + margin };
  const ticks = d3.ticks(0, points.length - 1, width / 160).filter(Number.isInteger);
  return Plot.plot({
    width,
    height: 230,
    marginLeft: 70,
    marginRight: 36,
    marginBottom: 34,
    ariaLabel: `${SITE.labels[quantity]} over ${points.length} runs`,
    x: { type: "linear", label: null, ticks, tickFormat: (run) => `${points[run].started.slice(0, 10)}\n${points[run].commit?.slice(0, 7) ?? ""}`, inset: 10 },
    y: { label: null, grid: true, ticks: 5, domain: [Math.max(least - margin, 0), most + margin], tickFormat: quantity === "error" ? "~g" : (value) => formatValue(quantity, value) },
    marks: [
      Plot.ruleY(limits, { stroke: "var(--bad)", strokeDasharray: "6 3", ariaDescription: "the limit" }),
      Plot.text(limits, { y: Plot.identity, text: () => "limit", frameAnchor: "right", textAnchor: "start", dx: 4, fill: "var(--bad)" }),
      Plot.ruleX(steps, { x: "run", strokeDasharray: "3 3", strokeOpacity: 0.6 }),
      Plot.text(steps, { x: "run", text: "change", frameAnchor: "top", dy: -14, fontWeight: 600 }),
      Plot.line(points, { ...position, stroke: COLOURS[0] }),
      Plot.dot(points.length <= 80 ? points : [], { ...position, fill: COLOURS[0], r: 2.5 }),
      Plot.dot(points.filter((point) => point.failed), { ...positionOrTop, symbol: "times", stroke: "var(--bad)", r: 4 }),
      Plot.tip(points, Plot.pointerX({ ...positionOrTop, title: (point) => `${formatPoint(point)}\n${point.name} · ${point.started}\n${point.subject}` })),
    ],
  });
}
