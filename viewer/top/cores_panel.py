"""The panel that shows each core's utilization, engines and memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.text import Text

from neuronscope.traces.live.reading import CoreUse, Instance, Process, Reading, core_uses
from neuronscope.traces.schema import LANES
from neuronscope.traces.units import UNKNOWN, format_bytes, format_number, format_share, plural
from neuronscope.traces.vocabulary import GPU, NEURON, Vocabulary, shared_vocabulary, vocabulary_of_kind
from neuronscope.viewer.terminal.blocks import plain, shorten
from neuronscope.viewer.top.text import bar, level_mark
from neuronscope.viewer.wording.labels import MEMORY_COLOURS

MANY_CORES = 5
"""An instance with at least this many cores gets a strip of all of them, and its identical cores share a line."""
_CORES_PER_STRIP = 64
_CORES_PER_STRIP_GROUP = 8
_USUAL_LANES = ("tensor", "vector", "scalar", "dma")

# These widths are in characters, and include the spaces between columns.
_NAME_WIDTH = 8
_FIGURE_WIDTH = 7
_LANE_WIDTH = 4
_MEMORY_WIDTH = 20


class CoreKey(NamedTuple):
    """A key that identifies a core from one reading to the next."""

    instance_name: str | None
    copy: int
    number: int


History = Mapping[CoreKey, Sequence[float | None]]
"""A history holds each core's past utilizations, oldest first."""


@dataclass(frozen=True, slots=True)
class _Core:
    key: CoreKey
    owner: Process | None
    use: CoreUse
    capacity_bytes: int | None

    @property
    def number(self) -> int:
        return self.key.number


@dataclass(frozen=True, slots=True, kw_only=True)
class _Layout:
    """The columns whose widths depend on the screen. A width of 0 leaves the column out."""

    lanes: list[str]
    words: Vocabulary
    bar_width: int
    history_width: int
    memory_bar_width: int
    owner_width: int
    as_flops: bool


def instance_name(instance: Instance) -> str:
    name = instance.name or instance.chip or "unknown instance"
    return f"{name} (copy {instance.copy + 1})" if instance.copy else name


def vocabulary_of_reading(reading: Reading) -> Vocabulary:
    if not reading.instances:
        return NEURON
    return shared_vocabulary(instance.core_kind for instance in reading.instances)


def utilizations(reading: Reading) -> dict[CoreKey, float | None]:
    return {core.key: core.use.utilization for instance in reading.instances for core in _cores_of(instance, reading)}


def cores_panel(
    reading: Reading, processes: Sequence[Process], history: History, width: int, *, as_flops: bool
) -> list[Text]:
    """Return the panel's lines. A core that belongs to a process outside `processes` gets no line."""
    claims = core_uses(processes)
    lines = [] if reading.instances else [_header(_layout([], NEURON, width, as_flops=as_flops))]
    layout = None
    for instance in reading.instances:
        words = vocabulary_of_kind(instance.core_kind)
        if layout is None or layout.words is not words:  # Each kind of core has its own columns.
            lanes = _lanes_to_show([use for _, use in claims.values()], words)
            layout = _layout(lanes, words, width, as_flops=as_flops)
            lines.append(_header(layout))
        cores = _cores_of(instance, reading)
        listed = [core for core in cores if core.owner is None or instance.first_core + core.number in claims]
        lines.append(_instance_line(instance, cores))
        if instance.cores >= MANY_CORES:
            lines.extend(_strips(cores))
            groups = _group_identical_neighbours(listed)
        else:
            groups = [[core] for core in listed]
        lines.extend(_core_line(group, history, layout) for group in groups)
    return lines


def _cores_of(instance: Instance, reading: Reading) -> list[_Core]:
    claims = core_uses(reading.processes)
    unclaimed = None, CoreUse(utilization=0, flops_per_s=0, busy_shares={}, memory_bytes={})
    if reading.problem or not all(process.has_known_cores for process in reading.processes):
        # A core that looks free may belong to a process whose cores are unknown.
        unclaimed = None, CoreUse()
        claims = {core: (owner, use) for core, (owner, use) in claims.items() if _is_in_use(use)}
    held = [claims.get(instance.first_core + number, unclaimed) for number in range(instance.cores)]
    used_bytes = [sum((use.memory_bytes or {}).values()) for _, use in held]
    cores = []
    for number, (owner, use) in enumerate(held):
        key = CoreKey(instance.name, instance.copy, number)
        cores.append(_Core(key, owner, use, instance.capacity_bytes(number, used_bytes)))
    return cores


def _is_in_use(use: CoreUse) -> bool:
    return bool(use.utilization) or any((use.memory_bytes or {}).values())


def _group_identical_neighbours(cores: list[_Core]) -> list[list[_Core]]:
    """Group consecutive cores with the same owner and figures, such as the ranks of one model, or idle cores."""
    groups: list[list[_Core]] = []
    for core in cores:
        if groups and _are_identical_neighbours(groups[-1][-1], core):
            groups[-1].append(core)
        else:
            groups.append([core])
    return groups


def _are_identical_neighbours(first: _Core, second: _Core) -> bool:
    has_same_figures = second.use == first.use and second.capacity_bytes == first.capacity_bytes
    return second.number == first.number + 1 and second.owner is first.owner and has_same_figures


