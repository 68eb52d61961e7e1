"""The content of the explorer's pages of modules, operators and memory."""

from collections import deque
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from textual.widgets import Tree

from neuronscope.profiler.analysis.modules import module_tree
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.records import records_of
from neuronscope.traces.units import NS_PER_S, format_bytes, format_seconds, format_share
from neuronscope.traces.vocabulary import Vocabulary, vocabulary_of
from neuronscope.viewer.terminal.blocks import fitted_table, plain
from neuronscope.viewer.top.plots.memory import draw_memory
from neuronscope.viewer.top.rows import Cell, Row, bound_cell, operator_cell, roofline_cells, work_cells
from neuronscope.viewer.top.text import bar, fit_to_width, join_lines
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording.operators import describe_fusion, describe_own_time, detail_rows, explain_bound

_BAR_COLOUR = labels.LIMITER_COLOURS["overhead"]
"""A module has operators of many bounds and limiters, so its bar is a neutral grey."""
_OPEN_ABOVE_SHARE = 0.2
"""A module starts open if it takes more than this share of all operators' time."""


def fill_module_tree(tree: Tree[Any], program: ProgramTables) -> None:
    """Replace the tree's nodes with the program's modules and their operators, slowest first."""
    slowest_first = module_tree(program.ops).sort_values("time_ns", ascending=False)
    children = {parent: records_of(rows.reset_index()) for parent, rows in slowest_first.groupby("parent")}
    tree.clear()
    waiting = deque([(0, tree.root, 0)])
    while waiting:
        index, node, depth = waiting.popleft()
        for child in children.get(index, ()):
            time_s = child["time_ns"] / NS_PER_S
            is_open = time_s > _OPEN_ABOVE_SHARE * program.work_s
            is_operator = child["group"] >= 0
            label = _module_label(child, program.share_of_rows(time_s), depth, is_operator=is_operator)
            child_node = node.add(label, expand=is_open, allow_expand=not is_operator)
            waiting.append((child["index"], child_node, depth + 1))


def _module_label(entry: dict[str, Any], share: float, depth: int, *, is_operator: bool) -> Text:
    # The figures line up, although each level is indented by two columns and only a module has a fold mark.
    name_width = max(42 - 2 * depth, 12)
    if is_operator:
        name = plain(labels.short_op(entry["label"]))
        name_width += 2
    elif entry["copies"] > 1:
        name = plain(f"{entry['label']} × {entry['copies']}", "bold")
    else:
        name = plain(entry["label"], "bold")
    return Text.assemble(
        fit_to_width(name, name_width),
        f"{format_seconds(entry['time_ns'] / NS_PER_S):>9}{format_share(share):>7} ",
        bar(share, 16, _BAR_COLOUR),
    )


def operator_row(index: int, group: dict[str, Any], words: Vocabulary) -> Row:
    """Return the table's row for a group of like operators. The row's key is `index`."""
    limiter = labels.describe_limiter(group["limiter"], words)
    cells = {
        "Time": Cell(group["total_s"], format_seconds(group["total_s"])),
        "Operator": operator_cell(group),
        "Module": Cell(group["module"], plain(group["module"] or "(top level)")),
        "Bound": bound_cell(labels.describe_bound(group["bound"], group["limiter"])),
        **roofline_cells(group),
        "Limiter": Cell(limiter, Text(limiter, labels.limiter_colour(group["limiter"]))),
        **work_cells(group),
    }
    return Row(key=index, cells=cells)


def operator_detail(program: ProgramTables, group: dict[str, Any]) -> Group:
    """Return the explanation that is shown under the table, for the row at the cursor."""
    ops = program.ops
    riders = ops.loc[(ops["kernel"] == group["kernel"]) & (ops["row"] != group["row"]), "op"]
    busy_s = (program.lane_busy_ns.loc[group["row"]] / NS_PER_S).to_dict()
    facts = detail_rows(group, program.record, busy_s)
    facts["Time"] = describe_own_time(group, vocabulary_of(program.record), busy_s)
    if group["count"] > 1:
        facts["Time"] += f"; the slowest of {group['count']}"
    runs = program.first_runs["runs"].get(group["kernel"], 1)
    if runs > 1:
        facts["Time"] += f"; all figures cover {runs} runs with these shapes"
    if not group["fused_into"]:
        facts["Fused with"] = ", ".join(dict.fromkeys(labels.short_op(op) for op in riders))
    facts |= {"Shapes": group["shapes"], "Source": group["source"]}
    title = Text("  ").join(
        [plain(group["op"], "bold"), plain(group["module"]), plain(describe_fusion(group) or "", "dim")]
    )
    lines = [title, plain(explain_bound(group, program.record))]
    for name, value in facts.items():
        if value:
            lines.append(Text.assemble((f"{name}: ", "dim"), plain(value)))
    return Group(*lines)


def memory_page(program: ProgramTables, width: int, height: int) -> RenderableType:
    """Return the curves of HBM and SBUF, and as many of the largest buffers as fit under them."""
    if program.record.measured and program.buffers.empty:
        return Text("Unknown: the file does not record memory.")
    curve_height = max(height // 3, 5)
    curves = draw_memory(program, "hbm", width, curve_height) + draw_memory(program, "sbuf", width, curve_height)
    row_count = max(height - len(curves) - 2, 1)
    rows = [
        {
            "At the peak": format_bytes(row["size_bytes"]),
            "Kind": Text(row["kind"]),
            "Owner": plain(row["owner"] or row["name"]),
        }
        for row in records_of(program.peak_groups.head(row_count))
    ]
    return Group(join_lines(curves), fitted_table(rows, width, shrink="Owner"))
