"""A run as a Chrome trace, with a process for each core and a track for each engine."""

from collections import defaultdict
from itertools import groupby
from typing import Any, NamedTuple

import pandas as pd

from neuronscope.profiler.analysis.memory import memory_curve
from neuronscope.profiler.analysis.operators import PUBLIC_COLUMNS
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.recorded import steps_with_work
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.stages import in_foreground, is_condensed, passes_of
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.traces.chrome import ChromeTrace, Track
from neuronscope.traces.files import PathLike
from neuronscope.traces.schema import BACKGROUND_TRANSFER, BACKGROUND_WAIT, LANES, OVERHEAD_ROW, ProgramRecord
from neuronscope.traces.units import MIB
from neuronscope.traces.vocabulary import vocabulary_of
from neuronscope.viewer.wording.labels import PASS_NAMES, short_op
from neuronscope.viewer.wording.operators import describe_fusion
from neuronscope.viewer.wording.settings import describe_cores, describe_space

MAX_DETAILED_EVENTS = 500_000
"""Past this, further calls of a program that was already shown get only their host slices. They are all alike."""
_ARGUMENTS = [name for name in PUBLIC_COLUMNS if name not in ("program", "start_s", "duration_s")]


class _PassEnds(NamedTuple):
    """Where arrows arrive at a stage's pass over one microbatch, and where they leave it."""

    track: Track
    arrival_ns: int
    departure_ns: int


class _KernelSpan(NamedTuple):
    kernel: int
    start_ns: int
    end_ns: int
    module: str


def export_chrome_trace(analysis: Analysis, path: PathLike) -> None:
    """Write every call of a run, one after another."""
    manifest = analysis.trace.manifest
    chrome = ChromeTrace()
    shown_programs: set[int] = set()
    calls_without_detail = 0
    now_ns = 0
    for number in analysis.trace.tables["executions"]["program"].to_pylist():
        program = analysis.programs[number]
        record = program.record
        host_track = _add_host_slices(chrome, f"Host ({manifest.origin})", record, now_ns)
        if number in shown_programs and len(chrome.events) > MAX_DETAILED_EVENTS:
            calls_without_detail += 1
        elif record.device_ns:
            shown_programs.add(number)
            device_start_ns = now_ns + record.launch_ns + record.input_copy_ns
            _ExecutionWriter(chrome, program, device_start_ns).add_stages(host_track)
        now_ns += record.latency_ns
    metadata = {
        "origin": manifest.origin,
        "command": manifest.command,
        "unmodelled_ops": analysis.unmodelled_ops,
        "instance": analysis.main.record.hardware.instance,
        "calls_without_detail": calls_without_detail,
    }
    chrome.save(path, metadata)


def _add_host_slices(chrome: ChromeTrace, process: str, record: ProgramRecord, start_ns: int) -> Track:
    """Add a slice for one call, with the host's steps nested in it. Return the track of the last slice."""
    track = chrome.add_slice(process, "Calls", record.name, start_ns, start_ns + record.latency_ns, cat="call")
    first_step = "host" if record.measured else "launch"
    durations_ns = {
        first_step: record.launch_ns,
        "copy inputs": record.input_copy_ns,
        "wait": record.device_ns,
        "copy outputs": record.output_copy_ns,
    }
    now_ns = start_ns
    for name, duration_ns in durations_ns.items():
        if duration_ns:
            track = chrome.add_slice(process, "Calls", name, now_ns, now_ns + duration_ns, nests=True, cat="overhead")
            now_ns += duration_ns
    return track


