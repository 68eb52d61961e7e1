const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

// This follows `format_bytes`. A curve has too many points to bring the text of each.
function formatBytes(bytes) {
  let power = 0;
  while (bytes / 1024 ** power >= 999.5 && power < BYTE_UNITS.length - 1) power++;
  return `${power ? (bytes / 1024 ** power).toPrecision(3) : bytes} ${BYTE_UNITS[power]}`;
}

const memory = {
  menu: $("#memory-stage"),

  draw() {
    const stage = state.program.memory[chosenStage(this.menu) ?? state.program.fullest_stage];
    for (const space of ["hbm", "buffer"]) this.drawCurve(space, stage[space]);
    $("#alive").hidden = !stage.alive.length;
    $("#alive h3").textContent = stage.title;
    const classes = ["number", "number muted", "", "path", "path muted"];
    $("#alive tbody").replaceChildren(...stage.alive.map((cells) =>
      element("tr", "", ...cells.map((cell, column) => element("td", classes[column], cell))),
    ));
  },

  drawCurve(space, { time_ns, kinds, peak_ns, peak_bytes, peak_text, legend }) {
    const { ns, settings } = timeAxis();
    const { device_ns, buffer_bytes } = state.program;
    const chart = $(`#${space}-chart`);
    chart.parentElement.hidden = !time_ns.length;
    if (!time_ns.length) return;
    showLegend($(`#${space}-legend`), legend);
    $(`#${space}-peak`).textContent = `${peak_text} at the peak`;
    const highest = space === "buffer" ? buffer_bytes : peak_bytes;
    const power = Math.max(0, Math.min(3, Math.floor(Math.log2(highest) / 10)));
    const size = 1024 ** power;
    const traces = Object.entries(kinds).map(([kind, sizes]) => {
      const held = [...sizes, sizes.at(-1)];
      return {
        name: kind,
        x: [...time_ns, device_ns].map((time) => time / ns),
        y: held.map((bytes) => bytes / size),
        text: held.map(formatBytes),
        stackgroup: "memory", mode: "lines", fillcolor: colour(kind), line: { width: 0, shape: "hv", color: colour(kind) },
        hovertemplate: "%{text}",
      };
    });
    const mark = space === "buffer"
      ? { x: 1, xref: "paper", xanchor: "right", text: `capacity, ${formatBytes(buffer_bytes)}` }
      : { x: peak_ns / ns, xanchor: peak_ns < device_ns / 2 ? "left" : "right", text: "peak" };
    plot(chart, traces, {
      height: 230,
      xaxis: { ...settings, nticks: 6 },
      yaxis: axis({ ticksuffix: ` ${BYTE_UNITS[power]} `, range: [0, (1.12 * highest) / size], fixedrange: true }),
      shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: highest / size, y1: highest / size, line: { color: colour("muted"), width: 1, dash: "dot" } }],
      annotations: [{ ...mark, y: highest / size, yanchor: "bottom", showarrow: false }],
      hovermode: "x unified",
      dragmode: isNarrow() ? false : "zoom",
    });
  },
};
views.push(memory);

memory.menu.addEventListener("input", () => keepingZoom(() => memory.draw()));