def _lanes_to_show(uses: list[CoreUse], words: Vocabulary) -> list[str]:
    """Return the usual lanes and any others in use, or none if no core reports its engines."""
    reported = [use.busy_shares for use in uses if use.busy_shares is not None]
    if not reported:
        return []
    wanted = set(_USUAL_LANES).union(*reported)
    return [lane for lane in LANES if lane in wanted and lane in words.lanes]


def _layout(lanes: list[str], words: Vocabulary, width: int, *, as_flops: bool) -> _Layout:
    owner_width = 15 if width >= 100 else 0
    spare_width = width - _NAME_WIDTH - _FIGURE_WIDTH - _LANE_WIDTH * len(lanes) - _MEMORY_WIDTH - owner_width
    memory_bar_width = 8 if spare_width > 40 else 0
    # The bar takes two fifths of what is left, and the history takes the rest.
    shared_width = spare_width - memory_bar_width - 2
    bar_width = max(shared_width * 2 // 5, 4)
    return _Layout(
        lanes=lanes,
        words=words,
        bar_width=bar_width,
        history_width=max(shared_width - bar_width, 4),
        memory_bar_width=memory_bar_width,
        owner_width=owner_width,
        as_flops=as_flops,
    )


def _header(layout: _Layout) -> Text:
    figure_title = "TFLOP/s" if layout.as_flops else "Utilization"
    header = ("GPU" if layout.words is GPU else "Core").ljust(_NAME_WIDTH)
    header += figure_title.rjust(layout.bar_width + _FIGURE_WIDTH) + " "
    header += "History".rjust(layout.history_width)
    for lane in layout.lanes:
        header += f" {layout.words.lanes[lane][:3]}"
    header += "Memory".rjust(_MEMORY_WIDTH + layout.memory_bar_width)
    if layout.owner_width:
        header += " Process"
    return Text(header, "dim")


def _instance_line(instance: Instance, cores: list[_Core]) -> Text:
    known = [core.use.utilization for core in cores if core.use.utilization is not None]
    mean = sum(known) / len(known) if cores and len(known) == len(cores) else None
    if instance.cores:
        core = vocabulary_of_kind(instance.core_kind).core
        state = f"{plural(instance.cores, core)}, {format_share(mean)} on average"
    else:
        state = "its cores are unknown"
    return Text.assemble(plain(instance_name(instance), "bold"), (f"  {state}", "dim"))


def _strips(cores: list[_Core]) -> list[Text]:
    """Return lines that show every core at once, as one character each."""
    lines = []
    for first in range(0, len(cores), _CORES_PER_STRIP):
        marks = "".join(level_mark(core.use.utilization) for core in cores[first : first + _CORES_PER_STRIP])
        groups = [marks[at : at + _CORES_PER_STRIP_GROUP] for at in range(0, len(marks), _CORES_PER_STRIP_GROUP)]
        lines.append(Text.assemble(("Each".ljust(_NAME_WIDTH), "dim"), (" ".join(groups), "green")))
    return lines


def _core_line(group: list[_Core], history: History, layout: _Layout) -> Text:
    """Return the line of one core, or of several identical ones."""
    core = group[0]
    name = f"{layout.words.core_tag}{core.number}"
    if len(group) > 1:
        name += f"-{group[-1].number}"
    recent = list(history.get(core.key, ()))[-layout.history_width :]
    sparkline = "".join(level_mark(share) for share in recent)
    line = Text.assemble(
        name.ljust(_NAME_WIDTH),
        _utilization_column(core.use, layout),
        (sparkline.rjust(layout.history_width), "green"),
        _engine_columns(core.use, layout.lanes),
        _memory_column(core.use, core.capacity_bytes, layout.memory_bar_width),
    )
    if layout.owner_width and core.owner:
        line.append(shorten(plain(core.owner.tag), layout.owner_width - 1))
    return line


def _utilization_column(use: CoreUse, layout: _Layout) -> Text:
    if not layout.as_flops:
        figure = format_share(use.utilization)
    elif use.flops_per_s is None:
        figure = UNKNOWN
    else:
        figure = format_number(round(use.flops_per_s / 1e12, 3))
    # A figure that is too long for its column takes the room from the bar.
    figure = f" {figure}".rjust(_FIGURE_WIDTH)
    bar_width = layout.bar_width + _FIGURE_WIDTH - len(figure)
    return bar(use.utilization, bar_width, "green") + f"{figure} "


def _engine_columns(use: CoreUse, lanes: list[str]) -> str:
    if use.busy_shares is None:
        return "?".rjust(_LANE_WIDTH) * len(lanes)
    return "".join(f"{use.busy_shares.get(lane, 0):{_LANE_WIDTH}.0%}" for lane in lanes)


def _memory_column(use: CoreUse, capacity_bytes: int | None, bar_width: int) -> Text:
    used_bytes = None if use.memory_bytes is None else sum(use.memory_bytes.values())
    used_share = used_bytes / capacity_bytes if used_bytes and capacity_bytes else 0
    style = "bold red" if used_share > 1 else ""
    column = Text(f"{format_bytes(used_bytes):>10}/{format_bytes(capacity_bytes):<8} ", style)
    if bar_width:
        column.append(bar(used_share, bar_width - 1, MEMORY_COLOURS["weights"]) + " ")
    return column
