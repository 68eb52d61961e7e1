"""Compile and time the set-up behind each measurement."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from neuronscope.profiler.running.estimate import compile_program
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.profiler.validation.arguments import parse_arguments
from neuronscope.profiler.validation.measurements import Measurement
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.execution import Execution, program_work, schedule_execution
from neuronscope.runtime.emulator.record import program_record
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import InputError, NeuronscopeError


@dataclass(frozen=True, slots=True)
class Prediction:
    row: Measurement
    predicted_ms: float

    @property
    def error(self) -> float:
        return self.predicted_ms / self.row.measured_ms - 1


def median_errors(predictions: Sequence[Prediction]) -> dict[str, float]:
    """The median absolute error of each family."""
    families = dict.fromkeys(item.row.family for item in predictions)
    return {family: median(abs(item.error) for item in predictions if item.row.family == family) for family in families}


@contextmanager
def _blaming(row: Measurement) -> Iterator[None]:
    try:
        yield
    except NeuronscopeError as error:
        raise InputError(f"{row.place}: {error}") from error


def _beside(folder: Path, name: str) -> str:
    """A path relative to the file. Anything else, such as a Hub id, stays as it is."""
    local = name.replace("\\", "/")
    file = local.rpartition(":")[0] if ".py:" in local else local
    return (
        str(folder / local) if (folder / file).exists() or file.endswith((".py", ".toml", ".pt2", ".nsprog")) else name
    )


def _parsed(row: Measurement) -> tuple[Request, dict[str, object]]:
    request, changes = parse_arguments(row.args)
    if "instance" in changes:
        changes["instance"] = _beside(row.file.parent, changes["instance"])
    parse_options(changes)
    return dataclasses.replace(request, model=request.model and _beside(row.file.parent, request.model)), changes


def programs_for(rows: Sequence[Measurement], progress: Callable[[str], None]) -> Iterator[tuple[int, Program]]:
    """With each row's position. Rows of one shape are taken together, so that it is captured once."""
    loader = GraphLoader()
    parsed = []
    for row in rows:
        with _blaming(row):
            parsed.append(_parsed(row))
    for done, index in enumerate(sorted(range(len(rows)), key=lambda index: repr(parsed[index][0]))):
        progress(f"Row {done + 1} of {len(rows)}")
        request, changes = parsed[index]
        with _blaming(rows[index]):
            graph, stored = loader.load(request, changes.get("microbatches", 1))
            options = parse_options(changes, stored)
            program = compile_program(graph, options)
        yield index, program


def time_ms(program: Program, execution: Execution, metric: str) -> float:
    record = program_record(program, execution, set())
    return {"latency": record.latency_ns, "interval": record.interval_ns, "device": record.device_ns}[metric] / 1e6


def predict(rows: Sequence[Measurement], progress: Callable[[str], None]) -> list[Prediction]:
    predictions = {}
    for index, program in programs_for(rows, progress):
        with _blaming(rows[index]):
            execution = schedule_execution(program, program_work(program), program.device)
        predictions[index] = Prediction(rows[index], time_ms(program, execution, rows[index].metric))
    return [predictions[index] for index in range(len(rows))]
