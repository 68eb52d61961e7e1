"""A reading as text: the same pieces serve the live screen and the plain table."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from rich.console import Group
from rich.text import Text

from neuronscope.traces.live.reading import CoreUse, Instance, Process, Reading, added, core_uses
from neuronscope.traces.units import UNKNOWN, format_bytes, format_number, format_seconds, format_share, plural
from neuronscope.viewer.terminal.blocks import fitted_table, plain, shorten
from neuronscope.viewer.top.rows import Cells, Row
from neuronscope.viewer.wording.labels import (
    CAUSE_COLOURS,
    LANE_NAMES,
    counted_op,
    describe_intensity,
    describe_unmodelled,
)

LEVELS = "▁▂▃▄▅▆▇█"
STRIP_FROM_CORES = 5
History = Mapping[tuple[str | None, int, int], Sequence[float | None]]
"""Utilization by instance, copy and core."""

NOTHING_RUNNING = """Nothing is running on the emulated cores. In another terminal, start one of:

  neuron-profile inspect python script.py    any PyTorch script, unchanged
  python script.py                           one that calls neuronscope.trace

Or run neuron-top --demo, or open a saved trace with neuron-top FILE.nstrace."""


def level(share: float | None) -> str:
    return "?" if share is None else "·" if share <= 0 else LEVELS[min(int(share * 8), 7)]


def bar(share: float | None, width: int, style: str) -> Text:
    filled = min(max(round((share or 0) * width), bool(share)), width)
    return Text.assemble(("■" * filled, style), ("·" * (width - filled), "dim"))


def instance_name(instance: Instance) -> str:
    name = instance.name or instance.chip or "unknown instance"
    return f"{name} (copy {instance.copy + 1})" if instance.copy else name


def _use(reading: Reading, uses: Mapping[int, tuple[Process, CoreUse]], core: int) -> CoreUse:
    """A core that no process has is idle, unless the processes or their cores are unknown."""
    is_known = not reading.problem and all(process.cores for process in reading.processes)
    return (
        uses[core][1]
        if core in uses
        else CoreUse(utilization=0, flops_per_s=0, busy_shares={}, memory_bytes={})
        if is_known
        else CoreUse()
    )


def utilizations(reading: Reading) -> dict[tuple[str | None, int, int], float | None]:
    uses = core_uses(reading.processes)
    return {
        (instance.name, instance.copy, core): _use(reading, uses, instance.first_core + core).utilization
        for instance in reading.instances
        for core in range(instance.cores)
    }


def cores_panel(
    reading: Reading, processes: Sequence[Process], history: History, width: int, *, as_flops: bool
) -> list[Text]:
    """Neighbours that do the same, as ranks and idle cores do, share a line. A strip shows every core at once."""
    uses, everyone = core_uses(processes), core_uses(reading.processes)
    lanes = [
        lane
        for lane in LANE_NAMES
        if any(lane in (use.busy_shares or ()) for _, use in uses.values())
        or lane in ("tensor", "vector", "scalar", "dma")
    ]
    lanes = lanes if any(use.busy_shares is not None for _, use in uses.values()) else []
    owner_width = 15 if width >= 100 else 0
    spare = width - 8 - 7 - 4 * len(lanes) - 20 - owner_width
    memory_width = 8 if spare > 40 else 0
    bar_width = max((spare - memory_width - 2) * 2 // 5, 4)
    history_width = max(spare - memory_width - bar_width - 2, 4)
    header = f"{'Core':8}{'TFLOP/s' if as_flops else 'Utilization':>{bar_width + 7}} {'History':>{history_width}}"
    header += (
        "".join(f" {LANE_NAMES[lane][:3]}" for lane in lanes)
        + f"{'Memory':>{memory_width + 20}}"
        + " Process" * bool(owner_width)
    )
    lines = [Text(header, "dim")]
    for instance in reading.instances:
        cores = [
            core
            for core in range(instance.cores)
            if instance.first_core + core in uses or instance.first_core + core not in everyone
        ]
        own = {core: _use(reading, everyone, instance.first_core + core) for core in range(instance.cores)}
        shares = [use.utilization for use in own.values()]
        mean = None if None in shares or not shares else sum(filter(None, shares)) / len(shares)
        lines.append(
            Text.assemble(plain(instance_name(instance), "bold"))
            + Text(f"  {plural(instance.cores, 'core')}, {format_share(mean)} on average", "dim")
        )
        for first in range(0, instance.cores * (instance.cores >= STRIP_FROM_CORES), 64):
            marks = "".join(
                level(share) + " " * (index % 8 == 7) for index, share in enumerate(shares[first : first + 64])
            )
            lines.append(Text.assemble((f"{'Each':8}", "dim"), (marks.rstrip(), "green")))
        owners = {core: everyone.get(instance.first_core + core, (None,))[0] for core in cores}
        merges = instance.cores >= STRIP_FROM_CORES
        for _, run in groupby(
            enumerate(cores),
            key=lambda item: (item[1] - item[0], id(owners[item[1]]), own[item[1]]) if merges else item,
        ):
            numbers = [core for _, core in run]
            use, owner = own[numbers[0]], owners[numbers[0]]
            name = f"NC{numbers[0]}" + f"-{numbers[-1]}" * (len(numbers) > 1)
            figure = (
                (UNKNOWN if use.flops_per_s is None else format_number(round(use.flops_per_s / 1e12, 3)))
                if as_flops
                else format_share(use.utilization)
            )
            past = "".join(
                map(level, list(history.get((instance.name, instance.copy, numbers[0]), ()))[-history_width:])
            )
            engines = "".join(
                "   ?" if use.busy_shares is None else f"{use.busy_shares.get(lane, 0):4.0%}" for lane in lanes
            )
            used_bytes, room_bytes = (
                None if use.memory_bytes is None else sum(use.memory_bytes.values()),
                instance.core_memory_bytes,
            )
            fullness = used_bytes / room_bytes if used_bytes is not None and room_bytes else None
            memory = Text(
                f"{format_bytes(used_bytes):>10}/{format_bytes(room_bytes):<8} ",
                "bold red" if (fullness or 0) > 1 else "",
            )
            line = (
                Text(f"{name:8}")
                + bar(use.utilization, bar_width - max(len(figure) - 6, 0), "green")
                + f" {figure:>6} "
                + Text(f"{past:>{history_width}}", "green")
                + engines
            )
            line += memory + (
                bar(fullness, memory_width - 1, CAUSE_COLOURS["memory"]) + " " if memory_width else Text()
            )
            lines.append(
                line + (shorten(plain(owner.tag if owner else ""), owner_width - 1) if owner_width else Text())
            )
    return lines


def _kinds(memory_bytes: Mapping[str, int] | None) -> Text:
    if memory_bytes is None:
        return Text(UNKNOWN)
    ordered = sorted(memory_bytes.items(), key=lambda item: -item[1])
    parts = ", ".join(
        f"{kind.removesuffix('_memory').replace('_', ' ')} {format_bytes(size)}" for kind, size in ordered if size
    )
    return Text.assemble((format_bytes(sum(memory_bytes.values())), "bold"), plain(f"  {parts}", "dim"))


def _cpu(shares: Sequence[Mapping[str, float] | None]) -> str:
    known = [share for share in shares if share is not None]
    if shares and not known:
        return UNKNOWN
    user, system = (format_share(sum(share.get(mode, 0) for share in known)) for mode in ("user", "system"))
    return f"{user} user, {system} system"


def _latency(processes: Sequence[Process]) -> str:
    """Percentiles of several processes cannot be merged, so they show as a range."""
    is_total = any(process.latency_s for process in processes)
    known = [values for process in processes if (values := process.latency_s if is_total else process.device_latency_s)]
    parts = []
    for percentile in 50, 99:
        times_s = sorted(values[percentile] for values in known if percentile in values)
        parts.append(
            f"p{percentile} " + ("-".join(dict.fromkeys(map(format_seconds, times_s[:1] + times_s[-1:]))) or UNKNOWN)
        )
    return ", ".join(parts) + " on the device" * (bool(known) and not is_total)


def figures_panel(reading: Reading, processes: Sequence[Process]) -> list[Text]:
    nothing: dict[str, int] | None = None if reading.problem or processes else {}
    rates = [process.executions_per_s for process in processes]
    rate = None if reading.problem or (rates and all(item is None for item in rates)) else sum(filter(None, rates))
    totals = added([nothing, *(process.totals for process in processes)])
    failures = {
        name.replace("completed_with_", "").replace("num_err", "numerical").replace("_", " "): count
        for name, count in (totals or {}).items()
        if count and name != "completed"
    }
    errors = Text(
        UNKNOWN if totals is None else ", ".join(f"{count:,} {name}" for name, count in failures.items()) or "none",
        "bold red" if failures else "",
    )
    whole = reading.host_bytes or {}
    machine = (
        f"; machine {format_bytes(whole.get('memory_used_bytes'))} of {format_bytes(whole.get('memory_total_bytes'))}"
    )
    rows = {
        "Executions": Text.assemble((f"{format_number(rate)}{'' if rate is None else '/s'}", "bold"))
        + Text("  errors: ", "dim")
        + errors,
        "Latency": Text(_latency(processes)),
        "Host CPU": Text(UNKNOWN if reading.problem else _cpu([process.cpu_shares for process in processes]))
        + Text(f"; machine {_cpu([reading.cpu_shares])}", "dim"),
        "Host memory": _kinds(added([nothing, *(process.host_bytes for process in processes)])) + Text(machine, "dim"),
        "Device memory": _kinds(
            added([nothing, *(use.memory_bytes for process in processes for use in process.cores.values())])
        ),
    }
    lines = [Text(f"{name:14}") + value for name, value in rows.items()]
    if unmodelled := sorted({name for process in processes for name in process.unmodelled_ops}):
        lines.append(plain(describe_unmodelled(unmodelled), "yellow"))
    return lines + ([Text(reading.problem, "yellow")] if reading.problem else [])


def operator_rows(processes: Sequence[Process]) -> list[Row]:
    rows = []
    for process in processes:
        for operator in process.operators or ():
            group = operator.group
            bound = group.bound or ("overhead" if group.op.startswith("(") else UNKNOWN)
            cells: Cells = {
                "Load": (operator.load, format_share(operator.load)),
                "A call": (group.time_s, format_seconds(group.time_s)),
                "Operator": (group.op, shorten(plain(counted_op(group.op, group.count)), 18)),
                "Module": (group.module, plain(group.module or operator.model)),
                "Bound": (bound, Text(bound, CAUSE_COLOURS.get(bound, "yellow"))),
                "Intensity": (group.intensity, describe_intensity(group.intensity, group.ridge, group.bound)),
                "Ridge": (group.ridge, "-" if group.ridge is None else format_number(group.ridge)),
                "Process": (process.tag, shorten(plain(process.tag), 14)),
            }
            rows.append(Row((process.pid, operator.model, group.op, group.module), cells))
    return sorted(rows, key=lambda row: -row.cells["Load"][0])


def plain_report(reading: Reading, width: int) -> Group:
    """One report, for a pipe or a log."""
    title = Text(f"neuron-top: {reading.origin} cores", "bold")
    if not reading.instances and not reading.problem:
        return Group(title, Text(NOTHING_RUNNING))
    processes = reading.processes
    rows = [{name: shown for name, (_, shown) in row.cells.items()} for row in operator_rows(processes)[:12]]
    history = {key: [share] for key, share in utilizations(reading).items()}
    return Group(
        title,
        *cores_panel(reading, processes, history, width, as_flops=False),
        Text(),
        *figures_panel(reading, processes),
        *(
            plain(
                f"{'Process':14}{process.tag} (pid {process.pid or UNKNOWN}): "
                f"{', '.join(model.name for model in process.models)}"
            )
            for process in processes
        ),
        Text(),
        fitted_table(rows, width, shrink="Module"),
    )
