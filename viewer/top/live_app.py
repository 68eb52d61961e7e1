"""The live view, which shows the newest reading of the cores."""

from collections import deque
from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical, VerticalScroll
from textual.widgets import Static
from textual.widgets.tree import TreeNode

from neuronscope.traces.live.reading import Process, Reading
from neuronscope.traces.units import format_bytes
from neuronscope.viewer.terminal.blocks import plain
from neuronscope.viewer.top.base_app import TopApp
from neuronscope.viewer.top.cores_panel import CoreKey, cores_panel, utilizations, vocabulary_of_reading
from neuronscope.viewer.top.figures_panel import figures_panel
from neuronscope.viewer.top.memory_tree import MemoryNode, TreePath, memory_tree
from neuronscope.viewer.top.operators_panel import operator_rows
from neuronscope.viewer.top.plain_report import NOTHING_RUNNING
from neuronscope.viewer.top.text import fit_to_width, join_lines
from neuronscope.viewer.top.widgets import descendants

HISTORY_READINGS = 120


def _memory_label(node: MemoryNode, *, has_children: bool) -> Text:
    # The sizes line up, although each level is indented by two columns and only a parent has a fold mark.
    name_width = 42 - 2 * len(node.path)
    if not has_children:
        name_width += 2
    return fit_to_width(plain(node.name), name_width) + f"{format_bytes(node.size_bytes):>10}"


