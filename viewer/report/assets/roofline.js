// Return the lowest and highest value of an axis. It holds the `fixed` values, and the notable points within `limits`.
// Other points widen it tenfold at most, so that a few negligible operators cannot squeeze the rest into a corner.
function scaleFor(valueOf, points, notable, fixed, limits) {
  const within = (some, low, high) => some.map(valueOf).filter((value) => value && value >= low && value <= high);
  const needed = [...fixed, ...within(notable, ...limits)];
  const held = [...needed, ...within(points, Math.max(limits[0], Math.min(...needed) / 10), Math.max(...needed) * 10)];
  return [Math.min(...held), Math.max(...held)];
}

// A point that lies off the scale is drawn at its edge, at `x` and `y`, as a triangle that points to it.
function arrowTo(point, x, y) {
  if (point.intensity !== null && point.intensity !== x) return point.intensity < x ? "triangle-left" : "triangle-right";
  return point.flops_per_s < y ? "triangle-down" : null;
}

const roofline = {
  chart: $("#roofline-chart"),

  draw() {
    const { roofs, points, bandwidth, bandwidth_text } = state.program.roofline;
    const { groups } = state.program;
    this.chart.parentElement.hidden = !points.length;
    $("#roofline-rest").textContent = state.program.roofline.rest;
    if (!points.length) return;

    const longest = groups[points[0].group].total_s;
    const radiusOf = (point) => 3 + (isNarrow() ? 11 : 18) * Math.sqrt(groups[point.group].total_s / longest);
    const notable = points.filter((point) => groups[point.group].total_s >= longest / 25);
    const ridges = roofs.map((roof) => roof.ridge);
    const [least, most] = scaleFor((point) => point.intensity, points, notable, ridges, [0.01, roofs[0].ridge * 1000]);
    const left = least / Math.max(2, (most / least) ** (isNarrow() ? 0.12 : 0.04));
    const labelShare = isNarrow() ? 0.5 : 220 / this.chart.clientWidth; // Room for the highest roof's label.
    const last = Math.max((most * least) / left, roofs[0].ridge * (roofs[0].ridge / left) ** labelShare);
    const onChip = last * (last / left) ** (isNarrow() ? 0.08 : 0.04); // Operators without traffic have no intensity, and get a column of their own.
    const hasOnChip = points.some((point) => point.intensity === null);
    const right = (onChip * onChip) / last;
    const peak = roofs[0].flops_per_s;
    const [slowest, fastest] = scaleFor((point) => point.flops_per_s, points, notable, [least * bandwidth, peak], [peak / 1e6, Infinity]);
    const top = fastest * Math.max(1.5, (fastest / slowest) ** 0.14);
    const bottom = slowest / Math.max(1.5, (fastest / slowest) ** 0.08);
    this.marks = points.map((point) => {
      const x = point.intensity === null ? onChip : Math.min(Math.max(point.intensity, least), most);
      const y = Math.max(point.flops_per_s, slowest);
      const arrow = arrowTo(point, x, y);
      return { group: point.group, x, y, arrow, radius: Math.max(radiusOf(point), arrow ? 5 : 0) };
    });
    if (this.marks.some((mark) => mark.arrow)) $("#roofline-rest").append(" A triangle points to an operator that lies off the scale.");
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
        label(isNarrow() && hasOnChip ? right : last, roof.flops_per_s, isNarrow() ? roof.label.split(roof === roofs[0] ? ":" : ",")[0] : roof.label, { xanchor: "right", yanchor, yshift: roof === roofs[0] ? 14 : 0 }),
        label(roof.ridge, roof.flops_per_s, `ridge ${roof.ridge_text}`, { xanchor: isUnder ? "left" : "right", yanchor, xshift: isUnder ? 2 : -6, yshift: isUnder ? -3 : 5 }),
      );
    }
    const middle = Math.sqrt(roofs[0].ridge * Math.max(left, Math.min(roofs.at(-1).ridge, roofs[0].ridge / 30)));
    annotations.push(label(middle, middle * bandwidth, `memory: ${bandwidth_text}`, { xanchor: "right", yanchor: "bottom" }));
    for (const trace of traces) trace.hoverinfo = "skip";

    const bounds = points.map((point) => slowestOf(point.group).bound);
    this.points = traces.length;
    traces.push({
      x: this.marks.map((mark) => mark.x),
      y: this.marks.map((mark) => mark.y),
      mode: "markers",
      marker: {
        size: this.marks.map((mark) => 2 * mark.radius),
        color: bounds.map(colour),
        symbol: this.marks.map((mark, index) => mark.arrow ?? (bounds[index] === "compute" ? "square" : "circle")),
      },
      hoverinfo: "skip",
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
    });
  },

  // Return the marks under the pointer. Plotly prefers the smallest; here the first is the most nearly centred for its size.
  marksAt({ clientX, clientY }) {
    const area = this.chart.querySelector(".nsewdrag").getBoundingClientRect();
    if (clientX < area.left || clientX > area.right || clientY < area.top || clientY > area.bottom) return [];
    const along = (value, { range: [low, high] }) => (Math.log10(value) - low) / (high - low);
    const found = [];
    for (const mark of this.marks) {
      const x = area.left + area.width * along(mark.x, this.chart.layout.xaxis);
      const y = area.bottom - area.height * along(mark.y, this.chart.layout.yaxis);
      const distance = Math.hypot(clientX - x, clientY - y);
      if (distance <= mark.radius + 6) found.push({ group: mark.group, offset: (distance + 1) / mark.radius });
    }
    return found.sort((first, second) => first.offset - second.offset);
  },

  hover(event) {
    const tip = $("#roofline-tip");
    const [mark, ...others] = event.buttons ? [] : this.marksAt(event);
    tip.hidden = !mark;
    this.chart.classList.toggle("pointing", Boolean(mark));
    if (!mark) return;
    const op = slowestOf(mark.group);
    const place = op.intensity === null ? "all on chip" : `${op.intensity_text} FLOP/byte, ridge ${op.ridge_text}`;
    tip.innerHTML = `${groupLabel(mark.group)}<br>${op.bound}-bound: ${place}`;
    if (others.length) tip.append(element("div", "muted", `${others.length} more here; the table lists them`));
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY - tip.offsetHeight - 14}px`;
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
};
views.push(roofline);

roofline.chart.addEventListener("pointermove", (event) => event.pointerType === "mouse" && roofline.hover(event));
roofline.chart.addEventListener("pointerleave", () => ($("#roofline-tip").hidden = true));
roofline.chart.addEventListener("click", (event) => {
  const [mark] = roofline.marksAt(event);
  if (mark) selectGroup(mark.group);
});
