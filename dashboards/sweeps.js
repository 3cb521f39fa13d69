// Draws a chart for each sweep, of the metric that the radio buttons choose.
(() => {
  const { sweeps } = REPORT;
  const holders = document.querySelectorAll(".chart");
  const PEER_COLOURS = COLOURS.slice(1, -1);
  // Of the whole report, so that each series looks the same in every chart.
  const peers = [...new Set(sweeps.flatMap((sweep) => sweep.points.map((point) => point.series)))].filter((name) => name.endsWith(" (peer)"));
  const colour = (name) =>
    name === "kernel" ? COLOURS[0] : peers.includes(name) ? PEER_COLOURS[peers.indexOf(name) % PEER_COLOURS.length] : COLOURS.at(-1);
  const symbol = (name) => d3.symbolsStroke[(name === "kernel" ? 0 : peers.indexOf(name) + 2) % d3.symbolsStroke.length];

  // A rate is the case's work over its device time, so its band is the time's, turned over.
  function pointsOf(sweep, metric) {
    if (metric !== "flops" && metric !== "bytes") return sweep.points.filter((point) => point.metric === metric);
    const timed = sweep.points.filter((point) => point.metric === "device_us" && point[metric] && point.p20);
    const rate = (point, time) => (point[metric] / point[time]) * 1e6;
    return timed.map((point) => ({ ...point, p20: rate(point, "p80"), p50: rate(point, "p50"), p80: rate(point, "p20") }));
  }

  function spansDecade(values) {
    const [least, most] = d3.extent(values);
    return least > 0 && most / least >= 8;
  }

  function chart(sweep, metric, width) {
    const points = pointsOf(sweep, metric);
    if (!points.length) return [element("small", {}, metric in { flops: 1, bytes: 1 } ? "The operator has no `work` function that counts this." : "It was not measured.")];
    const xs = [...new Set(points.map((point) => point.x))];
    const numeric = xs.length > 1 && xs.every((x) => typeof x === "number");
    if (numeric) points.sort((a, b) => a.x - b.x);
    const present = new Set(points.map((point) => point.series));
    const series = ["kernel", "baseline", "base", ...peers].filter((name) => present.has(name));
    const logarithmic = spansDecade(points.map((point) => point.p20));
    const line = { x: "x", y: "p50", z: "series", stroke: "series", sort: null };
    const plot = Plot.plot({
      width,
      height: 230,
      marginLeft: metric === "flops" || metric === "bytes" ? 76 : 58,
      marginBottom: 36,
      ariaLabel: `${sweep.op} ${sweep.mode} against ${sweep.axis}`,
      x: {
        type: numeric ? (spansDecade(xs) ? "log" : "linear") : "point",
        domain: numeric ? undefined : xs,
        label: sweep.axis,
        labelArrow: false,
        ticks: numeric && xs.length <= 8 ? xs : undefined,
        tickFormat: xs.length <= 8 ? String : undefined,
        inset: 8,
      },
      y: {
        type: logarithmic ? "log" : "linear",
        base: metric === "peak_bytes" ? 2 : 10,
        zero: !logarithmic,
        label: null,
        grid: true,
        ticks: logarithmic ? roundTicks(points, metric) : 5,
        tickFormat: (value) => amount(metric, value),
        insetTop: 6,
      },
      color: { domain: series, range: series.map(colour) },
      symbol: { domain: series, range: series.map(symbol), legend: true },
      marks: [
        Plot.areaY(points, { x: "x", y1: "p20", y2: "p80", z: "series", fill: "series", fillOpacity: 0.15 }),
        Plot.line(points, line),
        Plot.dot(points, {
          ...line,
          symbol: "series",
          tip: true,
          title: (point) =>
            `${point.series}, ${sweep.axis} ${point.x}\n${amount(metric, point.p50)} ` +
            `(${amount(metric, point.p20)} to ${amount(metric, point.p80)})`,
        }),
      ],
    });
    const rows = () => points.map((it) => [it.series, it.x, ...["p50", "p20", "p80"].map((name) => amount(metric, it[name]))]);
    return [plot, valuesOf(["", sweep.axis, "median", "20th", "80th"], rows)];
  }

  function roundTicks(points, metric) {
    const [least, most] = [d3.min(points, (point) => point.p20), d3.max(points, (point) => point.p80)];
    const steps = most / least > 300 ? [1] : [1, 2, 5];
    const candidates =
      metric === "peak_bytes"
        ? d3.range(0, 42, most / least > 100 ? 2 : 1).map((power) => 2 ** power)
        : d3.range(-1, 17).flatMap((power) => steps.map((step) => step * 10 ** power));
    return candidates.filter((tick) => tick >= least && tick <= most);
  }

  // Each is drawn as it nears the screen, so that a report of hundreds opens at once.
  const indices = new Map([...holders].map((holder, index) => [holder, index]));
  const watcher = new IntersectionObserver(
    (entries) => {
      const metric = document.querySelector("#metric input:checked").value;
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        watcher.unobserve(target);
        target.replaceChildren(...chart(sweeps[indices.get(target)], metric, target.clientWidth));
      }
    },
    { rootMargin: "1200px" },
  );
  function draw() {
    const label = document.querySelector("#metric input:checked").parentElement.textContent.trim();
    for (const caption of document.querySelectorAll("#sweeps .shown")) caption.textContent = label;
    holders.forEach((holder) => watcher.observe(holder));
  }
  document.getElementById("metric").addEventListener("change", draw);
  draw();
})();
