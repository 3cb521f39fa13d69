// Draw the run report's roofline and its timeline of workers.
(() => {
  const { roofline, timeline } = REPORT;

  // Plot each case's FLOP/s against its FLOPs per byte, under the GPU's measured ceilings.
  function drawRoofline(container) {
    const { points, bytes_a_second: bandwidth, flops_a_second: peaks } = roofline;
    const [least, most] = d3.extent([...points.map((point) => point.intensity), 1, 2 * d3.max(Object.values(peaks)) / bandwidth]);
    const roofs = Object.entries(peaks).flatMap(([name, peak]) =>
      d3.sort([least, peak / bandwidth, most]).map((intensity) => ({ name, intensity, rate: Math.min(peak, intensity * bandwidth) })),
    );
    const [slowest, fastest] = d3.extent([...points, ...roofs], (point) => Math.log10(point.rate));
    const decades = d3.range(Math.ceil(slowest), fastest).map((power) => 10 ** power);
    const position = { x: "intensity", y: "rate" };
    const title = (point) => [...point.id.split(/(?<=\/)/), formatValue("flops", point.rate)].join("\n");
    const label = (roof) => `${roof.name}: ${formatValue("flops", roof.rate)}`;
    const rows = () => points.map((point) => [point.id, Number(point.intensity.toPrecision(3)), formatValue("flops", point.rate)]);
    container.append(
      Plot.plot({
        width: container.clientWidth - 26,
        height: 360,
        marginLeft: 80,
        marginBottom: 36,
        ariaLabel: "Each case's rate of arithmetic against its arithmetic per byte",
        x: { type: "log", label: "FLOPs per byte", labelArrow: false, tickFormat: "~g", inset: 8 },
        y: { type: "log", label: null, grid: true, ticks: decades, tickFormat: (rate) => formatValue("flops", rate), inset: 16 },
        color: { range: COLOURS },
        symbol: { legend: true },
        marks: [
          Plot.line(roofs, { ...position, z: "name", strokeOpacity: 0.6 }),
          Plot.text(roofs.filter((roof) => roof.intensity === most), { ...position, text: label, textAnchor: "end", dy: -8 }),
          Plot.dot(points, { ...position, stroke: "op", symbol: "op", tip: { lineWidth: 1000 }, title }),
        ],
      }),
      valuesTable(["case", "FLOPs per byte", "rate"], rows),
    );
  }

  // Plot a bar for each thing that a worker did, with a label where one fits.
  function drawTimeline(container) {
    const workers = new Set(timeline.map((span) => span.worker)).size;
    const seconds = d3.max(timeline, (span) => span.end) || 1;
    const widthInPixels = (span) => ((span.end - span.start) / seconds) * (container.clientWidth - 110);
    const labelled = timeline.filter((span) => widthInPixels(span) > 7 * span.activity.length);
    const rows = () => timeline.map((span) => [span.worker, span.activity, span.op, `${span.start} s`, `${span.end} s`]);
    container.append(
      Plot.plot({
        width: container.clientWidth - 26,
        height: 50 + 22 * workers,
        marginLeft: 16 + 6 * d3.max(timeline, (span) => span.worker.length),
        marginBottom: 36,
        ariaLabel: "What each worker did, and when",
        x: { label: "seconds", labelArrow: false },
        y: { label: null },
        color: { range: COLOURS, legend: true },
        marks: [
          Plot.barX(timeline, {
            x1: "start",
            x2: "end",
            y: "worker",
            fill: "activity",
            fillOpacity: 0.5,
            insetRight: 0.5,
            tip: true,
            title: (span) => `${span.activity} ${span.op}\n${(span.end - span.start).toFixed(1)} s`,
          }),
          Plot.text(labelled, { x: (span) => (span.start + span.end) / 2, y: "worker", text: "activity" }),
        ],
      }),
      valuesTable(["worker", "activity", "operator", "from", "to"], rows),
    );
  }

  if (roofline) drawRoofline(document.querySelector("#roofline .plot"));
  if (timeline.length) drawTimeline(document.querySelector("#timeline .plot"));
})();
