// Error along the model's depth, in the report of `debug`.

function drawDrift() {
  const drift = JSON.parse($("#drift-data").textContent);
  const x = drift.op.map((_, depth) => depth);
  const text = x.map((depth) => `<b>${asText(drift.op[depth])}</b><br>${asText(moduleName(drift.module[depth]))}`);
  // A logarithmic axis has no place for 0.
  const series = (values, name, look) => ({
    x, y: values.map((value) => value || null), text, hovertemplate: `%{text}<br>${name} %{y:.3g}<extra></extra>`, ...look,
  });
  const top = Math.log10(drift.error.reduce((most, error) => Math.max(most, error), 1e-9));
  const last = Math.max(drift.error.map((error) => error !== null).lastIndexOf(true), ...drift.marks.map((mark) => mark.depth));
  const dots = { size: 5, color: drift.overflow_share.map((share) => colour(share ? "worse" : "muted")) };
  const markColour = (mark) => colour(mark.label === "Cause" ? "worse" : "muted");
  plot($("#drift-chart"), [
    series(drift.own_error, "own error", { mode: "markers", marker: dots }),
    series(drift.error, "error", { mode: "lines", connectgaps: true, line: { color: colour("text"), width: 1.5 } }),
  ], {
    height: 340,
    xaxis: axis({ title: { text: "Operators, in order" }, range: [-1, drift.marks.length ? 1.1 * last + 1 : x.length] }),
    yaxis: axis({ type: "log", title: { text: "Relative error" }, exponentformat: "e", range: [top - 3, top + 0.7], dtick: 1 }),
    shapes: drift.marks.map((mark) => ({
      type: "line", x0: mark.depth, x1: mark.depth, yref: "paper", y0: 0, y1: 1, line: { color: markColour(mark), width: 1, dash: "dot" },
    })),
    annotations: drift.marks.map((mark, index) => ({
      x: mark.depth, yref: "paper", y: 1 - 0.07 * index, text: mark.label, xanchor: "left", showarrow: false,
      bgcolor: colour("card"), font: { color: markColour(mark) },
    })),
  });
}

if ($("#drift-chart")) views.push({ draw: drawDrift });
