"""Diagnoses of how the work is spread over cores and pipeline stages."""

from collections.abc import Iterator
from math import gcd
from statistics import fmean

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Change, Diagnosis, Subject
from neuronscope.profiler.analysis.activities import Activity
from neuronscope.runtime.ops import names_where
from neuronscope.traces.units import format_seconds, plural


def idle_cores(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest more replicas or wider tensor parallelism, where the instance has cores to spare."""
    options = subject.options
    hardware = subject.tables.record.hardware
    cores = f"{subject.words.core}s"
    available_cores = hardware.cores or options.cores
    evidence = (
        f"This uses {options.cores} of the {hardware.cores} {cores} of {hardware.instance}, and pays for the idle "
        "ones too."
    )
    possible_replicas = available_cores // (options.ranks * options.pp)
    if possible_replicas > options.dp and subject.tables.record.replicas_share_job:
        # The script's batch sets the number of replicas, and --dp does not.
        yield Diagnosis(
            f"Give DataParallel a piece of the batch for each idle {subject.words.core}",
            f"{evidence} It fills them with {possible_replicas} pieces of the traced size, unless its device_ids "
            "leave some out.",
        )
    elif possible_replicas > options.dp:
        yield Diagnosis(f"Run replicas on the idle {cores}", evidence, change=subject.with_replicas(possible_replicas))
    layers = subject.tables.ops.query("model_flops > 0 and weight_bytes > 0")
    layer_share = subject.tables.share_of_rows(float(layers["time_s"].sum()))
    collective_share = subject.share(Activity.COLLECTIVES)
    most_tp = available_cores // (options.pp * options.dp)
    wider = [tp for tp in subject.device.recommended_tp() if options.ranks < tp <= most_tp]
    if wider and layer_share > 0.5 and collective_share < NOTABLE_SHARE:
        at_least_double = next((tp for tp in wider if tp >= 2 * options.ranks), wider[-1])
        yield Diagnosis(
            f"Split each layer over the idle {cores}", evidence, change=_split_over(subject, at_least_double)
        )


def _widest_tp(subject: Subject, most: int) -> int:
    """Return the largest degree up to `most` that the runtime supports."""
    return max((tp for tp in subject.device.recommended_tp() if tp <= most), default=1)


def _split_over(subject: Subject, ranks: int) -> Change:
    """Return the change that splits each layer over this many cores, and keeps as much of `--ep` as divides them."""
    ep = gcd(subject.options.ep, ranks)
    if ep == subject.options.ep:
        return {"tp": ranks // ep}
    return {"tp": ranks // ep, "ep": ep}


def expert_layout(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest another way to share the experts among the same cores, where they take much of the time."""
    options = subject.options
    ops = subject.tables.ops
    rows = ops[ops["op"].isin(names_where(lambda entry: entry.routes_to_experts))]
    shares = {activity: subject.share(activity, rows) for activity in (Activity.MATMUL, Activity.WEIGHTS)}
    if subject.experts is None or subject.is_training or sum(shares.values()) < NOTABLE_SHARE:
        return
    activity = max(shares, key=shares.__getitem__)
    cost = f"{subject.describe_cost(activity)} {subject.describe_part(activity, rows)} is in the experts."
    if options.ep > 1:
        yield Diagnosis(
            "Slice every expert, instead of dividing the experts",
            f"{cost} With --ep, each core needs room for choices that mostly go to other cores.",
            activity=activity,
            change={"tp": options.ranks, "ep": 1},
        )
    if options.tp % 2 == 0 and subject.experts % (2 * options.ep) == 0:
        yield Diagnosis(
            "Divide the experts among the cores, and slice each one less",
            f"{cost} Each is cut into {options.tp} slices, and narrow slices fill the tiles poorly.",
            activity=activity,
            change={"tp": options.tp // 2, "ep": 2 * options.ep},
        )


def collectives(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest trading tensor parallelism for replicas, where its collectives are slow."""
    options = subject.options
    ops = subject.tables.ops
    in_layers = names_where(lambda entry: entry.mesh_axis == "tp" and bool(entry.collective) and not entry.is_update)
    rows = ops[(ops["limiter"] == "link") & ops["op"].isin(in_layers)]
    if subject.share(Activity.COLLECTIVES, rows) < NOTABLE_SHARE:
        return
    cores = f"{subject.words.core}s"
    smaller_tp = _widest_tp(subject, options.ranks - 1)
    runs = options.grad_accum * options.microbatches  # A row's time covers all of its runs.
    yield Diagnosis(
        f"Split each layer over fewer {cores}, to spend less on collectives",
        f"{subject.describe_cost(Activity.COLLECTIVES)} {subject.describe_part(Activity.COLLECTIVES, rows)} is "
        f"{plural(len(rows) * runs, 'collective')} among {options.ranks} {cores}, "
        f"of {format_seconds(rows['time_s'].mean() / runs)} on average.",
        activity=Activity.COLLECTIVES,
        change=_split_over(subject, smaller_tp) | subject.with_replicas(options.ranks * options.dp // smaller_tp),
        reported_without_gain=True,
    )


def unbalanced_stages(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest tensor parallelism in place of a pipeline whose slowest stage holds the others up."""
    if subject.is_training or not _is_unbalanced(subject):
        return
    slowest = max(subject.tables.stages, key=lambda stage: stage.busy_s)
    fastest = min(subject.tables.stages, key=lambda stage: stage.busy_s)
    yield _without_pipeline(
        subject,
        "Split the layers instead, since the pipeline's stages are unbalanced",
        f"Stage {slowest.stage} is busy for {format_seconds(slowest.busy_s)} and stage {fastest.stage} for "
        f"{format_seconds(fastest.busy_s)}, because a kernel cannot be divided between stages. The slowest sets the "
        "throughput.",
    )


def pipeline_bubbles(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest more microbatches, or no pipeline, where the stages wait for one another."""
    options = subject.options
    if subject.is_training or subject.share(Activity.BUBBLES) < NOTABLE_SHARE:
        return
    most_microbatches = min(subject.batch, 2 * max(options.pp, options.microbatches))
    counts = [count for count in range(options.microbatches + 1, most_microbatches + 1) if subject.batch % count == 0]
    if counts:
        yield Diagnosis(
            "Fill the pipeline's bubbles with microbatches",
            f"{subject.describe_cost(Activity.BUBBLES)} With {plural(options.microbatches, 'microbatch')}, each stage "
            "idles while the pipeline fills and drains. More of them shorten that, but each streams the weights again.",
            activity=Activity.BUBBLES,
            change={"microbatches": max(counts)},
            reported_without_gain=True,
        )
    if not _is_unbalanced(subject):
        yield _without_pipeline(
            subject,
            f"Split each layer over the {subject.words.core}s, so that no stage waits",
            "A stage idles until the one before it has a result, while ranks that share a layer work at once.",
        )


def _is_unbalanced(subject: Subject) -> bool:
    busy_s = [stage.busy_s for stage in subject.tables.stages]
    return bool(busy_s) and fmean(busy_s) < (1 - 2 * NOTABLE_SHARE) * max(busy_s)


def _without_pipeline(subject: Subject, title: str, reason: str) -> Diagnosis:
    options = subject.options
    tp = _widest_tp(subject, options.ranks * options.pp)
    change: Change = {"pp": 1, **_split_over(subject, tp)}
    if options.cores // tp > options.dp:  # Replicas take the cores that no supported degree can.
        change["dp"] = options.cores // tp
    if options.microbatches > 1:
        change["microbatches"] = 1
    return Diagnosis(
        title,
        f"{subject.describe_cost(Activity.BUBBLES)} {reason}",
        activity=Activity.BUBBLES,
        change=change,
        reported_without_gain=True,
    )
