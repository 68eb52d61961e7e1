"use strict";
// What every chart needs.

const $ = (selector) => document.querySelector(selector);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name.replaceAll(" ", "-")}`).trim();
const isNarrow = () => innerWidth < 640;
// Plotly reads tags in its labels, and names are the user's text.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function axis(settings) {
  return { gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, automargin: true, ...settings };
}

function plot(chart, traces, layout, handlers = {}) {
  const look = {
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("muted"), font: { color: colour("text") }, align: "left" },
    margin: { l: 10, r: 14, t: 10, b: 10 },
    hovermode: "closest",
    showlegend: false,
  };
  Plotly.newPlot(chart, traces, { ...look, ...layout }, { responsive: true, displayModeBar: false, showTips: false });
  for (const [name, handler] of Object.entries(handlers)) chart.on(name, handler);
}

// Ticks at 1, 2 and 5, written in full.
function logAxis(title, values, settings) {
  const [low, high] = [Math.min(...values), Math.max(...values)].map(Math.log10);
  const steps = high - low > 4 ? [1] : high - low > 0.8 ? [1, 2, 5] : [1, 1.2, 1.5, 2, 3, 4, 5, 6, 8];
  const tickvals = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power++) tickvals.push(...steps.map((step) => step * 10 ** power));
  return axis({ type: "log", title: { text: title }, tickvals, tickformat: ",~r", ...settings });
}
