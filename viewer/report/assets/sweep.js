const sweep = JSON.parse($("#data").textContent);

const hasNeuron = sweep.points.some((point) => point.core_kind === "neuron");

function symbol(point) {
  const shape = point.bound === "compute" ? "square" : "circle";
  return point.core_kind === "roofline" ? `${shape}-open` : shape;
}

function markers(points, x, y, more = {}) {
  return {
    x: points.map((point) => point[x]),
    y: points.map((point) => point[y]),
    text: points.map((point) => `<b>${asText(point.name)}</b><br>${point.figures}`),
    hovertemplate: "%{text}<extra></extra>",
    mode: "markers",
    marker: {
      size: 10,
      color: points.map((point) => colour(point.bound)),
      symbol: points.map(symbol),
      line: { width: 1.5, color: points.map((point) => colour(hasNeuron && point.core_kind === "gpu" ? "text" : "card")) },
    },
    ...more,
  };
}

function drawFrontier(chart) {
  const line = { color: colour("muted"), width: 1.5, shape: "hv" };
  const points = markers(sweep.points, "latency_ms", "usd");
  points.marker.opacity = sweep.points.map((point) => (point.meets ? 1 : 0.35));
  const annotations = sweep.best.map((point, index) => ({
    x: Math.log10(point.latency_ms), y: Math.log10(point.usd), text: asText(point.name), xanchor: "right", ax: -16, ay: index ? -26 : 26,
    arrowcolor: colour("text"), arrowwidth: 1, standoff: 7, font: { color: colour("text") },
  }));
  const shapes = [];
  if (sweep.target_ms) {
    shapes.push({ type: "line", x0: sweep.target_ms, x1: sweep.target_ms, yref: "paper", y0: 0, y1: 1, line: { ...line, dash: "dot" } });
    annotations.push({ x: Math.log10(sweep.target_ms), yref: "paper", y: 1, text: "target", xanchor: "left", showarrow: false });
  }
  plot(chart, [markers(sweep.frontier, "latency_ms", "usd", { mode: "lines", line, hoverinfo: "skip" }), points], {
    height: 440, annotations, shapes,
    xaxis: logAxis("Latency", sweep.points.map((point) => point.latency_ms), { ticksuffix: " ms" }),
    yaxis: logAxis(`Cost per million ${sweep.unit}`, sweep.points.map((point) => point.usd), { tickprefix: "$" }),
  });
}

function drawBatches(chart) {
  const dashes = ["solid", "dash", "dot", "dashdot", "longdash"];
  const points = sweep.curves.flatMap((curve) => curve.points);
  const lines = sweep.curves.map((curve, index) =>
    markers(curve.points, "batch", "throughput", {
      mode: "lines", name: asText(curve.name), line: { color: colour(index ? "muted" : "text"), width: 1.5, dash: dashes[index] },
    }),
  );
  plot(chart, [...lines, markers(points, "batch", "throughput", { showlegend: false })], {
    height: 420, showlegend: true, legend: { orientation: "h", y: 1, yanchor: "bottom" },
    xaxis: axis({ type: "log", title: { text: "Batch" }, tickvals: [...new Set(points.map((point) => point.batch))] }),
    yaxis: logAxis(`${sweep.unit} a second`, points.map((point) => point.throughput)),
  });
}

function drawAll() {
  if ($("#frontier-chart")) drawFrontier($("#frontier-chart"));
  if ($("#batch-chart")) drawBatches($("#batch-chart"));
}

document.addEventListener("theme", () => keepingZoom(drawAll));
drawAll();
