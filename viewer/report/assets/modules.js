views.push({
  chart: $("#module-chart"),

  draw() {
    const { tree } = state.program;
    // The module that the reader opened stays open when the theme changes.
    const level = this.tree === tree ? this.chart.data[0].level : undefined;
    this.tree = tree;
    showLegend($("#module-legend"), state.program.tree_legend);
    const depths = [];
    for (const node of tree) depths.push(node.parent < 0 ? 1 : depths[node.parent] + 1);
    const deepest = Math.min(8, depths.reduce((a, b) => Math.max(a, b)));
    const labels = tree.map((node) => asText(node.parent < 0 ? "all on the device" : node.label));
    const figures = tree.map((node) => `${node.time} · ${node.share}`);
    plot(this.chart, [{
      type: "icicle",
      ids: tree.map((_, index) => `n${index}`),
      parents: tree.map((node) => (node.parent < 0 ? "" : `n${node.parent}`)),
      values: tree.map((node) => node.time_ns),
      labels,
      level,
      text: figures,
      textinfo: "label+text",
      textposition: "middle center",
      hoverinfo: "text",
      hovertext: tree.map((node, index) => (node.group < 0 ? `<b>${labels[index]}</b><br>${figures[index]}` : groupLabel(node.group))),
      branchvalues: "total",
      maxdepth: deepest,
      tiling: { orientation: "v", pad: 2 },
      leaf: { opacity: 1 },
      pathbar: { visible: false },
      insidetextfont: { color: colour("text"), size: 12 },
    }], {
      height: 44 * deepest + 12,
      margin: { l: 2, r: 2, t: 2, b: 2 },
      uniformtext: { minsize: 10, mode: "hide" },
    }, {
      plotly_icicleclick: (event) => {
        const { group } = tree[event.points[0].pointNumber];
        if (group >= 0) selectGroup(group);
        return group < 0; // Only a module opens.
      },
    });
  },

  mark() {
    const { tree } = state.program;
    const path = new Set();
    for (let index = tree.findIndex((node) => isSelected(node.group)); index > 0; index = tree[index].parent) path.add(index);
    const fills = new Map(tree.map((node) => [node.bound, colour(node.bound)]));
    const outline = colour("text");
    Plotly.restyle(this.chart, {
      "marker.colors": [tree.map((node) => fills.get(node.bound) + (node.group < 0 ? "4d" : "a6"))],
      "marker.line.color": outline,
      "marker.line.width": [tree.map((_, index) => (path.has(index) ? 2 : 0))],
    });
  },
});
