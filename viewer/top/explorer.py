"""A saved trace in the terminal: the report, for someone on SSH."""

from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.widgets import ContentSwitcher, Static

from neuronscope.profiler.analysis.modules import module_tree
from neuronscope.profiler.analysis.tables import Analysis, records_of
from neuronscope.traces.units import format_bytes, format_flops, format_number, format_seconds, format_share
from neuronscope.viewer.terminal.blocks import MAX_WIDTH, fitted_table, plain, shorten
from neuronscope.viewer.terminal.summary import summary_of
from neuronscope.viewer.top import plots
from neuronscope.viewer.top.panels import bar
from neuronscope.viewer.top.rows import Cells, Row
from neuronscope.viewer.top.widgets import Drawing, TopApp, lines
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording import summary as wording

_KEYS = {
    "summary": "↑/↓ scroll",
    "modules": "↑/↓ move  Enter fold  x fold all",
    "ops": "↑/↓ move  / search  s sort  r reverse",
    "roofline": "",
    "timeline": "+/- zoom  ←/→ pan  0 all",
    "memory": "",
}
_LEAST_WINDOW_NS = 200


class Explorer(TopApp):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("plus,equals_sign", "zoom(0.5)"),
        Binding("minus", "zoom(2)"),
        Binding("0", "zoom(1e18)"),
        Binding("left", "pan(-0.2)"),
        Binding("right", "pan(0.2)"),
        Binding("n", "next_program"),
    ]
    HELP = """\
Keys
  q  quit                       1-6, a, d  choose a page
  x  fold or open the tree      Enter  fold a module
  /  search operators           s, r  sort by the next column, or reverse
  +, -, 0  zoom the timeline    left, right  pan it
  n  the next program, where the trace has several

Reading it
  Intensity is a kernel's FLOPs for each byte of HBM traffic. Under the ridge
  it is memory-bound, and only moving fewer bytes helps. The limiter is what
  in fact set its time. Like operators in repeated layers share a row.

Emulated times are estimates, and each operator's is inferred. Esc closes this."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__()
        self._analysis, self._program = analysis, analysis.main
        self.tab_names = list(_KEYS)
        self.window_ns = 0.0, float(self._program.record.device_ns)
        self._title, self._summary, self._detail, self._keys = (
            Static(id="title"),
            Static(),
            Static(id="detail"),
            Static(id="keys"),
        )
        self._pages = ContentSwitcher(initial="summary")

    def compose(self) -> ComposeResult:
        yield self._title
        with self._pages:
            yield VerticalScroll(self._summary, id="summary")
            yield Vertical(self.outline, id="modules")
            yield Vertical(self.operators, self._detail, id="ops")
            yield Drawing(lambda width, height: lines(plots.roofline(self._program, width, height)), id="roofline")
            yield Drawing(
                lambda width, height: lines(plots.timeline(self._program, *self.window_ns, width, height)),
                id="timeline",
            )
            yield Drawing(self._draw_memory, id="memory")
        yield self.tab_bar
        yield self._keys

    def on_mount(self) -> None:
        self._show_program()

    def on_resize(self) -> None:
        self.call_after_refresh(self._show_summary)

    def _show_summary(self) -> None:
        self._summary.update(
            summary_of(self._analysis, self._program, min(self.size.width - 1, MAX_WIDTH), textured=self.no_color)
        )

    def _show_program(self) -> None:
        program = self._program
        self._title.update(
            lines([plain(f"{program.record.name} on {program.record.hardware.instance} · {program.origin}")])
        )
        self.window_ns = 0.0, float(program.record.device_ns)
        self._show_summary()
        self._show_modules()
        self._groups = records_of(program.groups)
        self.operators.show([self._row(number) for number in range(len(self._groups))])
        self.show_tab()

    def _show_modules(self) -> None:
        tree, device_ns = module_tree(self._program.ops), max(self._program.record.device_ns, 1)
        self.outline.clear()
        children = {
            parent: records_of(rows.reset_index())
            for parent, rows in tree.sort_values("time_ns", ascending=False).groupby("parent")
        }
        waiting = [(0, self.outline.root, 0)]
        for number, parent, depth in waiting:
            for node in children.get(number, ()):
                is_leaf, share = node["group"] >= 0, node["time_ns"] / device_ns
                name = (
                    labels.short_op(node["label"])
                    if is_leaf
                    else node["label"] + f" × {node['copies']}" * (node["copies"] > 1)
                )
                label = shorten(plain(name, "" if is_leaf else "bold"), width := max(42 - 2 * depth, 12) + 2 * is_leaf)
                label.pad_right(width - len(label))
                label = Text().join(
                    [
                        label,
                        Text(f"{format_seconds(node['time_ns'] / 1e9):>9}{format_share(share):>7} "),
                        bar(share, 16, labels.CAUSE_COLOURS[node["cause"]]),
                    ]
                )
                waiting.append(
                    (node["index"], parent.add(label, expand=share > 0.2, allow_expand=not is_leaf), depth + 1)
                )

    def _row(self, number: int) -> Row:
        group = self._groups[number]
        bound = labels.describe_bound(group["bound"], group["limiter"])
        limiter = labels.describe_limiter(group["limiter"])
        cells: Cells = {
            "Time": (group["total_s"], format_seconds(group["total_s"])),
            "Operator": (group["op"], shorten(plain(labels.counted_op(group["op"], group["count"])), 18)),
            "Module": (group["module"], plain(group["module"] or "(top level)")),
            "Bound": (bound, Text(bound, labels.CAUSE_COLOURS.get(bound, "yellow"))),
            "Intensity": (
                group["intensity"],
                labels.describe_intensity(group["intensity"], group["ridge"], group["bound"]),
            ),
            "Ridge": (group["ridge"], "-" if group["ridge"] is None else format_number(group["ridge"])),
            "Limiter": (limiter, Text(limiter, labels.CAUSE_COLOURS[group["cause"]])),
            "FLOPs": (group["flops"], format_flops(group["flops"])),
            "HBM bytes": (group["hbm_bytes"], format_bytes(group["hbm_bytes"])),
        }
        return Row(number, cells)

    def on_operator_table_changed(self) -> None:
        row = self.operators.current
        if row is None or not isinstance(row.key, int):
            return self._detail.update("")
        group, ops = self._groups[row.key], self._program.ops
        fused = ops.loc[(ops["kernel"] == group["kernel"]) & (ops["row"] != group["row"]), "op"]
        work = (
            f"{format_flops(group['flops'])} and {format_bytes(group['hbm_bytes'])} of traffic, in "
            f"{format_seconds(group['time_s'])}"
        )
        facts = {
            "Each": work,
            "Shapes": group["shapes"],
            "Fused with": ", ".join(dict.fromkeys(map(labels.short_op, fused))),
            "Source": group["source"],
        }
        return self._detail.update(
            Group(
                Text.assemble(plain(group["op"], "bold"), plain(f"  {group['module']}")),
                Text(
                    wording.explain_bound(
                        group, is_fused=not fused.empty, is_measured=self._program.origin == "measured"
                    )
                ),
                *(Text().join([Text(f"{name}: ", "dim"), plain(value)]) for name, value in facts.items() if value),
            )
        )

    def _draw_memory(self, width: int, height: int) -> RenderableType:
        program, each = self._program, max(height // 3, 5)
        if program.record.measured:
            return Text("Unknown: the file does not record memory.")
        curves = [line for space in ("hbm", "sbuf") for line in plots.memory(program, space, width, each)]
        rows = [
            {
                "At the peak": format_bytes(row["size_bytes"]),
                "Kind": Text(row["kind"]),
                "Owner": plain(row["owner"] or row["name"]),
            }
            for row in records_of(program.peak_groups.head(max(height - len(curves) - 2, 1)))
        ]
        return Group(lines(curves), fitted_table(rows, width, shrink="Owner"))

    def show_tab(self) -> None:
        page = self._pages.current = self.tab_names[self.tab]
        more = "n next program" if len(self._analysis.programs) > 1 else ""
        self._keys.update("  ".join(filter(None, ("q quit  ? help  a/d page", _KEYS[page], more))))
        widget = self._pages.get_child_by_id(page)
        widget.refresh()
        self.set_focus({"summary": widget, "modules": self.outline, "ops": self.operators.table}.get(page))

    def action_search(self) -> None:
        self.action_pick_tab(self.tab_names.index("ops"))
        super().action_search()

    def action_next_program(self) -> None:
        programs = self._analysis.by_time
        self._program = programs[(programs.index(self._program) + 1) % len(programs)]
        self._show_program()

    def _move_window(self, middle_ns: float, length_ns: float) -> None:
        device_ns = self._program.record.device_ns
        length_ns = min(max(length_ns, _LEAST_WINDOW_NS), device_ns)
        start_ns = min(max(middle_ns - length_ns / 2, 0), device_ns - length_ns)
        self.window_ns = start_ns, start_ns + length_ns
        self._pages.get_child_by_id("timeline").refresh()

    def action_zoom(self, factor: float) -> None:
        start_ns, end_ns = self.window_ns
        self._move_window((start_ns + end_ns) / 2, (end_ns - start_ns) * factor)

    def action_pan(self, share: float) -> None:
        start_ns, end_ns = self.window_ns
        self._move_window((start_ns + end_ns) / 2 + share * (end_ns - start_ns), end_ns - start_ns)
