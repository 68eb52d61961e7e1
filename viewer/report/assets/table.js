const boundChip = (bound) => element("span", "bound", element("i", `dot ${bound ?? "unknown"}`), bound ?? "unknown");
const small = (text) => element("small", "", text ?? "");

const table = {
  pageRows: 25,
  limit: 25,
  sort: { column: 0, sign: -1 },
  // title, class, sort key, and the cell's content
  columns: [
    ["Time", "number", (row) => row.time_ns, (row) => [row.time, small(percent(row.time_ns / state.program.device_ns || 0))]],
    ["Operator", "wide", (row) => row.name, (row) => [row.name + (row.count > 1 ? ` × ${row.count}` : ""), small(fusedWith(row.source_op) && `with ${fusedWith(row.source_op)}`)]],
    ["Module and source", "wide path", (row) => row.module, (row) => [...moduleName(row.module).split(/(?<=\.)/).flatMap((part) => [part, element("wbr")]), small(row.source?.split(/[\\/]/).pop())]],
    ["Shapes", "wide", (row) => row.shapes, (row) => [small(row.shapes?.replace(/(?<=\d,|→) /g, "\u00a0"))]],
    ["Type", "", (row) => row.dtype, (row) => [row.dtype ?? ""]],
    ["FLOPs", "number", (row) => row.flops, (row) => [row.flops_text.replace("FLOP", "").trim()]],
    ["HBM bytes", "number", (row) => row.hbm_bytes, (row) => [row.hbm_text]],
    ["Intensity", "number", (row) => row.intensity, (row) => [row.intensity_text, small(row.ridge_text === "-" ? "" : `ridge ${row.ridge_text}`)]],
    ["Bound and limiter", "", (row) => row.bound, (row) => [row.cause === "overhead" ? "" : boundChip(row.bound), small(row.limiter)]],
  ],

  rows() {
    const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const bound = $("#bound-filter").value;
    const matching = state.ops.filter((op) => {
      const text = `${op.op} ${op.name} ${op.module} ${state.program.groups[op.group].module} ${op.shapes ?? ""} ${op.source ?? ""}`.toLowerCase();
      const hasBound = !bound || ((op.bound ?? "unknown") === bound && op.cause !== "overhead");
      return hasBound && words.every((word) => text.includes(word));
    });
    const rows = $("#fold").checked
      ? [...Map.groupBy(matching, (op) => op.group)].flatMap(([number, members]) => {
          const group = state.program.groups[number];
          // A search for one layer finds that layer, not its whole group.
          if (members.length < group.count) return members.map((op) => ({ ...op, source_op: op }));
          return [{ ...slowestOf(number), ...group, time_ns: group.total_s * 1e9, source_op: slowestOf(number) }];
        })
      : matching.map((op) => ({ ...op, source_op: op }));
    const key = this.columns[this.sort.column][2];
    const collator = new Intl.Collator("en", { numeric: true });
    return rows.sort((first, second) => {
      const [a, b] = [key(first), key(second)];
      if (a === null || b === null) return (a === null) - (b === null); // Unknown is last either way.
      return this.sort.sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
    });
  },

  draw() {
    const headers = this.columns.map(([title, className], column) => {
      const isNumber = className === "number";
      const header = element("th", isNumber ? "number" : "", element("button", "", title));
      if (column === this.sort.column) header.setAttribute("aria-sort", this.sort.sign < 0 ? "descending" : "ascending");
      header.addEventListener("click", () => {
        this.sort = { column, sign: column === this.sort.column ? -this.sort.sign : isNumber ? -1 : 1 };
        this.draw();
        $("#ops th[aria-sort] button").focus({ preventScroll: true });
      });
      return header;
    });
    $("#ops thead").replaceChildren(element("tr", "", ...headers));

    this.all = this.rows();
    $("#ops tbody").replaceChildren(...this.all.slice(0, this.limit).map((row) => {
      const line = element("tr", "", ...this.columns.map(([, className, , cell]) => element("td", className, ...cell(row))));
      line.tabIndex = 0;
      line.addEventListener("click", () => select(row.source_op));
      line.addEventListener("keydown", (event) => event.key === "Enter" && select(row.source_op));
      return line;
    }));
    $("#count").textContent = `${Math.min(this.limit, this.all.length)} of ${this.all.length} rows; FLOPs and bytes are for one operator`;
    $("#more").hidden = this.all.length <= this.limit;
    this.paint();
  },

  isChosen: (row) => (row.count ? isSelected(row.group) : row.source_op === state.selected),

  paint() {
    [...$("#ops tbody").rows].forEach((line, index) => line.classList.toggle("selected", this.isChosen(this.all[index])));
  },

  mark() {
    const position = this.all.findIndex(this.isChosen);
    if (position < this.limit) return this.paint();
    this.limit = position + 1;
    this.draw();
  },

  refilter() {
    this.limit = this.pageRows;
    this.draw();
  },
};
views.push(table);

for (const control of ["#search", "#bound-filter", "#fold"]) $(control).addEventListener("input", () => table.refilter());
$("#more").addEventListener("click", () => {
  table.limit *= 4;
  table.draw();
});
for (const button of document.querySelectorAll("[data-op]")) {
  button.addEventListener("click", () => {
    $("#search").value = button.dataset.op;
    table.refilter();
    $("#operators").scrollIntoView();
  });
}
