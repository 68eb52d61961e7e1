const timeline = {
  chart: $("#timeline-chart"),
  menu: $("#timeline-stage"),
  barPixels: 18,

  // Thousands of intervals are a few thick, broken lines: one element each would make the page crawl.
  // `styleOf` gives the colour of an interval, or nothing to leave it out. There is a trace for each colour.
  segments(styleOf) {
    const traces = new Map();
    this.lanes.forEach((lane, y) => {
      lane.start_ns.forEach((start_ns, index) => {
        const activity = lane.activity.values[lane.activity.codes[index]];
        const op = lane.row && state.ops[lane.row[index]];
        const color = styleOf(lane, op, activity);
        if (!color) return;
        if (!traces.has(color)) traces.set(color, this.emptyTrace(color));
        const trace = traces.get(color);
        const [start, end] = [start_ns / this.ns, lane.end_ns[index] / this.ns];
        trace.x.push(start, (start + end) / 2, end, null);
        trace.y.push(y, y, y, null);
        trace.customdata.push(...Array(4).fill(op ? [op.row, `${this.names[op.row]}<br>${activity}`] : [-1, this.describeStep(lane, index, activity)]));
      });
    });
    return [...traces.values()];
  },

  describeStep(lane, index, part) {
    const { label } = state.program.timeline_legend.find((entry) => entry.name === part) ?? { label: part };
    return `<b>${label}</b>${lane.batch && part !== "optimizer" ? `<br>batch ${lane.batch[index]}` : ""}`;
  },

  // The stages of a training step are seen together by their passes alone.
  showsPassesOnly() {
    return chosenStage(this.menu) === null && state.program.lanes.filter((lane) => lane.lane === "step").length > 1;
  },

  emptyTrace(color) {
    const line = { width: this.barPixels, simplify: false, color };
    return { x: [], y: [], customdata: [], mode: "lines", line, hovertemplate: "%{customdata[1]}<extra></extra>" };
  },

  // Mark where each step of a recording starts. Only as many are named as have room.
  stepMarks() {
    const { steps } = state.program;
    const every = Math.ceil(steps.length / (isNarrow() ? 2 : 8));
    const line = { color: colour("muted"), width: 1, dash: "dot" };
    return {
      shapes: steps.map(({ start_ns }) => ({ type: "line", x0: start_ns / this.ns, x1: start_ns / this.ns, yref: "paper", y0: 0, y1: 1, line })),
      annotations: steps.filter((_, index) => index % every === 0).map(({ name, start_ns, duration }) => ({
        x: start_ns / this.ns, xanchor: "left", y: 1, yref: "paper", yanchor: "bottom", showarrow: false,
        text: `${asText(name.replace("ProfilerStep", ""))} <b>${duration}</b>`,
      })),
    };
  },

  draw() {
    const stage = chosenStage(this.menu);
    const { device_ns } = state.program;
    const passesOnly = this.showsPassesOnly();
    const lanes = state.program.lanes.filter((lane) => (passesOnly ? lane.lane === "step" : stage === null || lane.stage === stage));
    const utilization = stage === null ? state.program.utilization : state.program.stage_utilization[stage];
    this.lanes = lanes;
    this.chart.parentElement.hidden = !lanes.length;
    if (!lanes.length) return;
    const { ns, settings } = timeAxis();
    this.ns = ns;
    this.barPixels = lanes.length > 14 ? 9 : 18;
    this.names = state.ops.map((op) => [`<b>${asText(op.name)}</b>`, asText(moduleName(op.module)), asText(op.fusion ?? "")].filter(Boolean).join("<br>"));
    showLegend($("#timeline-legend"), state.program.timeline_legend);
    $("#timeline-hint").textContent = state.program.timeline_hint;

    // A lane has its hardware's colour. Measured kernels have their bound's, and a training step's lane its parts'.
    const colours = new Map();
    const traces = this.segments((lane, op, activity) => {
      const name = { step: activity, kernels: op?.verdict }[lane.lane] ?? lane.lane;
      if (!colours.has(name)) colours.set(name, colour(name));
      return colours.get(name) + (/^(prefetch|transpose|copy to|launch|background)/.test(activity) ? "73" : "");
    });
    this.highlight = traces.length;
    traces.push({ ...this.emptyTrace(colour("text")), hovertemplate: undefined, hoverinfo: "skip" });
    traces.push({
      type: "heatmap", yaxis: "y2", showscale: false, zmin: 0, zmax: 1, ygap: 3,
      x: [...(utilization[0]?.start_ns ?? []), device_ns].map((time) => time / ns),
      y: utilization.map((lane) => lane.label),
      z: utilization.map((lane) => lane.share),
      colorscale: [[0, colour("wash")], [1, colour("text")]],
      hovertemplate: "%{y}: %{z:.0%} busy<extra></extra>",
    });

    const [lanePixels, busyPixels] = [lanes.length * this.barPixels * 1.6, utilization.length * 17];
    const height = lanePixels + busyPixels + 26;
    const topPixels = state.program.steps.length ? 26 : 10;
    plot(this.chart, traces, {
      ...this.stepMarks(),
      height: height + topPixels + 34,
      margin: { l: 10, r: 20, t: topPixels, b: 34 },
      xaxis: { ...settings, anchor: "y2" },
      yaxis: axis({
        domain: [1 - lanePixels / height, 1], range: [lanes.length - 0.5, -0.5], fixedrange: true, showgrid: false,
        tickvals: lanes.map((_, index) => index), ticktext: lanes.map((lane) => `${stage === null ? lane.prefix : ""}${lane.label} `),
      }),
      yaxis2: axis({
        domain: [0, busyPixels / height], autorange: "reversed", fixedrange: true, showgrid: false, type: "category", dtick: 1,
        labelalias: Object.fromEntries(utilization.map((lane) => [lane.label, `${lane.label} ${percent(lane.mean)} `])),
      }),
      hoverdistance: 200,
    }, {
      plotly_click: (event) => {
        const op = state.ops[event.points[0].customdata?.[0]];
        if (op) select(op);
      },
    });
  },

  mark() {
    if (!this.lanes.length) return;
    const chosen = state.selected;
    const lit = (isLit) => this.segments((_, op) => chosen && op && isLit(op) && "lit")[0];
    const own = lit((op) => (state.isWholeGroup ? isSelected(op.group) : op === chosen));
    // An operator that is free in its kernel has no bar of its own, and is shown by its kernel's.
    const { x, y } = own ?? lit((op) => op.kernel === chosen.kernel) ?? { x: [], y: [] };
    if (x.length || this.chart.data[this.highlight].x.length) Plotly.restyle(this.chart, { x: [x], y: [y] }, [this.highlight]);
  },

  // Light one operator alone, and zoom to its first run. It runs again for each microbatch.
  show(op) {
    if (this.showsPassesOnly() || ![null, op.stage].includes(chosenStage(this.menu))) {
      this.menu.value = op.stage;
      this.draw();
    }
    select(op);
    const margin = Math.max(op.first_end_ns - op.first_start_ns, 1000) * 1.5;
    const range = [Math.max(0, op.first_start_ns - margin), Math.min(state.program.device_ns, op.first_end_ns + margin)];
    Plotly.relayout(this.chart, { "xaxis.range": range.map((time) => time / this.ns) });
    // On a phone, the heading and the detail panel would leave no room for the chart.
    (isNarrow() ? this.chart.parentElement : $("#timeline")).scrollIntoView();
    if (isNarrow()) scrollBy(0, -24);
  },
};
views.push(timeline);

timeline.menu.addEventListener("input", () => keepingZoom(() => {
  timeline.draw();
  timeline.mark();
}));
