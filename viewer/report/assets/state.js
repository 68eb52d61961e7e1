// The program on show, and the selected operator.

const programs = JSON.parse($("#data").textContent);
// Each view has draw(), for a new program or theme, and may have mark(), for a new selection.
const views = [];
const state = { program: null, ops: [], selected: null };

const decode = (column) => column.codes.map((code) => column.values[code]);
const moduleName = (path) => path || "(top level)";
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1" : (100 * share).toFixed(share < 0.0995 ? 1 : 0)) + "%";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function showProgram(number) {
  state.program = programs[number];
  const columns = Object.entries(state.program.ops).map(([name, column]) => [name, decode(column)]);
  state.ops = columns[0][1].map((_, row) => Object.fromEntries([["row", row], ...columns.map(([name, values]) => [name, values[row]])]));
  state.kernels = Map.groupBy(state.ops, (op) => op.kernel);
  state.selected = null;
  for (const part of document.querySelectorAll("[data-program]")) part.hidden = Number(part.dataset.program) !== number;
  drawAll();
}

function drawAll() {
  for (const view of views) view.draw();
  select(state.selected);
}

function select(op) {
  state.selected = op;
  for (const view of views) view.mark?.();
}

const slowestOf = (group) => state.ops[state.program.groups[group].row];
const isSelected = (group) => state.selected?.group === group;
const fusedWith = (op) => [...new Set(state.kernels.get(op.kernel).filter((other) => other !== op).map((other) => other.name))].join(", ");

function groupLabel(number) {
  const group = state.program.groups[number];
  const share = percent((group.total_s * 1e9) / state.program.device_ns);
  const count = group.count > 1 ? ` × ${group.count}` : "";
  return `<b>${asText(slowestOf(number).name)}${count}</b>: ${group.time}, ${share}<br>${asText(moduleName(group.module))}`;
}

function timeAxis() {
  const end = state.program.device_ns;
  const [unit, ns] = end >= 2e9 ? ["s", 1e9] : end >= 2e6 ? ["ms", 1e6] : ["µs", 1e3];
  return { ns, settings: axis({ ticksuffix: ` ${unit}`, range: [0, end / ns], minallowed: 0, maxallowed: end / ns, exponentformat: "none" }) };
}

document.addEventListener("theme", drawAll);
matchMedia("(max-width: 639px)").addEventListener("change", drawAll);
for (const choice of document.querySelectorAll("[name=program]")) {
  choice.addEventListener("change", () => showProgram(Number(choice.value)));
}
