"""The panel that sums up executions, latency, host CPU and memory."""

from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from neuronscope.traces.live.reading import WHOLE_PROCESS, Process, Reading, added, cpu_share
from neuronscope.traces.units import UNKNOWN, format_bytes, format_number, format_seconds, format_share
from neuronscope.viewer.terminal.blocks import plain
from neuronscope.viewer.wording.labels import describe_unmodelled

LABEL_WIDTH = 14
_MAX_FAILURE_LINES = 4


def figures_panel(reading: Reading, processes: Sequence[Process]) -> list[Text]:
    """Return the panel's lines, with the figures of `processes` added together."""
    # With nothing running, every sum is zero. Otherwise a sum is unknown until a process reports its part.
    is_idle = not reading.problem and not processes
    outcomes = {} if is_idle else added(process.totals for process in processes)
    host_bytes = {} if is_idle else added(process.host_bytes for process in processes)
    uses = [use for process in processes for use in process.cores.values()]
    device_bytes = {} if is_idle else added(use.memory_bytes for use in uses)
    errors = _errors(outcomes, added(process.error_totals for process in processes) or {})
    figures = {
        "Executions": Text.assemble(_execution_rate(reading, processes), ("  errors: ", "dim"), errors),
        "Latency": Text(_latency(processes)),
        "Host CPU": _host_cpu(reading, processes),
        "Host memory": _memory_by_kind(host_bytes) + _machine_memory(reading),
        "Device memory": _memory_by_kind(device_bytes),
    }
    if reading.ecc_totals:
        figures["ECC events"] = _ecc_events(reading.ecc_totals)
    lines = [Text(label.ljust(LABEL_WIDTH)) + figure for label, figure in figures.items()]
    unmodelled_ops = sorted({op for process in processes for op in process.unmodelled_ops})
    if unmodelled_ops:
        lines.append(plain(describe_unmodelled(unmodelled_ops), "yellow"))
    if reading.problem:
        lines.append(Text(reading.problem, "yellow"))
    failures = list(_failures(reading, processes))
    if len(failures) > _MAX_FAILURE_LINES:
        failures[_MAX_FAILURE_LINES - 1 :] = [f"{len(failures) - _MAX_FAILURE_LINES + 1} more, which --json lists"]
    return lines + [plain(f"{'Failed':{LABEL_WIDTH}}{failure}", "bold red") for failure in failures]


def _failures(reading: Reading, processes: Sequence[Process]) -> Iterator[str]:
    """Describe each group of metrics that the monitor could not collect, with its own words for why."""
    for group, error in reading.failures.items():
        yield f"{group}: {error}"
    for process in processes:
        for group, error in process.failures.items():
            subject = "process" if group == WHOLE_PROCESS else f"{group} of"
            yield f"{subject} {process.tag}: {error}"


def _ecc_events(events_by_chip: Mapping[int, Mapping[str, int]]) -> Text:
    """Describe each kind of event that has happened, with its chips. Uncorrected ones corrupt data, so they lead."""
    counts = {kind: count for kind, count in (added(events_by_chip.values()) or {}).items() if count}
    parts = []
    for kind in sorted(counts, key=lambda kind: (not kind.endswith("uncorrected"), kind)):
        memory, _, outcome = kind.partition("_ecc_")
        chips = ", ".join(str(chip) for chip, events in sorted(events_by_chip.items()) if events.get(kind))
        text = f"{counts[kind]:,} {outcome} in {'HBM' if memory == 'mem' else memory.upper()} (ND {chips})"
        parts.append(plain(text, "bold red" if outcome == "uncorrected" else "yellow"))
    return Text("; ").join(parts) if parts else Text("none")


def _execution_rate(reading: Reading, processes: Sequence[Process]) -> Text:
    rates = [process.executions_per_s for process in processes if process.executions_per_s is not None]
    if reading.problem or (processes and not rates):
        return Text(UNKNOWN, "bold")
    return Text(f"{format_number(sum(rates))}/s", "bold")


def _errors(outcomes: Mapping[str, int] | None, causes: Mapping[str, int]) -> Text:
    """Describe the calls that ended badly, and then those causes that their outcomes do not already name."""
    if outcomes is None:
        return Text(UNKNOWN)
    failed = {_describe_outcome(name): count for name, count in outcomes.items() if count and name != "completed"}
    other_causes = {name: count for name, count in causes.items() if count and name not in failed}
    lists = [", ".join(f"{count:,} {name}" for name, count in counts.items()) for counts in (failed, other_causes)]
    text = "; by cause: ".join(filter(None, lists))
    return plain(text, "bold red") if text else Text("none")


def _describe_outcome(name: str) -> str:
    return name.replace("completed_with_", "").replace("num_err", "numerical").replace("_", " ")


def _latency(processes: Sequence[Process]) -> str:
    """Describe the whole latency, or the device's part of it where no process reports the whole."""
    whole = [process.latency_s for process in processes if process.latency_s]
    on_device = [process.device_latency_s for process in processes if process.device_latency_s]
    if on_device and not whole:
        return f"{_percentiles(on_device)} on the device"
    return _percentiles(whole)


def _percentiles(latencies_s: Sequence[Mapping[int, float]]) -> str:
    """The percentiles of several processes cannot be merged, so they are shown as a range."""
    parts = []
    for percentile in (50, 99):
        times_s = [latency_s[percentile] for latency_s in latencies_s if percentile in latency_s]
        parts.append(f"p{percentile} {_time_range(times_s)}")
    return ", ".join(parts)


def _time_range(times_s: Sequence[float]) -> str:
    if not times_s:
        return UNKNOWN
    shortest = format_seconds(min(times_s))
    longest = format_seconds(max(times_s))
    return shortest if shortest == longest else f"{shortest}-{longest}"


def _host_cpu(reading: Reading, processes: Sequence[Process]) -> Text:
    of_processes = UNKNOWN if reading.problem else _cpu_use([process.cpu_shares for process in processes])
    return Text.assemble(of_processes, (f"; machine {_cpu_use([reading.cpu_shares])}", "dim"))


def _cpu_use(cpu_shares: Sequence[Mapping[str, float] | None]) -> str:
    known = [shares for shares in cpu_shares if shares is not None]
    if cpu_shares and not known:
        return UNKNOWN
    user_share = sum(cpu_share(shares, "user") or 0 for shares in known)
    system_share = sum(cpu_share(shares, "system") or 0 for shares in known)
    return f"{format_share(user_share)} user, {format_share(system_share)} system"


def _memory_by_kind(bytes_by_kind: Mapping[str, int] | None) -> Text:
    """Describe the total, and then each kind, largest first."""
    if bytes_by_kind is None:
        return Text(UNKNOWN)
    parts = []
    for kind, size_bytes in sorted(bytes_by_kind.items(), key=lambda item: -item[1]):
        if size_bytes:
            name = kind.removesuffix("_memory").replace("_", " ")
            parts.append(f"{name} {format_bytes(size_bytes)}")
    total = format_bytes(sum(bytes_by_kind.values()))
    return Text.assemble((total, "bold"), plain(f"  {', '.join(parts)}" if parts else "", "dim"))


def _machine_memory(reading: Reading) -> Text:
    host_bytes = reading.host_bytes or {}
    used = format_bytes(host_bytes.get("memory_used_bytes"))
    total = format_bytes(host_bytes.get("memory_total_bytes"))
    if used == total == UNKNOWN:
        return Text(f"; machine {UNKNOWN}", "dim")
    return Text(f"; machine {used} of {total}", "dim")
