const small = (text) => element("small", "", text ?? "");
const breakableAtDots = (path) => path.replaceAll(".", ".\n").split("\n").flatMap((part) => [part, element("wbr")]);

function operatorCell(row) {
  const remarks = [row.step_part, fusionOf(row.source_op)].filter(Boolean);
  return [row.name + (row.count > 1 ? ` × ${row.count}` : ""), small(remarks.join(" · "))];
}

// The next column has the operator's type, so only a tensor of another type keeps its own. A shape stays on one line.
function briefShapes({ shapes, dtype }) {
  const untyped = (shapes ?? "").replace(/(\w+)\[/g, (typed, type) => (type === dtype ? "[" : typed));
  return untyped.replace(/(\d,|→) /g, "$1\u00a0");
}

function boundCell(row) {
  const bound = element("span", "bound", dot(row.verdict), row.bound_text);
  return [bound, small(row.limiter === row.bound_text ? "" : row.limiter)];
}

const table = {
  pageRows: 25,
  limit: 25,
  sort: { column: 0, sign: -1 },
  // title, class, sort key, and the cell's content
  columns: [
    ["Time", "number", (row) => row.time_ns, (row) => [row.time, small(row.share)]],
    ["Operator", "wide", (row) => row.name, operatorCell],
    ["Module and source", "wide path", (row) => row.module, (row) => [...breakableAtDots(moduleName(row.module)), small(row.source?.split(/[\\/]/).pop())]],
    ["Shapes", "wide", (row) => row.shapes, (row) => [small(briefShapes(row))]],
    ["Type", "", (row) => row.dtype, (row) => [row.dtype ?? ""]],
    ["FLOPs", "number", (row) => row.flops, (row) => [row.flops_text, small(row.roof_text)]],
    ["Traffic", "number", (row) => row.hbm_bytes, (row) => [row.hbm_text]],
    ["Intensity", "number", (row) => row.intensity, (row) => [row.intensity_text, small(row.ridge_text === "-" ? "" : `ridge ${row.ridge_text}`)]],
    ["Bound and limiter", "", (row) => row.bound, boundCell],
  ],

  rows() {
    const isFound = searchFor($("#search").value);
    const bound = $("#bound-filter").value;
    const stage = chosenStage($("#table-stage"));
    const matching = state.ops.filter((op) => isFound(op) && (!bound || op.verdict === bound));
    const single = (ops) => ops.filter((op) => stage === null || op.stage === stage).map((op) => ({ ...op, source_op: op }));
    const folded = ([number, members]) => {
      // A search for one layer finds that layer, not its whole group.
      if (members.length < state.members.get(number).length) return single(members);
      const group = stage === null ? state.program.groups[number] : state.program.stage_groups[stage][number];
      return group ? [{ ...state.ops[group.row], ...group, time_ns: group.total_s * 1e9, source_op: state.ops[group.row] }] : [];
    };
    const rows = $("#fold").checked ? [...groupBy(matching, (op) => op.group)].flatMap(folded) : single(matching);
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
      const choose = () => {
        select(row.source_op, row.count > 1);
        this.keepInSight(line);
      };
      line.addEventListener("click", choose);
      line.addEventListener("keydown", (event) => event.key === "Enter" && choose());
      line.addEventListener("focus", () => line.matches(":focus-visible") && this.keepInSight(line));
      return line;
    }));
    $("#count").textContent = `${Math.min(this.limit, this.all.length)} of ${this.all.length} rows; FLOPs and bytes are for one operator`;
    $("#more").hidden = this.all.length <= this.limit;
    this.paint();
  },

  // Scroll a row out from under the detail panel, or the table's header.
  keepInSight(line) {
    const { top, bottom } = line.getBoundingClientRect();
    const ceiling = $("#ops thead").getBoundingClientRect().bottom;
    const floor = innerHeight - $("#detail").offsetHeight - 8;
    if (bottom > floor) scrollBy(0, bottom - floor);
    else if (top < ceiling) scrollBy(0, top - ceiling);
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

for (const control of ["#search", "#bound-filter", "#table-stage", "#fold"]) $(control).addEventListener("input", () => table.refilter());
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
