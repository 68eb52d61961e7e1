"""Lay a run out as a Chrome trace: a process for each core, and a track for each engine."""

from collections import defaultdict
from itertools import groupby
from typing import Any

import pandas as pd

from neuronscope.profiler.analysis.memory import memory_curve
from neuronscope.profiler.analysis.operators import PUBLIC_COLUMNS
from neuronscope.profiler.analysis.tables import Analysis, ProgramTables, records_of
from neuronscope.traces.chrome import ChromeTrace, Track
from neuronscope.traces.files import PathLike
from neuronscope.traces.schema import LANES
from neuronscope.traces.units import MIB
from neuronscope.viewer.wording.labels import LANE_NAMES, short_op
from neuronscope.viewer.wording.summary import core_label

MAX_DETAILED_EVENTS = 500_000
"""Past this, further calls of a program that was already shown get only their host slices. They are all alike."""
_ARGUMENTS = [name for name in PUBLIC_COLUMNS if name not in ("program", "start_s", "duration_s")]


def export_chrome_trace(analysis: Analysis, path: PathLike) -> None:
    chrome, origin = ChromeTrace(), analysis.trace.manifest.origin
    host = f"Host ({origin})"
    shown: set[int] = set()
    now_ns = abridged = 0
    for number in analysis.trace.tables["executions"]["program"].to_pylist():
        program = analysis.programs[number]
        record, start_ns = program.record, now_ns
        chrome.add_slice(host, "Calls", record.name, now_ns, now_ns + record.latency_ns, cat="call")
        steps = {
            "host" if record.measured else "launch": record.launch_ns,
            "copy inputs": record.input_copy_ns,
            "wait": record.device_ns,
            "copy outputs": record.output_copy_ns,
        }
        for name, duration_ns in steps.items():
            if duration_ns:
                track = chrome.add_slice(host, "Calls", name, now_ns, now_ns + duration_ns, nests=True, cat="overhead")
                now_ns += duration_ns
        if number in shown and len(chrome.events) > MAX_DETAILED_EVENTS:
            abridged += 1
        elif record.device_ns:
            shown.add(number)
            _add_execution(chrome, program, origin, start_ns + record.launch_ns + record.input_copy_ns, track)
    about = {"origin": origin, "command": analysis.trace.manifest.command, "unmodelled_ops": analysis.unmodelled_ops}
    chrome.save(path, about | {"instance": analysis.main.record.hardware.instance, "calls_without_detail": abridged})


def _add_execution(chrome: ChromeTrace, program: ProgramTables, origin: str, offset_ns: int, host: Track) -> None:
    ops = records_of(program.ops[[*_ARGUMENTS, "cause", "modelled"]])
    arguments = [
        {name: op[name] for name in _ARGUMENTS} | ({} if op["modelled"] else {"unmodelled": True}) for op in ops
    ]
    intervals = program.intervals.assign(kernel=program.intervals["row"].map(program.ops["kernel"]))
    intervals[["start_ns", "end_ns"]] += offset_ns
    senders: dict[int, tuple[Track, int]] = {0: (host, offset_ns)}
    for stage, own in intervals.sort_values("start_ns", kind="stable").groupby("stage"):
        process = f"{core_label(program.record, stage)} ({origin})"
        for name in ("Modules", "Operators", *(LANE_NAMES[lane] for lane in LANES if (own["lane"] == lane).any())):
            chrome.track(process, name)
        sent = {}
        for microbatch, part in own[own["activity"] != "prefetch weights"].groupby("microbatch"):
            spans = part.groupby("kernel").agg(
                start_ns=("start_ns", "min"), end_ns=("end_ns", "max"), row=("row", "min")
            )
            if program.record.measured:  # Its kernels may overlap, and are not in order.
                spans = spans.sort_values("start_ns", kind="stable")
            kernels = [(int(start), int(end), ops[row]["module"]) for start, end, row in spans.itertuples(index=False)]
            _add_modules(chrome, process, kernels, 0)
            _add_operators(chrome, process, spans, ops, arguments)
            track = chrome.track(process, "Operators")
            if microbatch in senders:
                chrome.add_flow("activations" if stage else "inputs", *senders[microbatch], track, kernels[0][0])
            sent[microbatch] = track, kernels[-1][1] - 1
        senders = sent
        for lane, activity, row, start_ns, end_ns in own[["lane", "activity", "row", "start_ns", "end_ns"]].itertuples(
            index=False
        ):
            name = activity if lane == "dma" or (lane == "host" and activity != "compute") else short_op(ops[row]["op"])
            owner = {
                "activity": activity,
                "op": ops[row]["op"],
                "module": ops[row]["module"],
                "bound": ops[row]["bound"],
            }
            chrome.add_slice(process, LANE_NAMES[lane], name, start_ns, end_ns, cat=lane, args=owner)
        _add_counters(chrome, process, program, stage, own[own["lane"] == "dma"].dropna(subset="size_bytes"), offset_ns)


def _add_operators(
    chrome: ChromeTrace, process: str, spans: pd.DataFrame, ops: list[dict[str, Any]], arguments: list[dict[str, Any]]
) -> None:
    """Operators that are fused share their kernel's span, and are stacked under the first."""
    members: dict[int, list[int]] = defaultdict(list)
    for row, op in enumerate(ops):
        members[op["kernel"]].append(row)
    for kernel, start_ns, end_ns in spans[["start_ns", "end_ns"]].itertuples():
        for row in members[kernel]:
            fields = {"cat": ops[row]["cause"], "args": arguments[row]}
            chrome.add_slice(process, "Operators", ops[row]["op"], start_ns, end_ns, nests=True, **fields)


def _add_modules(chrome: ChromeTrace, process: str, kernels: list[tuple[int, int, str]], depth: int) -> None:
    for path, run in groupby(kernels, key=lambda kernel: kernel[2].split(".")[: depth + 1]):
        if len(path) > depth and path[depth]:
            inside = list(run)
            name = ".".join(path[-2:]) if path[depth].isdigit() else path[depth]
            fields: dict[str, Any] = {"cat": "module", "args": {"module": ".".join(path)}}
            chrome.add_slice(process, "Modules", name, inside[0][0], inside[-1][1], nests=True, **fields)
            _add_modules(chrome, process, inside, depth + 1)


def _add_counters(
    chrome: ChromeTrace, process: str, program: ProgramTables, stage: int, transfers: pd.DataFrame, offset_ns: int
) -> None:
    for space in "hbm", "sbuf":
        curve = memory_curve(program.buffers, space, stage)
        for time_ns, size_bytes in curve.sum(axis=1).items():
            chrome.add_counter(process, f"{space.upper()} in use", offset_ns + int(time_ns), {"MiB": size_bytes / MIB})
    rates: dict[int, float] = {}
    for start_ns, end_ns, size_bytes in transfers[["start_ns", "end_ns", "size_bytes"]].itertuples(index=False):
        rates |= {int(start_ns): int(size_bytes) / (end_ns - start_ns), int(end_ns): 0.0}
    for time_ns, rate_gb_per_s in rates.items():
        chrome.add_counter(process, "HBM bandwidth", time_ns, {"GB/s": round(rate_gb_per_s, 1)})
