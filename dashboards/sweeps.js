// Draws a chart for each sweep, of the metric that the radio buttons choose.
(() => {
  const sweeps = JSON.parse(document.getElementById("sweep-data").textContent);
  const holders = document.querySelectorAll(".chart");
  const PEER_COLOURS = ["#e07b00", "#1a9e77", "#c2569e", "#8a6fd6", "#a6761d"];

  function amount(metric, value) {
    const [step, units] = metric === "peak_bytes" ? [1024, ["B", "KiB", "MiB", "GiB"]] : [1000, ["µs", "ms", "s"]];
    let power = 0;
    while (value >= 999.5 && power < units.length - 1) [value, power] = [value / step, power + 1];
    return `${Number(value.toPrecision(3))} ${units[power]}`;
  }

  function spansDecade(values) {
    const [least, most] = d3.extent(values);
    return least > 0 && most / least >= 8;
  }

  function chart(sweep, metric, width) {
    const points = sweep.points.filter((point) => point.metric === metric);
    const xs = [...new Set(points.map((point) => point.x))];
    const numeric = xs.length > 1 && xs.every((x) => typeof x === "number");
    if (numeric) points.sort((a, b) => a.x - b.x);
    const present = new Set(points.map((point) => point.series));
    const peers = [...present].filter((name) => name.endsWith(" (peer)"));
    const series = [...["kernel", "baseline", "base"].filter((name) => present.has(name)), ...peers];
    const colour = (name) =>
      name === "kernel" ? "#2f74e0" : peers.includes(name) ? PEER_COLOURS[peers.indexOf(name) % PEER_COLOURS.length] : "#8b919a";
    const logarithmic = spansDecade(points.map((point) => point.p20));
    const line = { x: "x", y: "p50", stroke: "series", sort: null };
    return Plot.plot({
      width,
      height: 230,
      marginLeft: 58,
      marginBottom: 36,
      ariaLabel: `${sweep.op} ${sweep.mode} against ${sweep.axis}; the table below has the figures`,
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
      symbol: { domain: series, legend: true },
      marks: [
        Plot.areaY(points, { x: "x", y1: "p20", y2: "p80", fill: "series", fillOpacity: 0.15 }),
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
  }

  function roundTicks(points, metric) {
    const [least, most] = [d3.min(points, (point) => point.p20), d3.max(points, (point) => point.p80)];
    const steps = most / least > 300 ? [1] : [1, 2, 5];
    const candidates =
      metric === "peak_bytes"
        ? d3.range(0, 42, most / least > 100 ? 2 : 1).map((power) => 2 ** power)
        : d3.range(-1, 9).flatMap((power) => steps.map((step) => step * 10 ** power));
    return candidates.filter((tick) => tick >= least && tick <= most);
  }

  function draw() {
    const metric = document.querySelector("#metric input:checked").value;
    const width = holders[0].clientWidth;
    sweeps.forEach((sweep, index) => holders[index].replaceChildren(chart(sweep, metric, width)));
  }

  document.getElementById("metric").addEventListener("change", draw);
  draw();
})();
