"""What a training step amounts to: tokens a second, and the time and cost of a whole run."""

from dataclasses import dataclass
from math import ceil

from neuronscope.profiler.analysis.causes import step_part_times
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.summary import usd_for
from neuronscope.traces.errors import InputError
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.settings.workload import Workload
from neuronscope.traces.units import NS_PER_S

S_PER_DAY = 86_400


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingRun:
    """The steps that `--tokens` takes, one after another."""

    tokens: int
    steps: int
    days: float
    usd: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingFigures:
    """The figures of one step, over all replicas. docs/training.md defines each."""

    step_s: float
    nodes: int
    global_batch: int
    tokens_per_step: int | None
    tokens_per_s: float | None
    usd_per_million_tokens: float | None
    """These three are None where a sample has no known number of tokens, as with images."""
    time_by_part_s: dict[str, float]
    fullest_stage: int
    run: TrainingRun | None


def is_training(record: ProgramRecord) -> bool:
    return record.workload is not None and record.workload.phase == "train"


def check_counts_tokens(name: str, workload: Workload, training_tokens: int | None) -> None:
    """Raise if `--tokens` was given for anything but a training step with a known number of tokens."""
    if training_tokens is None:
        return
    if workload.phase != "train":
        raise InputError("--tokens gives the time and cost of training. Use --phase train, or --seq for a length.")
    if not workload.seq:
        raise InputError(
            f"--tokens needs the tokens in a sample, and {name} has no known number. Leave it out, and go by the "
            "samples a second. A function that builds a model can take `seq`."
        )


def global_batch(record: ProgramRecord) -> int:
    return record.replicas * (record.items or 0)


def tokens_per_step(record: ProgramRecord) -> int | None:
    if record.workload is None or not record.workload.seq:
        return None
    return global_batch(record) * record.workload.seq


def tokens_per_s(record: ProgramRecord) -> float | None:
    tokens = tokens_per_step(record)
    return tokens * NS_PER_S / record.interval_ns if tokens and record.interval_ns else None


def training_run(record: ProgramRecord) -> TrainingRun | None:
    step_tokens = tokens_per_step(record)
    if record.training_tokens is None or not step_tokens:
        return None
    steps = ceil(record.training_tokens / step_tokens)
    seconds = steps * record.interval_ns / NS_PER_S
    return TrainingRun(
        tokens=record.training_tokens, steps=steps, days=seconds / S_PER_DAY, usd=usd_for(record.hardware, seconds)
    )


def training_figures(program: ProgramTables) -> TrainingFigures | None:
    """Return None for any program but an emulated training step."""
    record = program.record
    if record.options is None or not is_training(record):
        return None
    rate = tokens_per_s(record)
    return TrainingFigures(
        step_s=program.whole_s,
        nodes=record.options.nodes,
        global_batch=global_batch(record),
        tokens_per_step=tokens_per_step(record),
        tokens_per_s=rate,
        usd_per_million_tokens=usd_for(record.hardware, 1e6 / rate) if rate else None,
        time_by_part_s={part.name: part.time_s for part in step_part_times(program)},
        fullest_stage=program.peak.stage,
        run=training_run(record),
    )
