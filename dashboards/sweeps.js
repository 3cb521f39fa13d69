// Draw a chart for each sweep, of the metric that the radio buttons choose.
(() => {
  const { sweeps } = REPORT;
  const containers = document.querySelectorAll(".chart");
  const PEER_COLOURS = COLOURS.slice(1, -1);
  // The peers of the whole report, so that each series looks the same in every chart.
  const peers = [...new Set(sweeps.flatMap((sweep) => sweep.points.filter((point) => point.is_peer).map((point) => point.series)))];
  const isRate = (metric) => metric === "flops" || metric === "bytes";
  const colour = (name) => {
    if (name === "kernel") return COLOURS[0];
    return peers.includes(name) ? PEER_COLOURS[peers.indexOf(name) % PEER_COLOURS.length] : COLOURS.at(-1);
  };
  const symbol = (name) => d3.symbolsStroke[(name === "kernel" ? 0 : peers.indexOf(name) + 2) % d3.symbolsStroke.length];

  // Return a sweep's points for a metric. A rate is the case's work over its device time, so its percentiles swap.
  function pointsForMetric(sweep, metric) {
    if (!isRate(metric)) return sweep.points.filter((point) => point.metric === metric);
    const timed = sweep.points.filter((point) => point.metric === "device_us" && point[metric] && point.p20);
    const rate = (point, time) => (point[metric] / point[time]) * 1e6;
    return timed.map((point) => ({ ...point, p20: rate(point, "p80"), typical: rate(point, "typical"), p80: rate(point, "p20") }));
  }

  // Return whether the values are positive and span nearly a power of ten or more.
  function needsLogScale(values) {
    const [least, most] = d3.extent(values);
    return least > 0 && most / least >= 8;
  }

  // Return the nodes of one sweep's chart and its table of values.
  function createChart(sweep, metric, width) {
    const points = pointsForMetric(sweep, metric);
    const xs = [...new Set(points.map((point) => point.x))];
    const isNumeric = xs.length > 1 && xs.every((x) => typeof x === "number");
    let xScaleType = "point";
    if (isNumeric) {
      points.sort((a, b) => a.x - b.x);
      xScaleType = needsLogScale(xs) ? "log" : "linear";
    }
    const present = new Set(points.map((point) => point.series));
    const series = ["kernel", "baseline", "base", ...peers].filter((name) => present.has(name));
    const isLogarithmic = needsLogScale(points.map((point) => point.p20));
    const line = { x: "x", y: "typical", z: "series", stroke: "series", sort: null };
    const plot = Plot.plot({
      width,
      height: 230,
      marginLeft: isRate(metric) ? 76 : 58,
      marginBottom: 36,
      ariaLabel: `${sweep.op} ${sweep.mode} against ${sweep.axis}`,
      x: {
        type: xScaleType,
        domain: isNumeric ? undefined : xs,
        label: sweep.axis,
        labelArrow: false,
        ticks: isNumeric && xs.length <= 8 ? xs : undefined,
        tickFormat: xs.length <= 8 ? String : undefined,
        inset: 8,
      },
      y: {
        type: isLogarithmic ? "log" : "linear",
        base: metric === "peak_bytes" ? 2 : 10,
        zero: !isLogarithmic,
        label: null,
        grid: true,
        ticks: isLogarithmic ? roundTicks(points, metric) : 5,
        tickFormat: (value) => formatValue(metric, value),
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
            `${point.series}, ${sweep.axis} ${point.x}\n${formatValue(metric, point.typical)} ` +
            `(${formatValue(metric, point.p20)} to ${formatValue(metric, point.p80)})`,
        }),
      ],
    });
    const rows = () => points.map((point) => [point.series, point.x, ...["typical", "p20", "p80"].map((name) => formatValue(metric, point[name]))]);
    return [plot, valuesTable(["", sweep.axis, "typical", "20th", "80th"], rows)];
  }

  // Return round values within the points' range, for the ticks of a logarithmic axis.
  function roundTicks(points, metric) {
    const [least, most] = [d3.min(points, (point) => point.p20), d3.max(points, (point) => point.p80)];
    const steps = most / least > 300 ? [1] : [1, 2, 5];
    const candidates =
      metric === "peak_bytes"
        ? d3.range(0, 42, most / least > 100 ? 2 : 1).map((power) => 2 ** power)
        : d3.range(-1, 17).flatMap((power) => steps.map((step) => step * 10 ** power));
    return candidates.filter((tick) => tick >= least && tick <= most);
  }

  // Each chart is drawn as it nears the screen, so that a report of hundreds opens at once.
  const indices = new Map([...containers].map((container, index) => [container, index]));
  const observer = new IntersectionObserver(
    (entries) => {
      const metric = document.querySelector("#metric input:checked").value;
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        observer.unobserve(target);
        target.replaceChildren(...createChart(sweeps[indices.get(target)], metric, target.clientWidth));
      }
    },
    { rootMargin: "1200px" },
  );
  function redrawCharts() {
    const metric = document.querySelector("#metric input:checked").value;
    const hasLine = (sweep) => new Set(pointsForMetric(sweep, metric).map((point) => point.x)).size > 1;
    const drawable = [...containers].filter((container, index) => hasLine(sweeps[index]));
    for (const container of containers) container.parentElement.classList.toggle("empty", !drawable.includes(container));
    const leftOut = containers.length - drawable.length;
    document.getElementById("uncharted").textContent = leftOut ? `Left out for want of two values: ${leftOut} of ${containers.length} charts.` : "";
    observer.disconnect();
    const label = document.querySelector("#metric input:checked").parentElement.textContent.trim();
    for (const caption of document.querySelectorAll("#sweeps .shown")) caption.textContent = label;
    drawable.forEach((container) => observer.observe(container));
  }
  document.getElementById("metric").addEventListener("change", redrawCharts);
  redrawCharts();
})();
