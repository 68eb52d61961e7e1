"use strict";
// What every chart needs. The scripts keep to what Plotly itself needs: Chrome 93, Firefox 92 and Safari 15.4.

const $ = (selector) => document.querySelector(selector);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name.replaceAll(" ", "-")}`).trim();
const isNarrow = () => innerWidth < 640;
// Plotly reads tags in its labels, and names are the user's text.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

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
  if (layout.xaxis) addZoomReset(chart);
}

// Return the ranges of the axes that the reader has zoomed, in the form that Plotly.relayout takes.
function zoomOf(chart) {
  const zoom = {};
  for (const [name, home] of Object.entries(chart.homeRanges)) {
    const { range, autorange } = chart.layout[name];
    const isAtHome = autorange || (home && range.every((end, index) => Math.abs(end - home[index]) < 1e-9));
    if (!isAtHome) zoom[`${name}.range`] = [...range];
  }
  return zoom;
}

// Give a chart a button that shows while it is zoomed. An axis that Plotly ranges by itself has no home range.
function addZoomReset(chart) {
  const homeOf = ({ range, autorange }) => (autorange ? null : [...range]);
  chart.homeRanges = { xaxis: homeOf(chart.layout.xaxis), yaxis: homeOf(chart.layout.yaxis) };
  const button = element("button", "reset", "Reset zoom");
  button.hidden = true;
  button.addEventListener("click", () => {
    const changes = Object.entries(chart.homeRanges).map(([name, home]) => (home ? [`${name}.range`, [...home]] : [`${name}.autorange`, true]));
    Plotly.relayout(chart, Object.fromEntries(changes));
  });
  chart.on("plotly_relayout", () => (button.hidden = !Object.keys(zoomOf(chart)).length));
  chart.parentElement.querySelector(".reset")?.remove();
  chart.before(button);
}

// Draw charts again, and return each to where the reader had zoomed.
function keepingZoom(redraw) {
  const zooms = [...document.querySelectorAll(".chart")].filter((chart) => chart.homeRanges).map((chart) => [chart, zoomOf(chart)]);
  redraw();
  for (const [chart, zoom] of zooms) {
    if (Object.keys(zoom).length) Plotly.relayout(chart, zoom);
  }
}

// Ticks at 1, 2 and 5, written in full.
function logAxis(title, values, settings) {
  const [low, high] = [Math.min(...values), Math.max(...values)].map(Math.log10);
  const steps = high - low > 4 ? [1] : high - low > 0.8 ? [1, 2, 5] : [1, 1.2, 1.5, 2, 3, 4, 5, 6, 8];
  const tickvals = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power++) tickvals.push(...steps.map((step) => step * 10 ** power));
  return axis({ type: "log", title: { text: title }, tickvals, tickformat: ",~r", ...settings });
}
