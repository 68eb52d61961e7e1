const timeline = {
  chart: $("#timeline-chart"),
  barPixels: 18,

  // Thousands of intervals are a few thick, broken lines: one element each would make the page crawl.
  segments(keep, line) {
    const trace = { x: [], y: [], customdata: [], mode: "lines", line: { width: this.barPixels, simplify: false, ...line } };
    state.program.lanes.forEach((lane, y) => {
      lane.row.forEach((row, index) => {
        const activity = lane.activity.values[lane.activity.codes[index]];
        if (!keep(lane, state.ops[row], activity)) return;
        const [start, end] = [lane.start_ns[index] / this.ns, lane.end_ns[index] / this.ns];
        trace.x.push(start, (start + end) / 2, end, null);
        trace.y.push(y, y, y, null);
        trace.customdata.push(...Array(4).fill([row, activity, this.names[row]]));
      });
    });
    return { ...trace, hovertemplate: "%{customdata[2]}<br>%{customdata[1]}<extra></extra>" };
  },

  draw() {
    const { lanes, utilization, device_ns } = state.program;
    this.chart.parentElement.hidden = !lanes.length;
    if (!lanes.length) return;
    const { ns, settings } = timeAxis();
    this.ns = ns;
    this.barPixels = lanes.length > 12 ? 9 : 18;
    this.names = state.ops.map((op) => `<b>${asText(op.name)}</b><br>${asText(moduleName(op.module))}`);
    const isPale = (activity) => /^(prefetch|transpose|copy to|launch)/.test(activity);
    const traces = [];
    for (const cause of ["compute", "memory", "communication", "overhead", "unclassified"]) {
      for (const pale of [false, true]) {
        const keep = (lane, op, activity) => (lane.cause === "unclassified" ? op.cause : lane.cause) === cause && isPale(activity) === pale;
        traces.push(this.segments(keep, { color: colour(cause) + (pale ? "73" : "") }));
      }
    }
    this.highlight = traces.length;
    traces.push({ ...this.segments(() => false, { color: colour("text") }), hovertemplate: undefined, hoverinfo: "skip" });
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
    plot(this.chart, traces, {
      height: height + 44,
      margin: { l: 10, r: 20, t: 10, b: 34 },
      xaxis: { ...settings, anchor: "y2" },
      yaxis: axis({
        domain: [1 - lanePixels / height, 1], range: [lanes.length - 0.5, -0.5], fixedrange: true, showgrid: false,
        tickvals: lanes.map((_, index) => index), ticktext: lanes.map((lane) => `${lane.label} `),
      }),
      yaxis2: axis({
        domain: [0, busyPixels / height], autorange: "reversed", fixedrange: true, showgrid: false, type: "category", dtick: 1,
        labelalias: Object.fromEntries(utilization.map((lane) => [lane.label, `${lane.label} ${percent(lane.mean)} `])),
      }),
      hoverdistance: 200,
    }, {
      plotly_click: (event) => event.points[0].customdata && select(state.ops[event.points[0].customdata[0]]),
    });
  },

  mark() {
    if (!state.program.lanes.length) return;
    const { x, y } = this.segments((_, op) => isSelected(op.group));
    if (x.length || this.chart.data[this.highlight].x.length) Plotly.restyle(this.chart, { x: [x], y: [y] }, [this.highlight]);
  },

  zoomTo(op) {
    const margin = Math.max(op.duration_ns, 2000) * 4;
    const range = [Math.max(0, op.start_ns - margin), Math.min(state.program.device_ns, op.start_ns + op.duration_ns + margin)];
    Plotly.relayout(this.chart, { "xaxis.range": range.map((time) => time / this.ns) });
    $("#timeline").scrollIntoView();
  },
};
views.push(timeline);
