"""The explorer, which shows a saved trace in the terminal. It stands in for the HTML report over SSH."""

from typing import Any, ClassVar

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.widgets import ContentSwitcher, Static

from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.traces.vocabulary import vocabulary_of
from neuronscope.viewer.terminal.blocks import MAX_WIDTH, plain
from neuronscope.viewer.terminal.summary import render_summary
from neuronscope.viewer.top.base_app import TopApp
from neuronscope.viewer.top.pages import fill_module_tree, memory_page, operator_detail, operator_row
from neuronscope.viewer.top.plots.roofline import draw_roofline
from neuronscope.viewer.top.plots.timeline import draw_timeline
from neuronscope.viewer.top.text import join_lines
from neuronscope.viewer.top.widgets import Drawing
from neuronscope.viewer.wording.summary import explain_shares

_KEYS_BY_PAGE = {
    "summary": "↑/↓ scroll",
    "modules": "↑/↓ move  Enter fold  x fold all",
    "ops": "↑/↓ move  / search  s sort  r reverse",
    "roofline": "",
    "timeline": "+/- zoom  ←/→ pan  0 all",
    "memory": "",
}
_LEAST_WINDOW_NS = 200


class Explorer(TopApp):
    """An app with one page for each part of the report."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("plus,equals_sign", "zoom(0.5)"),
        Binding("minus", "zoom(2)"),
        Binding("0", "zoom(1e18)"),  # The window never grows past the whole execution.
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
  Intensity is an operator's FLOPs over its bytes of memory traffic. Under
  its ridge it is memory-bound. The limiter is the hardware that in fact
  set its time. ↳ marks an operator that is fused into another's kernel.
  Like operators in repeated layers share a row.

Emulated times are estimates, and each operator's is inferred. Esc closes this."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__()
        self._analysis = analysis
        self._program = analysis.main
        self._groups: list[dict[str, Any]] = []
        self.tab_names = list(_KEYS_BY_PAGE)
        self.window_ns = 0.0, float(self._program.record.device_ns)
        """The timeline shows the time from this start to this end."""
        self._title = Static(id="title")
        self._summary = Static()
        self._detail = Static(id="detail")
        self._shares = Static()
        self._keys = Static(id="keys")
        self._pages = ContentSwitcher(initial="summary")

    def compose(self) -> ComposeResult:
        yield self._title
        with self._pages:
            yield VerticalScroll(self._summary, id="summary")
            yield Vertical(self.outline, self._shares, id="modules")
            yield Vertical(self.operators, self._detail, id="ops")
            yield Drawing(self._draw_roofline, id="roofline")
            yield Drawing(self._draw_timeline, id="timeline")
            yield Drawing(self._draw_memory, id="memory")
        yield self.tab_bar
        yield self._keys

    def on_mount(self) -> None:
        self._show_program()

    def on_resize(self) -> None:
        self.call_after_refresh(self._show_summary)

    def on_operator_table_changed(self) -> None:
        row = self.operators.current
        if row is not None and isinstance(row.key, int):
            self._detail.update(operator_detail(self._program, self._groups[row.key]))
        else:
            self._detail.update("")

    def _draw_roofline(self, width: int, height: int) -> RenderableType:
        return join_lines(draw_roofline(self._program, width, height))

    def _draw_timeline(self, width: int, height: int) -> RenderableType:
        start_ns, end_ns = self.window_ns
        return join_lines(draw_timeline(self._program, start_ns, end_ns, width, height))

    def _draw_memory(self, width: int, height: int) -> RenderableType:
        return memory_page(self._program, width, height)

    def _show_summary(self) -> None:
        width = min(self.size.width - 1, MAX_WIDTH)
        self._summary.update(render_summary(self._analysis, self._program, width, textured=self.no_color))

    def _show_program(self) -> None:
        program = self._program
        title = f"{program.record.name} on {program.record.hardware.instance} · {program.origin}"
        self._title.update(join_lines([plain(title)]))
        self.window_ns = 0.0, float(program.record.device_ns)
        self._show_summary()
        fill_module_tree(self.outline, program)
        self._shares.update(plain(explain_shares(program), "dim"))
        self._groups = records_of(program.groups)
        self.operators.show(
            [
                operator_row(index, group, vocabulary_of(self._program.record))
                for index, group in enumerate(self._groups)
            ]
        )
        self.show_tab()

    def show_tab(self) -> None:
        page = self.tab_names[self.tab]
        self._pages.current = page
        self._keys.update(self._key_hints(page))
        widget = self._pages.get_child_by_id(page)
        widget.refresh()
        # On a plot's page nothing has the focus, so that the arrow keys reach the app.
        focus_by_page = {"summary": widget, "modules": self.outline, "ops": self.operators.table}
        self.set_focus(focus_by_page.get(page))

    def _key_hints(self, page: str) -> str:
        hints = ["q quit  ? help  a/d page"]
        if _KEYS_BY_PAGE[page]:
            hints.append(_KEYS_BY_PAGE[page])
        if len(self._analysis.programs) > 1:
            hints.append("n next program")
        return "  ".join(hints)

    def action_search(self) -> None:
        self.action_pick_tab(self.tab_names.index("ops"))
        super().action_search()

    def action_next_program(self) -> None:
        programs = self._analysis.by_time
        self._program = programs[(programs.index(self._program) + 1) % len(programs)]
        self._show_program()

    def _move_window(self, middle_ns: float, length_ns: float) -> None:
        """Centre the timeline's window on a time, as nearly as the ends of the execution allow."""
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
