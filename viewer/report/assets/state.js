// The program on show, and the selected operator.

const programs = JSON.parse($("#data").textContent);
// Each view has draw(), for a new program or theme, and may have mark(), for a new selection.
const views = [];
// With `isWholeGroup`, the selected operator stands for all that are like it.
const state = { program: null, ops: [], selected: null, isWholeGroup: false };

const decode = (column) => column.codes.map((code) => column.values[code]);
const moduleName = (path) => path || "(top level)";
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1" : (100 * share).toFixed(share < 0.0995 ? 1 : 0)) + "%";
const dot = (name) => element("i", `dot ${name.replaceAll(" ", "-")}`);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// Each entry has the `name` of its colour and a `label`, and may have a `figure` and a `remark`.
function showLegend(list, entries) {
  list.replaceChildren(...entries.map(({ name, label, figure, remark }) =>
    element("li", "", dot(name), label, " ", element("b", "", figure ?? ""), " ", element("span", "muted", remark ?? "")),
  ));
}

// Return the stage that a section's menu chooses, or null for its first entry.
const chosenStage = (menu) => (menu.value === "" ? null : Number(menu.value));

function showProgram(number) {
  state.program = programs[number];
  const columns = Object.entries(state.program.ops).map(([name, column]) => [name, decode(column)]);
  state.ops = columns[0][1].map((_, row) => Object.fromEntries([["row", row], ...columns.map(([name, values]) => [name, values[row]])]));
  state.kernels = groupBy(state.ops, (op) => op.kernel);
  state.members = groupBy(state.ops, (op) => op.group);
  state.selected = null;
  for (const part of document.querySelectorAll("[data-program]")) part.hidden = Number(part.dataset.program) !== number;
  const { stages } = state.program;
  for (const menu of document.querySelectorAll("select.stage")) {
    menu.replaceChildren(menu.options[0], ...Array.from({ length: stages }, (_, stage) => new Option(`Stage ${stage}`, stage)));
    menu.value = "";
    menu.hidden = stages < 2;
  }
  drawAll();
}

function drawAll() {
  for (const view of views) view.draw();
  select(state.selected, state.isWholeGroup);
}

function select(op, isWholeGroup = false) {
  state.selected = op;
  state.isWholeGroup = isWholeGroup;
  for (const view of views) view.mark?.();
}

const slowestOf = (group) => state.ops[state.program.groups[group].row];
const selectGroup = (group) => select(slowestOf(group), true);
const isSelected = (group) => state.selected?.group === group;

// Say whose kernel an operator rides in, or which others ride in its own.
function fusionOf(op) {
  if (op.fusion) return op.fusion;
  const others = new Set(state.kernels.get(op.kernel).filter((other) => other !== op).map((other) => other.name));
  return others.size ? `with ${[...others].join(", ")}` : "";
}

function groupLabel(number) {
  const group = state.program.groups[number];
  const op = slowestOf(number);
  const count = group.count > 1 ? ` × ${group.count}` : "";
  const lines = [`<b>${asText(op.name)}${count}</b>: ${group.time}, ${asText(group.share)}`, asText(moduleName(group.module))];
  if (op.fusion) lines.push(asText(op.fusion));
  return lines.join("<br>");
}

function timeAxis() {
  const end = state.program.device_ns;
  const [unit, ns] = end >= 2e9 ? ["s", 1e9] : end >= 2e6 ? ["ms", 1e6] : ["µs", 1e3];
  return { ns, settings: axis({ ticksuffix: ` ${unit}`, range: [0, end / ns], minallowed: 0, maxallowed: end / ns, exponentformat: "none" }) };
}

document.addEventListener("theme", () => keepingZoom(drawAll));
matchMedia("(max-width: 639px)").addEventListener("change", () => keepingZoom(drawAll));
for (const choice of document.querySelectorAll("[name=program]")) {
  choice.addEventListener("change", () => showProgram(Number(choice.value)));
}