class LiveApp(TopApp):
    """An app whose tab 0 shows all processes, and whose other tabs show one each."""

    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (150, "-wide")]  # noqa: RUF012  (Textual declares it so.)
    BINDINGS: ClassVar[list[BindingType]] = [Binding("f", "switch_unit"), Binding("p", "pause")]
    HELP = """\
Keys
  q  quit                       1-9, a, d  choose a process's tab
  p  pause                      f  percent or TFLOP/s
  x  fold or open the tree      Tab, arrows, Enter  move, and fold a node
  /  search operators           s, r  sort by the next column, or reverse

The emulated clock
  Emulating takes longer than the device would, so utilization, rates and
  percentiles are on an emulated clock. It advances by each call's latency,
  plus the real time that the program spends outside the emulator.
  Utilization is device time over that clock, for the last two seconds. So a
  slow data loader, or a tiny launch-bound model, shows as a mostly idle core.

The columns
  The three-letter columns are the shares of that clock for which each compute
  unit, the transfers to memory and the links were busy. An operator's load is
  its share of the clock. Under the ridge, in FLOP/byte, it is memory-bound. ↳
  marks one that is fused into another's kernel. Host CPU and memory are the
  real process's, emulator included.

A stream from neuron-monitor is measured, on the real clock. Esc closes this."""

    def __init__(self, read: Callable[[], Reading | None], period_s: float, when_empty: str = NOTHING_RUNNING) -> None:
        """`read` is called once in each period, and returns None when it has nothing new."""
        super().__init__()
        self._read = read
        self._period_s = period_s
        self._when_empty = when_empty
        self._reading = Reading(origin="measured", problem="Waiting for the first report.")
        self._history: dict[CoreKey, deque[float | None]] = {}
        self._as_flops = False
        self._is_paused = False
        self._texts = {name: Static(id=name) for name in ("title", "core-lines", "figures", "empty", "no-operators")}
        self._drawn_texts: dict[str, Text] = {}
        self._drawn_memory: list[MemoryNode] = []
        self._body = Vertical(id="body")

    def compose(self) -> ComposeResult:
        yield self._texts["title"]
        with self._body:
            yield VerticalScroll(self._texts["core-lines"], id="cores")
            yield self._texts["figures"]
            with Container(id="lower"):
                yield Vertical(Static("Device memory", classes="heading"), self.outline, id="models")
                yield Vertical(
                    Static("Top operators", classes="heading"),
                    self._texts["no-operators"],
                    self.operators,
                    id="working",
                )
        yield self._texts["empty"]
        yield self.tab_bar
        yield Static("q quit  ? help  p pause  f TFLOP/s  x fold  a/d tab  / search  s sort", id="keys")

    def on_mount(self) -> None:
        self.outline.focus()
        self.update_reading()
        self.set_interval(self._period_s, self.update_reading)

    def on_resize(self) -> None:
        self.call_after_refresh(self.show_tab)

    def update_reading(self) -> None:
        reading = self._read()
        if reading is not None and not self._is_paused:
            self.tab = self._tab_in(reading)
            self._reading = reading
            self._extend_history(reading)
        self.show_tab()

    def _tab_in(self, reading: Reading) -> int:
        """Return the tab that the chosen process has in a new reading, or 0 if the process has ended."""
        if self.tab == 0:
            return 0
        chosen_pid = self._reading.processes[self.tab - 1].pid
        for tab, process in enumerate(reading.processes, 1):
            if process.pid == chosen_pid:
                return tab
        return 0

    def _extend_history(self, reading: Reading) -> None:
        """Add each core's utilization to its history, and forget the cores that are gone."""
        history = {}
        for key, share in utilizations(reading).items():
            history[key] = self._history.get(key, deque(maxlen=HISTORY_READINGS))
            history[key].append(share)
        self._history = history

    def show_tab(self) -> None:
        reading = self._reading
        self._show_tab_names()
        self._show_title()
        is_running = bool(reading.instances or reading.problem)
        self._body.display = is_running
        self._set_text("empty", Text("" if is_running else self._when_empty))
        if not is_running:
            return
        processes = reading.processes if self.tab == 0 else [reading.processes[self.tab - 1]]
        core_lines = cores_panel(reading, processes, self._history, self.size.width - 1, as_flops=self._as_flops)
        self._set_text("core-lines", join_lines(core_lines))
        self._set_text("figures", join_lines(figures_panel(reading, processes)))
        self._show_operators(processes)
        self._show_memory(list(memory_tree(reading, processes)))

    def _set_text(self, name: str, text: Text) -> None:
        """Update one of the texts if it has changed. An empty text is hidden."""
        earlier = self._drawn_texts.get(name)
        if earlier == text:
            return
        self._drawn_texts[name] = text
        # Laying the screen out again is most of what a refresh would cost, so only a new height causes it.
        height_changed = not earlier or earlier.plain.count("\n") != text.plain.count("\n")
        self._texts[name].update(text, layout=height_changed)
        self._texts[name].display = bool(text)

    def _show_tab_names(self) -> None:
        names = ["all", *(process.tag for process in self._reading.processes)]
        if names != self.tab_names:
            self.tab_names = names
            self.tab_bar.refresh()

    def _show_title(self) -> None:
        if self._reading.origin == "emulated":
            title = f"neuron-top · emulated {vocabulary_of_reading(self._reading).core}s, on the emulated clock"
        else:
            title = "neuron-top · measured by neuron-monitor"
        if self._is_paused:
            title += " · PAUSED"
        self._set_text("title", Text(title))

    def _show_operators(self, processes: list[Process]) -> None:
        rows = operator_rows(processes)
        if rows:
            why_empty = ""
        elif self._reading.origin != "emulated" or any(process.operators is None for process in processes):
            why_empty = "Unknown: a monitor's stream has no operators."
        else:
            why_empty = "Nothing ran in the last two seconds."
        self._set_text("no-operators", Text(why_empty))
        self.operators.show(rows)

    def _show_memory(self, nodes: list[MemoryNode]) -> None:
        """Build the tree again if it has changed, keeping the cursor and what the user has folded."""
        if nodes == self._drawn_memory:
            return
        self._drawn_memory = nodes
        tree = self.outline
        cursor_line = tree.cursor_line
        was_open = {tree_node.data: tree_node.is_expanded for tree_node in descendants(tree.root)}
        parent_paths = {node.path[:-1] for node in nodes}
        tree.clear()
        tree_nodes: dict[TreePath, TreeNode[TreePath]] = {(): tree.root}
        for node in nodes:
            has_children = node.path in parent_paths
            tree_nodes[node.path] = tree_nodes[node.path[:-1]].add(
                _memory_label(node, has_children=has_children),
                data=node.path,
                expand=was_open.get(node.path, node.starts_open),
                allow_expand=has_children,
            )
        tree.cursor_line = cursor_line

    def action_switch_unit(self) -> None:
        self._as_flops = not self._as_flops
        self.show_tab()

    def action_pause(self) -> None:
        self._is_paused = not self._is_paused
        self.show_tab()
