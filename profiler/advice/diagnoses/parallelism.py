"""Diagnoses of how the work is spread over cores, pipeline stages and training steps."""

from collections.abc import Iterator

import pandas as pd

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject, power_of_two_at_most
from neuronscope.runtime.ops import names_where
from neuronscope.traces.settings.options import MAX_GRAD_ACCUM
from neuronscope.traces.units import NS_PER_S, format_seconds, format_share, plural


def idle_cores(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest more replicas or wider tensor parallelism, where the instance has cores to spare."""
    options = subject.options
    hardware = subject.tables.record.hardware
    available_cores = hardware.cores or options.cores
    evidence = (
        f"This uses {options.cores} of the {hardware.cores} cores of {hardware.instance}, and pays for the idle ones "
        "too."
    )
    possible_replicas = available_cores // (options.tp * options.pp)
    if possible_replicas > options.dp:
        yield Diagnosis("Run replicas on the idle cores", evidence, change={"dp": possible_replicas})
    layer_share = subject.time_share(subject.tables.ops.query("model_flops > 0 and weight_bytes > 0"))
    collective_share = subject.time_share(subject.tables.ops.query("limiter == 'link'"))
    if 2 * options.cores <= available_cores and layer_share > 0.5 and collective_share < NOTABLE_SHARE:
        yield Diagnosis("Split each layer over the idle cores", evidence, change={"tp": 2 * options.tp})


def collectives(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest trading tensor parallelism for replicas, where its collectives are slow."""
    options = subject.options
    rows = subject.tables.ops.query("limiter == 'link' and op in ('neuronscope.all_reduce', 'neuronscope.all_gather')")
    share = subject.time_share(rows)
    if share < NOTABLE_SHARE:
        return
    smaller_tp = power_of_two_at_most(options.tp - 1)
    yield Diagnosis(
        "Split each layer over fewer cores, to spend less on collectives",
        f"{plural(len(rows), 'collective')} among {options.tp} cores, of {format_seconds(rows['time_s'].mean())} on "
        f"average, take {format_share(share)} of the time.",
        change={"tp": smaller_tp, "dp": options.tp * options.dp // smaller_tp},
        reported_without_gain=True,
    )


def weight_updates(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest gradient accumulation, where updating the weights is a large part of a training step."""
    ops = subject.tables.ops
    is_update = ops["op"].isin(names_where(lambda entry: entry.is_update))
    share = subject.time_share(ops[is_update])
    if share >= NOTABLE_SHARE:
        cause = "The optimizer and averaging the gradients take" if subject.options.dp > 1 else "The optimizer takes"
        yield Diagnosis(
            "Accumulate gradients, to update the weights less often",
            f"{cause} {format_share(share)} of a step, whatever the batch. Accumulating makes the effective batch "
            "larger.",
            change={"grad_accum": min(4 * subject.options.grad_accum, MAX_GRAD_ACCUM)},
        )


def unbalanced_stages(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest tensor parallelism in place of a pipeline whose slowest stage holds the others up."""
    options = subject.options
    if options.pp == 1:
        return
    stage_ns = _stage_times_ns(subject)
    if stage_ns.mean() < (1 - 2 * NOTABLE_SHARE) * stage_ns.max():
        yield Diagnosis(
            "Split the layers instead, since the pipeline's stages are unbalanced",
            f"Stage {stage_ns.idxmax()} takes {format_seconds(stage_ns.max() / NS_PER_S)} and stage "
            f"{stage_ns.idxmin()} {format_seconds(stage_ns.min() / NS_PER_S)}, because a kernel cannot be divided "
            "between stages. The slowest sets the throughput.",
            change={"pp": 1, "tp": options.tp * options.pp},
            reported_without_gain=True,
        )


def pipeline_bubbles(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest more microbatches, up to two for each stage, where the stages wait for one another."""
    options = subject.options
    if options.pp == 1:
        return
    busy_ns = _stage_times_ns(subject).mean() * options.microbatches
    idle_share = 1 - busy_ns / subject.tables.record.device_ns
    most_microbatches = min(subject.batch, 2 * options.pp)
    counts = [count for count in range(options.microbatches + 1, most_microbatches + 1) if subject.batch % count == 0]
    if idle_share > 2 * NOTABLE_SHARE and counts:
        yield Diagnosis(
            "Fill the pipeline's bubbles with microbatches",
            f"With {plural(options.microbatches, 'microbatch')}, each stage idles for {format_share(idle_share)} of a "
            "call.",
            change={"microbatches": max(counts)},
        )


def _stage_times_ns(subject: Subject) -> pd.Series:
    """Return the time that each stage takes for one microbatch."""
    intervals = subject.tables.intervals.query("microbatch == 0").groupby("stage")
    return intervals["end_ns"].max() - intervals["start_ns"].min()
