"""A whole job in words."""

from neuronscope.profiler.analysis.buckets import Bucketing, Trial
from neuronscope.profiler.analysis.job import Job, ModuleCalls
from neuronscope.profiler.analysis.loops import LoopFigures
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.units import (
    UNKNOWN,
    format_bytes,
    format_number,
    format_seconds,
    format_share,
    format_usd,
    plural,
)
from neuronscope.viewer.wording.figures import Figure, describe_ratio
from neuronscope.viewer.wording.prices import describe_price
from neuronscope.viewer.wording.settings import describe_workload

MODULE_COLUMNS = ("Module", "Shapes", "Calls", "A call", "In all", "Share")
TIME_LEGEND = "The job's time is the sum of its calls, one after another. Python's own time between them is not in it."
BUCKET_LEGEND = (
    "Each bucket is a shape that the job ran, and each call is timed in the quickest bucket that holds it. "
    "Other inputs of the same length are padded alike."
)
_NAMED_MODULES = 2
_PHASE_NAMES = {"prefill": "prefill", "decode": "steps", "train": "training"}
_LISTED_BUCKETS = 8


def name_modules(job: Job) -> str:
    """Name the modules with the most time."""
    names = [module.name for module in job.modules]
    if len(names) > _NAMED_MODULES + 1:
        names[_NAMED_MODULES:] = [f"{len(names) - _NAMED_MODULES:,} more modules"]
    return listed(names)


