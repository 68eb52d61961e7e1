const plan = JSON.parse($("#data").textContent);
const dotted = () => ({ color: colour("muted"), width: 1.5, dash: "dot" });
const inTimeUnit = (measure) => ({ ticksuffix: ` ${measure.unit}` });

function horizontalLine(y) {
  return { type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: dotted() };
}

function verticalLine(x, line = dotted()) {
  return { type: "line", yref: "paper", y0: 0, y1: 1, x0: x, x1: x, line };
}

function label(text, place) {
  return { text, showarrow: false, ...place };
}

function drawLoad(chart, measure) {
  const { rates, p50, p99, target } = measure;
  const hovertemplate = `%{x:,.3~r} requests/s: %{y:,.3~r} ${measure.unit}`;
  const traces = [
    { name: "p50", x: rates, y: p50, mode: "lines+markers", marker: { size: 4 }, line: { color: colour("muted"), width: 1.5 }, hovertemplate },
    { name: "p99", x: rates, y: p99, mode: "lines+markers", marker: { size: 6 }, line: { color: colour("text"), width: 2 }, hovertemplate },
  ];
  const isLoadOffScale = plan.saturated_rate && plan.offered_rate > 2 * plan.saturated_rate;
  const widest = isLoadOffScale ? 1.3 * plan.saturated_rate : 1.08 * Math.max(...rates, plan.offered_rate, plan.saturated_rate);
  // Near saturation the times soar, and would flatten all that happens around the target.
  const highest = target ? Math.min(Math.max(...p99, target), 3 * Math.max(target, p99[0])) : Math.max(...p99);
  const shapes = [];
  const annotations = [];
  if (plan.saturated_rate) {
    shapes.push({ type: "rect", layer: "below", yref: "paper", y0: 0, y1: 1, x0: plan.saturated_rate, x1: widest, fillcolor: colour("worse"), opacity: 0.13, line: { width: 0 } });
    annotations.push(label("overloaded", { x: plan.saturated_rate, yref: "paper", y: 0.02, xanchor: "left", yanchor: "bottom", textangle: -90, font: { color: colour("worse") } }));
  }
  if (isLoadOffScale) {
    const text = `your load: ${plan.offered_rate.toLocaleString("en")} →`;
    annotations.push(label(text, { xref: "paper", x: 1, xanchor: "right", yref: "paper", y: 1, yanchor: "bottom", font: { color: colour("memory") } }));
  } else if (plan.offered_rate) {
    shapes.push(verticalLine(plan.offered_rate, { color: colour("memory"), width: 1.5 }));
    annotations.push(label("your load", { x: plan.offered_rate, yref: "paper", y: 1, yanchor: "bottom", font: { color: colour("memory") } }));
  }
  if (target) {
    shapes.push(horizontalLine(target));
    annotations.push(label("target", { xref: "paper", x: 0, y: target, xanchor: "left", yanchor: "bottom" }));
  }
  plot(chart, traces, {
    height: 290, shapes, annotations, margin: { l: 10, r: 24, t: 22, b: 10 },
    xaxis: axis({ title: { text: "Requests a second" }, range: [0, widest] }),
    yaxis: axis({ range: [0, 1.12 * highest], tickformat: ",~r", ...inTimeUnit(measure) }),
  });
}

function drawCosts(chart, measure) {
  const { points, target } = measure;
  const tone = (point) => colour(point.meets ? "better" : "muted");
  const trace = {
    x: points.map((point) => point.p99),
    y: points.map((point) => point.usd),
    text: points.map((point) => `<b>${asText(point.name)}</b><br>${point.figures}`),
    hovertemplate: "%{text}<extra></extra>",
    mode: "markers",
    marker: {
      size: 11,
      color: points.map(tone),
      opacity: points.map((point) => (point.meets ? 1 : 0.55)),
      symbol: points.map((point) => (point.is_block_price ? "diamond" : "circle") + (point.is_bound ? "-open" : "")),
      line: { width: 1.5, color: points.map((point) => colour(point.is_outlined ? "text" : "card")) },
    },
  };
  const times = [...trace.x, ...(target ? [target] : [])];
  const [left, right] = [Math.min(...times) / 1.25, Math.max(...times) * 1.25];
  const [low, high] = [Math.min(...trace.y) / 1.5, Math.max(...trace.y) * 1.3];
  const annotations = points.filter((point) => point.is_first).map((point) => {
    const side = point.p99 > Math.sqrt(left * right) ? -1 : 1;
    return {
      x: Math.log10(point.p99), y: Math.log10(point.usd), text: asText(isNarrow() ? point.instances : point.name),
      xanchor: side > 0 ? "left" : "right", ax: 16 * side, ay: 24, arrowcolor: colour("text"), arrowwidth: 1, standoff: 7, font: { color: colour("text") },
    };
  });
  if (target) annotations.push(label("target", { x: Math.log10(target), yref: "paper", y: 1, xanchor: "left" }));
  plot(chart, [trace], {
    height: 400, annotations, shapes: target ? [verticalLine(target)] : [],
    xaxis: logAxis(`${measure.name}, p99`, [left, right], { range: [left, right].map(Math.log10), ...inTimeUnit(measure) }),
    yaxis: logAxis("Cost an hour", [low, high], { range: [low, high].map(Math.log10), tickprefix: "$" }),
  });
}

function drawOverTime(chart, { values, title, shade, limit }) {
  const trace = {
    x: plan.replica.time_s, y: values, mode: "lines", fill: "tozeroy", line: { color: colour(shade), width: 1 },
    hovertemplate: `%{x:,.3~r} s: %{y:,.3~r} ${title.toLowerCase()}<extra></extra>`,
  };
  // A limit that is far away would flatten the curve, so it is only named.
  const most = Math.max(...values, 1);
  const isNear = limit && limit <= 4 * most;
  const top = isNear ? Math.max(most, limit) : most;
  plot(chart, [trace], {
    height: 220,
    shapes: isNear ? [horizontalLine(limit)] : [],
    annotations: limit ? [label(`limit ${limit.toLocaleString("en")}`, { xref: "paper", x: 1, y: top, xanchor: "right", yanchor: "bottom" })] : [],
    xaxis: axis({ ticksuffix: " s" }),
    yaxis: axis({ title: { text: title }, range: [0, 1.15 * top] }),
  });
}

function drawChosenCosts() {
  drawCosts($("#cost-chart"), plan.measures[$("#cost-measure").value]);
}

function drawAll() {
  for (const chart of document.querySelectorAll("#load .chart")) drawLoad(chart, plan.measures[chart.dataset.measure]);
  if ($("#cost-chart")) drawChosenCosts();
  for (const chart of document.querySelectorAll("#replica .chart")) drawOverTime(chart, plan.replica.series[chart.dataset.series]);
}

$("#cost-measure")?.addEventListener("change", drawChosenCosts);
document.addEventListener("theme", () => keepingZoom(drawAll));
drawAll();
