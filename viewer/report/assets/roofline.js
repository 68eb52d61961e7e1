views.push({
  chart: $("#roofline-chart"),

  draw() {
    const { roofs, points, bandwidth, bandwidth_text } = state.program.roofline;
    const { groups, device_ns } = state.program;
    const shown = points.reduce((sum, point) => sum + groups[point.group].total_s * 1e9, 0);
    $("#roofline-rest").textContent =
      `${percent(1 - shown / device_ns || 0)} of the device's time has no place here: data movement, communication, overhead and what is unknown.`;
    this.chart.parentElement.hidden = !points.length;
    if (!points.length) return;

    // A few negligible operators must not squeeze the rest into a corner.
    const longest = groups[points[0].group].total_s;
    const notable = points.filter((point) => groups[point.group].total_s >= longest / 25);
    const intensities = [...notable.map((point) => point.intensity).filter(Boolean), ...roofs.map((roof) => roof.ridge)];
    const left = Math.min(...intensities) / 3;
    const labelShare = isNarrow() ? 0.5 : 220 / this.chart.clientWidth; // Room for the highest roof's label.
    const last = Math.max(Math.max(...intensities) * 3, roofs[0].ridge * (roofs[0].ridge / left) ** labelShare);
    const onChip = last * (last / left) ** 0.04; // Kernels without traffic have no intensity, and get a column of their own.
    const hasOnChip = points.some((point) => point.intensity === null);
    const right = (onChip * onChip) / last;
    const top = roofs[0].flops_per_s * (roofs[0].ridge / left) ** 0.17;
    const bottom = Math.min(left * bandwidth, ...notable.map((point) => point.flops_per_s)) / 1.6;
    const label = (x, y, text, more) => ({ x: Math.log10(x), y: Math.log10(y), text, showarrow: false, ...more });
    const line = { color: colour("muted"), width: 1.5 };
    const traces = [{ x: [left, roofs[0].ridge], y: [left * bandwidth, roofs[0].flops_per_s], mode: "lines", line }];
    const annotations = [];
    let lastLabelled = Infinity;
    for (const roof of roofs) {
      traces.push({
        x: [roof.ridge, right], y: [roof.flops_per_s, roof.flops_per_s], mode: "lines+markers", line,
        marker: { symbol: "diamond", size: [9, 0], color: colour("text"), opacity: 1, line: { width: 0 } },
      });
      // Where two roofs lie close, the lower one's labels go under it.
      const isUnder = lastLabelled / roof.flops_per_s < 2;
      const yanchor = isUnder ? "top" : "bottom";
      lastLabelled = roof.flops_per_s;
      annotations.push(
        label(isNarrow() && hasOnChip ? right : last, roof.flops_per_s, isNarrow() ? roof.label.split(":")[0] : roof.label, { xanchor: "right", yanchor, yshift: roof === roofs[0] ? 14 : 0 }),
        label(roof.ridge, roof.flops_per_s, `ridge ${roof.ridge_text}`, { xanchor: isUnder ? "left" : "right", yanchor, xshift: isUnder ? 2 : -6, yshift: isUnder ? -3 : 5 }),
      );
    }
    const middle = Math.sqrt(roofs[0].ridge * Math.max(left, Math.min(roofs.at(-1).ridge, roofs[0].ridge / 30)));
    annotations.push(label(middle, middle * bandwidth, `memory: ${bandwidth_text}`, { xanchor: "right", yanchor: "bottom" }));
    for (const trace of traces) trace.hoverinfo = "skip";

    const bounds = points.map((point) => slowestOf(point.group).bound);
    this.points = traces.length;
    traces.push({
      x: points.map((point) => point.intensity ?? onChip),
      y: points.map((point) => point.flops_per_s),
      mode: "markers",
      marker: {
        size: points.map((point) => 6 + (isNarrow() ? 22 : 36) * Math.sqrt(groups[point.group].total_s / longest)),
        color: bounds.map(colour),
        symbol: bounds.map((bound) => (bound === "compute" ? "square" : "circle")),
      },
      hoverinfo: "text",
      hovertext: points.map((point, index) => `${groupLabel(point.group)}<br>${bounds[index]}-bound, intensity ${slowestOf(point.group).intensity_text}`),
    });

    const decades = (low, high) => {
      const first = Math.ceil(Math.log10(low));
      return Array.from({ length: Math.floor(Math.log10(high)) - first + 1 }, (_, index) => 10 ** (first + index));
    };
    const ticks = decades(left, last / (last / left) ** (isNarrow() ? 0.15 : 0.02));
    const rates = decades(bottom, top);
    const rate = (value) => {
      const power = Math.max(0, Math.min(5, Math.floor(Math.log10(value) / 3 + 1e-9)));
      return `${Math.round(value / 1000 ** power)} ${["", "k", "M", "G", "T", "P"][power]}`;
    };
    plot(this.chart, traces, {
      height: isNarrow() ? 400 : 480,
      xaxis: axis({
        type: "log", range: [left, hasOnChip ? right : last].map(Math.log10), title: { text: "Arithmetic intensity (FLOP/byte)" },
        tickvals: [...ticks, onChip], ticktext: [...ticks.map((tick) => tick.toLocaleString("en", { maximumSignificantDigits: 1 })), "on-chip"],
      }),
      yaxis: axis({ type: "log", range: [bottom, top].map(Math.log10), title: { text: "Attained FLOP/s" }, tickvals: rates, ticktext: rates.map(rate) }),
      shapes: hasOnChip ? [{ type: "rect", x0: last, x1: right, yref: "paper", y0: 0, y1: 1, fillcolor: colour("wash"), line: { width: 0 }, layer: "below" }] : [],
      annotations,
      dragmode: isNarrow() ? false : "zoom",
    }, {
      plotly_click: (event) => select(slowestOf(points[event.points[0].pointNumber].group)),
    });
  },

  mark() {
    const { points } = state.program.roofline;
    if (!points.length) return;
    const chosen = points.map((point) => isSelected(point.group));
    Plotly.restyle(this.chart, {
      "marker.opacity": [chosen.map((is) => (is ? 1 : state.selected ? 0.25 : 0.75))],
      "marker.line.color": [chosen.map((is) => colour(is ? "text" : "card"))],
      "marker.line.width": [chosen.map((is) => (is ? 2.5 : 1))],
    }, [this.points]);
  },
});