def listed(items: list[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def name_of(module: str, phase: str | None) -> str:
    return f"{module}: {_PHASE_NAMES[phase]}" if phase in _PHASE_NAMES else module


def describe_calls(job: Job) -> str:
    if len(job.programs) == 1:
        return f"{plural(job.calls, 'call')} · {describe_workload(job.main)}"
    return f"{plural(job.calls, 'call')} of {plural(len(job.programs), 'program')}"


def describe_shape(record: ProgramRecord) -> str:
    """Return the words that tell a program from the other shapes of its module, unless its name has them."""
    form, workload = record.form, record.workload
    if form is None or workload is None or ": " in record.name:
        return ""
    parts = [] if workload.phase == "forward" else [workload.phase]
    parts += [str(list(shape)) for shape in list(form.inputs.values())[:1]]
    if workload.phase == "decode":
        parts.append(f"context {workload.context:,}")
    return " · ".join(parts)


def verdict(job: Job) -> str:
    """Return a headline such as "The job takes 74 ms: 6.1 ms to the first token, then 1.7 ms a token"."""
    whole = f"The job takes {format_seconds(job.time_s)}"
    if job.fullest.exceeds_memory:
        whole = f"It does not fit in memory. If it did, the job would take {format_seconds(job.time_s)}"
    if job.loops:
        loops = job.loops[0]
        pace = f"{format_seconds(loops.step_s)} a {'token' if loops.tpot_s is not None else 'step'}"
        each = f", for {loops.loops:,} generations" if loops.loops > 1 else ""
        return f"{whole}{each}: {format_seconds(loops.ttft_s)} to the first token, then {pace}."
    if len(job.programs) == 1:
        return f"{whole}: {plural(job.calls, 'call')} of {format_seconds(job.main.whole_s)}."
    if len(job.modules) == 1:
        return f"{whole}, for {plural(job.calls, 'call')} in {plural(job.modules[0].shapes, 'shape')}."
    first = job.modules[0]
    return (
        f"{whole}; {format_share(job.share_of(first.time_s))} of it is {plural(first.calls, 'call')} of {first.name}."
    )


def lead_in(job: Job) -> str:
    return "One call:" if len(job.programs) == 1 else "One call of the program with the most time:"


def figure_rows(job: Job) -> list[Figure]:
    rows = [Figure("Whole job", format_seconds(job.time_s), _describe_time(job))]
    for loops in job.loops:
        rows += _loop_rows(loops, f"{loops.module}: " if len(job.loops) > 1 else "")
    hardware = job.main.record.hardware
    if job.usd is None:
        rows.append(Figure("Cost", UNKNOWN, f"{hardware.instance} has no known price"))
    else:
        replicas = f" on {job.replicas} replicas" if job.replicas > 1 else ""
        remark = f"per 1,000 jobs{replicas}, at {describe_price(hardware)}"
        rows.append(Figure("Cost", format_usd(job.usd_per_thousand), remark))
    if len(job.programs) > 1:
        rows.append(Figure("Memory", format_bytes(job.peak_memory_bytes), _describe_memory(job)))
    return rows


def _describe_memory(job: Job) -> str:
    fullest = job.fullest.summary
    capacity = f"of {format_bytes(fullest.memory_capacity_bytes)}"
    if len(job.modules) == 1:
        return f"{capacity}, for the largest shape"
    alone = f"the fullest alone takes {format_bytes(fullest.peak_memory_bytes)}"
    return f"{capacity}, if all modules share their cores; {alone}"


def _describe_time(job: Job) -> str:
    parts = f"{format_seconds(job.device_time_s)} on the device"
    parts += f", {format_seconds(job.launch_s)} in launches, {format_seconds(job.copies_s)} in copies"
    if job.error_band is not None:
        return f"±{job.error_band:.0%}; {parts}"
    if job.unvalidated_share < 1:
        return f"{format_share(job.unvalidated_share)} of it not validated; {parts}"
    return f"not validated; {parts}"


def _loop_rows(loops: LoopFigures, prefix: str) -> list[Figure]:
    first = f"{prefix}a prefill of {plural(round(loops.prefill_tokens), 'token')}"
    if loops.calls_before_prefill:
        first += f", after {plural(round(loops.calls_before_prefill / loops.loops) or 1, 'other call')}"
    if loops.loops > 1:
        first += f"; the mean of {loops.loops:,} generations"
    steps = f"the mean of {plural(loops.steps, 'step')}"
    if loops.calls_between_steps:
        steps += f", with {plural(loops.calls_between_steps, 'call')} between them"
    if loops.tpot_s is None:
        each = Figure("Each step", format_seconds(loops.step_s), f"{prefix}{steps}; a step checks several guesses")
    else:
        pace = f"{format_number(loops.tokens_per_s)} tokens/s"
        each = Figure("Each token", format_seconds(loops.tpot_s), f"{prefix}{pace}; {steps}")
    return [Figure("First token", format_seconds(loops.ttft_s), first), each]


def module_rows(job: Job, limit: int) -> list[tuple[str, ...]]:
    """Return the cells of each module and phase, under `MODULE_COLUMNS`. Modules past `limit` share a row."""
    rows = [part for module in job.modules[:limit] for part in module.by_phase]
    rest = job.modules[limit:]
    if rest:
        rows.append(ModuleCalls(f"{len(rest):,} more", [program for module in rest for program in module.programs]))
    return [_module_cells(row, job) for row in rows]


def _module_cells(module: ModuleCalls, job: Job) -> tuple[str, ...]:
    a_call = " to ".join(dict.fromkeys(map(format_seconds, module.latency_range_s)))
    counts = f"{module.shapes:,}", f"{module.calls:,}"
    times = a_call, format_seconds(module.time_s), format_share(job.share_of(module.time_s))
    return name_of(module.name, module.phase), *counts, *times


def describe_compilations(job: Job) -> str | None:
    """Say how many programs Neuron would compile, and how few would do with buckets."""
    if job.compilations is None or job.compilations == 1:
        return None
    sentence = f"Neuron compiles a program for each shape, so this job needs {job.compilations:,} compilations."
    if not job.bucketings:
        return sentence
    cost = _describe_padding(job.padding_s, job.share_of(job.padding_s))
    return f"{sentence} With these buckets it needs {job.bucketed_compilations:,}, and padding {cost}."


def _describe_padding(padding_s: float, share: float) -> str:
    if padding_s <= 0:
        return "adds no time"
    return f"adds {format_seconds(padding_s)} ({format_share(share)})"


def bucket_lines(job: Job) -> list[str]:
    """Describe the recommended buckets of each module, and what the fewest possible would cost."""
    lines = []
    for bucketing in job.bucketings:
        chosen, fewest = bucketing.recommended, bucketing.trials[0]
        padding = _describe_padding(chosen.padding_s, chosen.padding_share)
        line = (
            f"{name_of(bucketing.module, bucketing.phase)}, {plural(len(bucketing.programs), 'shape')}: pad "
            f"{_describe_buckets(bucketing, chosen)}, which {padding}."
        )
        if fewest is not chosen:
            cost = describe_ratio(1 + fewest.padding_share)
            line += f" With only {plural(len(fewest.buckets), 'bucket')}, these calls' time would be {cost}."
        lines.append(line)
    return lines


def _describe_buckets(bucketing: Bucketing, trial: Trial) -> str:
    """Return words such as "input_ids to [1, 32] or [1, 64]", or "to context 64 with encoder_outputs [1, 32, 8]"."""
    lengths = [bucketing.lengths_of(bucket) for bucket in trial.buckets]
    names = list(lengths[0])
    if len(names) == 1:
        target, shapes = f"{names[0]} to", [_describe_length(bucket[names[0]]) for bucket in lengths]
    else:
        target = "to"
        shapes = [" with ".join(f"{name} {_describe_length(bucket[name])}" for name in names) for bucket in lengths]
    if len(shapes) > _LISTED_BUCKETS:
        shapes[_LISTED_BUCKETS:] = [f"{len(shapes) - _LISTED_BUCKETS:,} more that --json lists"]
    *first, last = shapes
    choices = f"{', '.join(first)} or {last}" if first else last
    return f"{target} {choices}"


def _describe_length(length: tuple[int, ...] | int) -> str:
    return str(list(length)) if isinstance(length, tuple) else f"{length:,}"
