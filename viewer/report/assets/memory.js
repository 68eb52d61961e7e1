views.push({
  draw() {
    const { ns, settings } = timeAxis();
    for (const [space, { time_ns, kinds }] of Object.entries(state.program.memory)) {
      const chart = $(`#${space}-chart`);
      chart.parentElement.hidden = !time_ns.length;
      if (!time_ns.length) continue;
      const totals = time_ns.map((_, index) => Object.values(kinds).reduce((sum, sizes) => sum + sizes[index], 0));
      const highest = space === "sbuf" ? state.program.sbuf_bytes : Math.max(...totals);
      const power = Math.min(3, Math.floor(Math.log2(highest) / 10));
      const [unit, size] = [["B", "KiB", "MiB", "GiB"][power], 1024 ** power];
      const traces = Object.keys(kinds).map((kind) => ({
        name: kind,
        x: [...time_ns, state.program.device_ns].map((time) => time / ns),
        y: [...kinds[kind], kinds[kind].at(-1)].map((bytes) => bytes / size),
        stackgroup: "memory", mode: "lines", fillcolor: colour(kind), line: { width: 0, shape: "hv", color: colour(kind) },
        hovertemplate: `%{y:.3~g} ${unit}`,
      }));
      const mark = space === "sbuf"
        ? { x: 1, xref: "paper", xanchor: "right", text: "capacity" }
        : { x: state.program.peak_ns / ns, xanchor: state.program.peak_ns < state.program.device_ns / 2 ? "left" : "right", text: "peak" };
      plot(chart, traces, {
        height: 260,
        xaxis: { ...settings, nticks: 6 },
        yaxis: axis({ ticksuffix: ` ${unit} `, range: [0, (1.12 * highest) / size], fixedrange: true }),
        shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: highest / size, y1: highest / size, line: { color: colour("muted"), width: 1, dash: "dot" } }],
        annotations: [{ ...mark, y: highest / size, yanchor: "bottom", showarrow: false }],
        showlegend: true,
        legend: { orientation: "h", y: -0.14, traceorder: "normal" },
        hovermode: "x unified",
        dragmode: isNarrow() ? false : "zoom",
      });
    }
  },
});
