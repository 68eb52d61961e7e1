"""The live view."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical, VerticalScroll
from textual.widgets import Static

from neuronscope.traces.live.reading import Process, Reading
from neuronscope.traces.units import format_bytes
from neuronscope.viewer.terminal.blocks import plain, shorten
from neuronscope.viewer.top import panels
from neuronscope.viewer.top.widgets import TopApp, lines

HISTORY_READINGS = 120
_Branch = tuple[tuple[Any, ...], str, int | None]
"""A node of the memory tree: its path, its name and its bytes."""


def memory_tree(reading: Reading, processes: list[Process]) -> Iterator[_Branch]:
    """Device, core, model and kind, each parent before its children."""
    for instance in reading.instances:
        prefix = f"{panels.instance_name(instance)} " if len(reading.instances) > 1 else ""
        devices: dict[int, dict[int, list[tuple[Process, int]]]] = defaultdict(lambda: defaultdict(list))
        for process in processes:
            for core, use in process.cores.items():
                if 0 <= (own := core - instance.first_core) < instance.cores and any((use.memory_bytes or {}).values()):
                    devices[own // (instance.cores_per_chip or instance.cores)][own].append(
                        (process, sum((use.memory_bytes or {}).values()))
                    )
        for device, cores in sorted(devices.items()):
            path: tuple[Any, ...] = ((instance.name, instance.copy, device),)
            yield path, f"{prefix}ND {device}", sum(size for users in cores.values() for _, size in users)
            for core, users in sorted(cores.items()):
                yield (*path, core), f"NC {core}", sum(size for _, size in users)
                for process, model in ((user, model) for user, _ in users for model in user.models):
                    if (kinds := model.memory_bytes.get(instance.first_core + core)) is not None:
                        place = (*path, core, (process.pid, model.model_id))
                        yield place, f"{model.name} {model.model_id or ''}", sum(kinds.values()) if kinds else None
                        yield from (
                            ((*place, kind), kind.replace("_", " "), size) for kind, size in kinds.items() if size
                        )


class LiveApp(TopApp):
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
  Ten, Vec, Sca, GpS, DMA and Lin are the shares of that clock for which each
  engine, DMA and the links were busy. An operator's load is its share of the
  clock. Under the ridge, in FLOP/byte, it is memory-bound. Host CPU and
  memory are the real process's, emulator included.

A stream from neuron-monitor is measured, on the real clock. Esc closes this."""

    def __init__(
        self, read: Callable[[], Reading | None], period_s: float, when_empty: str = panels.NOTHING_RUNNING
    ) -> None:
        """`read` gives None when it has nothing new."""
        super().__init__()
        self._read, self._period_s, self._when_empty = read, period_s, when_empty
        self._reading = Reading(origin="measured", problem="Waiting for the first report.")
        self._history: dict[tuple[str | None, int, int], deque[float | None]] = {}
        self._branches: list[_Branch] = []
        self._as_flops = self._is_paused = False
        self._texts = {name: Static(id=name) for name in ("title", "core-lines", "figures", "empty", "no-operators")}
        self._drawn: dict[str, Text] = {}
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
            pids = [None, *(process.pid for process in self._reading.processes)]
            chosen, self._reading = pids[self.tab], reading
            self.tab = next(
                (number for number, process in enumerate(reading.processes, 1) if self.tab and process.pid == chosen), 0
            )
            shares = panels.utilizations(reading)
            self._history = {key: self._history.get(key, deque(maxlen=HISTORY_READINGS)) for key in shares}
            for key, share in shares.items():
                self._history[key].append(share)
        self.show_tab()

    def _set(self, name: str, text: Text) -> None:
        earlier = self._drawn.get(name)
        if earlier != text:
            self._drawn[name] = text
            # Laying the screen out again is most of what a refresh would cost.
            self._texts[name].update(text, layout=not earlier or earlier.plain.count("\n") != text.plain.count("\n"))
            self._texts[name].display = bool(text)

    def show_tab(self) -> None:
        reading = self._reading
        processes = reading.processes[self.tab - 1 : self.tab] if self.tab else reading.processes
        names = ["all", *(process.tag for process in reading.processes)]
        if names != self.tab_names:
            self.tab_names = names
            self.tab_bar.refresh()
        clock = (
            "emulated cores, on the emulated clock" if reading.origin == "emulated" else "measured by neuron-monitor"
        )
        self._set("title", Text(f"neuron-top · {clock}" + " · PAUSED" * self._is_paused))
        self._body.display = is_running = bool(reading.instances or reading.problem)
        self._set("empty", Text("" if is_running else self._when_empty))
        if not is_running:
            return
        self._set(
            "core-lines",
            lines(panels.cores_panel(reading, processes, self._history, self.size.width - 1, as_flops=self._as_flops)),
        )
        self._set("figures", lines(panels.figures_panel(reading, processes)))
        rows = panels.operator_rows(processes)
        is_unknown = reading.origin != "emulated" or any(process.operators is None for process in processes)
        self._set(
            "no-operators",
            Text(
                ""
                if rows
                else "Unknown: a monitor's stream has no operators."
                if is_unknown
                else "Nothing ran in the last two seconds."
            ),
        )
        self.operators.show(rows)
        self._show_tree(list(memory_tree(reading, processes)))

    def _show_tree(self, branches: list[_Branch]) -> None:
        if branches == self._branches:
            return
        self._branches, tree = branches, self.outline
        earlier, cursor = list(tree.root.children), tree.cursor_line
        for node in earlier:
            earlier.extend(node.children)
        was_open = {node.data: node.is_expanded for node in earlier}
        tree.clear()
        nodes, parents = {(): tree.root}, {path[:-1] for path, _, _ in branches}
        for path, name, size_bytes in branches:
            label = shorten(plain(name), width := 42 - 2 * len(path) + 2 * (path not in parents))
            label.pad_right(width - len(label))
            label.append(f"{format_bytes(size_bytes):>10}")
            is_open = was_open.get(path, len(path) < 3)
            nodes[path] = nodes[path[:-1]].add(label, path, expand=is_open, allow_expand=path in parents)
        tree.cursor_line = cursor

    def action_switch_unit(self) -> None:
        self._as_flops = not self._as_flops
        self.show_tab()

    def action_pause(self) -> None:
        self._is_paused = not self._is_paused
        self.show_tab()
