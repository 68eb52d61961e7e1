"""Compile and time the set-up behind each measurement."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

from neuronscope.profiler.running.estimate import compile_program
from neuronscope.profiler.running.graph_loader import GraphLoader, without_step
from neuronscope.profiler.validation.measurements import COUNTERS, Measurement
from neuronscope.profiler.validation.row_imports import own_imports
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.execution import Execution, program_work, schedule_execution
from neuronscope.runtime.emulator.program_band import program_band
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import InputError, NeuronscopeError
from neuronscope.traces.schema import interval_between_results_ns

SetUp = tuple[Request, dict[str, Any]]
"""A set-up is the model to load, and the compiler's options that were given."""
ParseArguments = Callable[[str], SetUp]
"""Such a function reads a row's `args`. The command line supplies it, so that a row takes the flags of `run`."""


@dataclass(frozen=True, slots=True)
class Prediction:
    """The emulated time for one measurement."""

    row: Measurement
    predicted_ms: float
    error_band: float | None
    counters: dict[str, float]
    """These are the emulator's values for the columns of `COUNTERS`."""

    @property
    def error(self) -> float:
        return self.predicted_ms / self.row.measured_ms - 1


def median_errors(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Return the median absolute error of each family."""
    families = dict.fromkeys(item.row.family for item in predictions)
    return {family: median(abs(item.error) for item in predictions if item.row.family == family) for family in families}


@contextmanager
def blaming(row: Measurement) -> Iterator[None]:
    """Put the row's file and line before the message of any expected error."""
    try:
        yield
    except NeuronscopeError as error:
        raise InputError(f"{row.place}: {error}") from error


def instance_in(folder: Path, instance: str) -> str:
    """Take the path of a device file as starting from `folder`. The name of an instance stays as it is."""
    path = folder / instance.replace("\\", "/")
    return str(path) if path.exists() or path.suffix.lower() == ".toml" else instance


def _set_up_of(row: Measurement, parse_arguments: ParseArguments) -> SetUp:
    """Parse and check a row's arguments. Its paths are relative to the file that holds it."""
    request, changes = parse_arguments(row.args)
    folder = row.file.parent
    if "instance" in changes:
        changes["instance"] = instance_in(folder, changes["instance"])
    parse_options(changes)  # A bad value fails here, before any row's model is loaded.
    return dataclasses.replace(request, model=request.reference.resolve_in(folder).text), changes


def _loading_order(request: Request) -> tuple[str, str, int]:
    """Return a key that puts requests for one model together, and within those, requests for one shape."""
    any_batch = dataclasses.replace(request, batch=None)
    return repr(without_step(any_batch)), repr(any_batch), request.batch or 0


def programs_for(
    rows: Sequence[Measurement], parse_arguments: ParseArguments, progress: Callable[[str], None]
) -> Iterator[tuple[int, Program]]:
    """Yield each row's position and its program. Rows of one shape are taken together, so that it is captured once."""
    set_ups = []
    for row in rows:
        with blaming(row):
            set_ups.append(_set_up_of(row, parse_arguments))
    keys = [_loading_order(request) for request, _ in set_ups]
    order = sorted(range(len(rows)), key=lambda index: keys[index])
    loader = GraphLoader()
    for model, model_rows in groupby(enumerate(order), key=lambda item: set_ups[item[1]][0].model):
        with own_imports(model):
            for done, index in model_rows:
                progress(f"Row {done + 1} of {len(rows)}")
                request, changes = set_ups[index]
                with blaming(rows[index]):
                    graph, stored = loader.load(request, changes.get("microbatches", 1))
                    options = parse_options(changes, stored)
                    program = compile_program(graph, options)
                yield index, program


def time_ms(execution: Execution, metric: str) -> float:
    """Return the emulated time that corresponds to a measurement's metric."""
    latency_ns = execution.host_ns + execution.device_ns
    interval_ns = interval_between_results_ns(execution.host_ns, execution.device_ns, execution.queued_ns)
    return {"latency": latency_ns, "interval": interval_ns, "device": execution.device_ns}[metric] / 1e6


def _counters(works: list[list[KernelWork]], execution: Execution) -> dict[str, float]:
    """Return the traffic and the busy times of one core, averaged over the stages."""
    totals: Counter[str] = Counter()
    for stage, schedule in enumerate(execution.schedules):
        for index, (work, slot) in enumerate(zip(works[stage], schedule.slots, strict=True)):
            repeats = len(execution.starts_of(stage, index))
            for transfer in work.transfers:
                totals["core_write_mb" if transfer.is_store else "core_read_mb"] += repeats * transfer.size_bytes
            for step, (start_ns, end_ns) in zip(work.steps, slot.timing.step_spans_ns, strict=True):
                totals[f"{step.engine}_ms"] += repeats * (end_ns - start_ns)
    totals["hbm_mb"] = totals["core_read_mb"] + totals["core_write_mb"]
    return {name: totals[name] / len(works) / 1e6 for name in COUNTERS}


def prediction_of(
    row: Measurement, program: Program, works: list[list[KernelWork]], execution: Execution
) -> Prediction:
    band, _ = program_band(program, works, execution.without_host if row.metric == "device" else execution)
    return Prediction(row, time_ms(execution, row.metric), band, _counters(works, execution))


def predict(
    rows: Sequence[Measurement], parse_arguments: ParseArguments, progress: Callable[[str], None]
) -> list[Prediction]:
    """Emulate the set-up of each row, and return the predictions in the order of the rows."""
    predictions = {}
    for index, program in programs_for(rows, parse_arguments, progress):
        with blaming(rows[index]):
            works = program_work(program)
            execution = schedule_execution(program, works, program.device)
        predictions[index] = prediction_of(rows[index], program, works, execution)
    return [predictions[index] for index in range(len(rows))]