class _ExecutionWriter:
    """The writer of the device's side of one execution, which starts at `offset_ns`."""

    def __init__(self, chrome: ChromeTrace, program: ProgramTables, offset_ns: int) -> None:
        self._chrome = chrome
        self._program = program
        self._offset_ns = offset_ns
        self._lane_names = vocabulary_of(program.record).lanes
        self._ops = records_of(program.ops[[*_ARGUMENTS, "cause", "modelled"]])
        self._arguments = [_arguments_of(op) for op in self._ops]
        self._rows_by_kernel: dict[int, list[int]] = defaultdict(list)
        for row, op in enumerate(self._ops):
            self._rows_by_kernel[op["kernel"]].append(row)
        self._is_emulated_step = bool(program.step_parts) and not program.record.measured
        # In a training pipeline, other batches run between a batch's passes. Any other program has only one.
        self._passes_by_kernel = dict.fromkeys(program.ops["kernel"], "forward")
        if self._is_emulated_step:
            self._passes_by_kernel |= zip(program.ops["kernel"], passes_of(program.ops).fillna("forward"), strict=True)
        self._passes: dict[tuple[int, int, str], _PassEnds] = {}
        """The keys are a stage, a microbatch and a pass. The host is stage -1."""

    def add_stages(self, host_track: Track) -> None:
        """Add a process for each stage. An arrow leads from the host to the first."""
        program = self._program
        intervals = program.intervals.assign(kernel=program.intervals["row"].map(program.ops["kernel"]))
        intervals[["start_ns", "end_ns"]] += self._offset_ns
        self._passes[-1, 0, "forward"] = _PassEnds(host_track, self._offset_ns, self._offset_ns)
        intervals = intervals[intervals["activity"] != BACKGROUND_WAIT]  # The step's own track shows these.
        for stage, in_stage in intervals.sort_values("start_ns", kind="stable").groupby("stage"):
            process = f"{describe_cores(program.record, stage)} ({program.origin})"
            self._add_recorded_steps(process)
            self._add_step_parts(process, stage)
            self._add_tracks(process, in_stage)
            self._add_microbatches(process, stage, in_stage)
            self._add_lane_slices(process, in_stage)
            self._add_memory_counters(process, stage)
            self._add_bandwidth_counter(process, in_stage)
        self._add_arrows()

    def _add_recorded_steps(self, process: str) -> None:
        for step in steps_with_work(self._program.record):
            start_ns, end_ns = self._offset_ns + step.start_ns, self._offset_ns + step.end_ns
            self._chrome.add_slice(process, "Steps", step.name, start_ns, end_ns, cat="step")

    def _add_step_parts(self, process: str, stage: int) -> None:
        """Mark the forward, backward, optimizer and collective time of a training step, on the stage's first tracks."""
        if self._program.repeats_passes:
            passes = self._program.pass_spans
            for span in passes[passes["stage"] == stage].itertuples():
                start_ns, end_ns = self._offset_ns + span.start_ns, self._offset_ns + span.end_ns
                batch = {} if span.part == "optimizer" else {"batch": int(span.microbatch)}
                self._chrome.add_slice(
                    process, "Passes", PASS_NAMES[span.part], start_ns, end_ns, cat="pass", args=batch
                )
        spans = self._program.step_part_spans
        for span in spans[spans["stage"] == stage].itertuples():
            start_ns, end_ns = self._offset_ns + span.start_ns, self._offset_ns + span.end_ns
            self._chrome.add_slice(process, "Step", span.part, start_ns, end_ns, cat="step")

    def _add_tracks(self, process: str, intervals: pd.DataFrame) -> None:
        """Create a stage's tracks ahead of their slices, so that they are always in the same order."""
        self._chrome.track(process, "Modules")
        self._chrome.track(process, "Operators")
        for lane in LANES:
            if (intervals["lane"] == lane).any():
                self._chrome.track(process, self._lane_names[lane])
        if (intervals["activity"] == BACKGROUND_TRANSFER).any():
            self._chrome.track(process, self._track_name("link", BACKGROUND_TRANSFER))

    def _track_name(self, lane: str, activity: str) -> str:
        return (
            f"{self._lane_names[lane]}, in the background"
            if activity == BACKGROUND_TRANSFER
            else self._lane_names[lane]
        )

    def _add_microbatches(self, process: str, stage: int, intervals: pd.DataFrame) -> None:
        """Add the modules and operators of each pass over each microbatch of a stage."""
        kernels = self._kernel_runs(in_foreground(intervals[~is_condensed(intervals)]))
        by_pass = kernels.groupby(["microbatch", kernels["kernel"].map(self._passes_by_kernel)], sort=False)
        for (microbatch, name), in_pass in by_pass:
            spans = [
                _KernelSpan(run.kernel, int(run.start_ns), int(run.end_ns), self._ops[run.first_row]["module"])
                for run in in_pass.itertuples()
            ]
            self._add_modules(process, spans, depth=0)
            self._add_operators(process, spans)
            # An arrow must begin inside a slice, so it leaves just before the last kernel ends.
            ends = _PassEnds(self._chrome.track(process, "Operators"), spans[0].start_ns, spans[-1].end_ns - 1)
            self._passes[stage, microbatch, name] = ends

    def _add_arrows(self) -> None:
        """Carry each microbatch from the host through the stages, and its gradients back."""
        for (stage, microbatch, name), receiver in self._passes.items():
            if name == "forward":
                source, label = stage - 1, "activations" if stage else "inputs"
            else:
                source, label = stage + 1, "gradients"
            sender = self._passes.get((source, microbatch, name))
            if sender and name != "optimizer":
                self._chrome.add_flow(label, sender.track, sender.departure_ns, receiver.track, receiver.arrival_ns)

    def _kernel_runs(self, intervals: pd.DataFrame) -> pd.DataFrame:
        """Return the span of each run of each kernel, in the order of their starts."""
        runs = intervals.groupby(["microbatch", "kernel"], as_index=False).agg(
            start_ns=("start_ns", "min"), end_ns=("end_ns", "max"), first_row=("row", "min")
        )
        runs = runs.sort_values("start_ns", kind="stable")
        if self._is_emulated_step:  # A collective's tail, beside the next kernel, is left to the link's track.
            runs["end_ns"] = runs["end_ns"].clip(upper=runs["start_ns"].shift(-1))
        return runs

    def _add_modules(self, process: str, spans: list[_KernelSpan], depth: int) -> None:
        """Add a slice for each run of kernels that share a module at this depth, and the deeper modules inside it."""
        for path, run in groupby(spans, key=lambda span: span.module.split(".")[: depth + 1]):
            if len(path) <= depth or not path[depth]:
                continue
            inside = list(run)
            # A numbered layer keeps its parent's name, as in `layer.3`.
            name = ".".join(path[-2:]) if path[depth].isdigit() else path[depth]
            start_ns, end_ns = inside[0].start_ns, inside[-1].end_ns
            arguments = {"module": ".".join(path)}
            self._chrome.add_slice(process, "Modules", name, start_ns, end_ns, nests=True, cat="module", args=arguments)
            self._add_modules(process, inside, depth + 1)

    def _add_operators(self, process: str, spans: list[_KernelSpan]) -> None:
        """Add a slice for each operator. Fused operators share their kernel's span, and are stacked under the first."""
        for span in spans:
            for row in self._rows_by_kernel[span.kernel]:
                op = self._ops[row]
                self._chrome.add_slice(
                    process,
                    "Operators",
                    op["op"],
                    span.start_ns,
                    span.end_ns,
                    nests=True,
                    cat=op["cause"],
                    args=self._arguments[row],
                )

    def _add_lane_slices(self, process: str, intervals: pd.DataFrame) -> None:
        """Add a slice for each interval. Transfers and launches are named by their activity, the rest by operator."""
        columns = intervals[["lane", "activity", "row", "start_ns", "end_ns"]]
        for lane, activity, row, start_ns, end_ns in columns.itertuples(index=False):
            op = self._ops[row]
            goes_by_activity = lane == "dma" or (lane == "host" and activity != "compute") or op["op"] == OVERHEAD_ROW
            name = activity if goes_by_activity else short_op(op["op"])
            arguments = {"activity": activity, "op": op["op"], "module": op["module"], "bound": op["bound"]}
            track = self._track_name(lane, activity)
            self._chrome.add_slice(process, track, name, start_ns, end_ns, cat=lane, args=arguments)

    def _add_memory_counters(self, process: str, stage: int) -> None:
        for space in "hbm", "sbuf":
            name = f"{describe_space(space, self._program.record)} in use"
            in_use_bytes = memory_curve(self._program.buffers, space, stage).sum(axis=1)
            for time_ns, size_bytes in in_use_bytes.items():
                self._chrome.add_counter(process, name, self._offset_ns + int(time_ns), {"MiB": size_bytes / MIB})

    def _add_bandwidth_counter(self, process: str, intervals: pd.DataFrame) -> None:
        transfers = intervals[intervals["lane"] == "dma"].dropna(subset="size_bytes")
        # A transfer that starts as another ends replaces that one's drop to zero. A byte a nanosecond is 1 GB/s.
        rates_gb_per_s: dict[int, float] = {}
        for start_ns, end_ns, size_bytes in transfers[["start_ns", "end_ns", "size_bytes"]].itertuples(index=False):
            rates_gb_per_s[int(start_ns)] = int(size_bytes) / (end_ns - start_ns)
            rates_gb_per_s[int(end_ns)] = 0.0
        name = f"{describe_space('hbm', self._program.record)} bandwidth"
        for time_ns, rate_gb_per_s in rates_gb_per_s.items():
            self._chrome.add_counter(process, name, time_ns, {"GB/s": round(rate_gb_per_s, 1)})


def _arguments_of(op: dict[str, Any]) -> dict[str, Any]:
    """Return the figures that a viewer shows for an operator's slice."""
    arguments = {name: op[name] for name in _ARGUMENTS}
    if op["fused_into"]:
        arguments["fusion"] = describe_fusion(op)
    if not op["modelled"]:
        arguments["unmodelled"] = True
    return arguments
