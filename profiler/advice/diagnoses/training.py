"""Diagnoses of a training step: its update, its bubbles, and the time that it pays to save memory."""

from collections.abc import Iterator

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject
from neuronscope.profiler.analysis.activities import Activity
from neuronscope.runtime.ops import names_where
from neuronscope.traces.settings.options import MAX_GRAD_ACCUM
from neuronscope.traces.units import format_bytes, format_seconds, format_share, plural

_WORTH_A_FLAG_SHARE = 0.03
"""A change of one option that alters no result is worth trying from this share of the step."""


def weight_updates(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest gradient accumulation, where updating the weights is a large part of a training step."""
    ops = subject.tables.ops
    updates = ops[ops["op"].isin(names_where(lambda entry: entry.is_update))]
    shares = {activity: subject.share(activity, updates) for activity in (Activity.OPTIMIZER, Activity.COLLECTIVES)}
    if sum(shares.values()) < NOTABLE_SHARE:
        return
    activity = max(shares, key=shares.__getitem__)
    evidence = subject.describe_cost(activity)
    if activity is Activity.COLLECTIVES:
        evidence += f" {subject.describe_part(activity, updates)} is averaging the gradients."
    yield Diagnosis(
        "Accumulate gradients, to update the weights less often",
        f"{evidence} It is paid once a step, whatever the batch. Accumulating makes the effective batch larger.",
        activity=activity,
        change={"grad_accum": min(4 * subject.options.grad_accum, MAX_GRAD_ACCUM)},
    )


def replicated_optimizer(subject: Subject) -> Iterator[Diagnosis]:
    options = subject.options
    if options.dp > 1 and not options.zero and subject.share(Activity.OPTIMIZER) >= _WORTH_A_FLAG_SHARE:
        yield Diagnosis(
            "Shard the optimizer, so that each replica updates a part of the weights",
            f"{subject.describe_cost(Activity.OPTIMIZER)} All {options.dp:,} replicas make the same update.",
            activity=Activity.OPTIMIZER,
            change={"zero": 1},
        )


def sharded_weights(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest whole weights, where the step waits for the collectives of `--zero 3`."""
    ops = subject.tables.ops
    rows = ops[ops["op"].isin(names_where(lambda entry: entry.mesh_axis == "dp" and bool(entry.collective)))]
    if subject.options.zero == 3 and subject.share(Activity.COLLECTIVES, rows) >= _WORTH_A_FLAG_SHARE:
        yield Diagnosis(
            "Keep whole weights on each replica",
            f"{subject.describe_cost(Activity.COLLECTIVES)} {subject.describe_part(Activity.COLLECTIVES, rows)} is "
            f"among the replicas, which gather the weights and scatter the gradients for every batch. "
            f"{_describe_room(subject)}",
            activity=Activity.COLLECTIVES,
            change={"zero": 1},
        )


def recomputation(subject: Subject) -> Iterator[Diagnosis]:
    tables = subject.tables
    time_s = tables.step_parts.get("recomputation", 0)
    if tables.share_of_whole(time_s) < _WORTH_A_FLAG_SHARE:
        return
    yield Diagnosis(
        "Recompute less, and save more for the backward pass",
        f"Recomputation takes {format_seconds(time_s)} of the step. {_describe_room(subject)}",
        change={"recompute": "none" if subject.options.recompute == "selective" else "selective"},
    )


def _describe_room(subject: Subject) -> str:
    summary = subject.tables.summary
    free_bytes = (summary.memory_capacity_bytes or 0) - (summary.peak_memory_bytes or 0)
    return f"The fullest {subject.words.core} has {format_bytes(max(free_bytes, 0))} free."


def replicated_tokens(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest sequence parallelism, where every rank repeats the norms and additions between the split layers."""
    options = subject.options
    if not subject.is_training or options.ranks == 1 or options.sequence_parallel:
        return
    activity = max((Activity.ELEMENTWISE, Activity.SPILLS), key=subject.share)
    if subject.share(Activity.ELEMENTWISE) + subject.share(Activity.SPILLS) >= NOTABLE_SHARE:
        yield Diagnosis(
            "Split the tokens between the layers",
            f"{subject.describe_cost(activity)} All {options.ranks} {subject.words.core}s of a layer compute the same "
            "norms and residual additions, and save the same inputs.",
            activity=activity,
            change={"sequence_parallel": True},
        )


def bubbles(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest more and smaller batches, or fewer stages, where the stages wait for one another."""
    options = subject.options
    if not subject.is_training or subject.share(Activity.BUBBLES) < NOTABLE_SHARE:
        return
    evidence = f"{subject.describe_cost(Activity.BUBBLES)} {_explain_bubbles(subject)}"
    smaller = [batch for batch in range(1, subject.batch) if subject.batch % batch == 0]
    if smaller:
        title, change = "Divide the step into more and smaller batches", subject.with_batch(smaller[-1])
    else:
        title = "Accumulate more batches, which makes the global batch larger"
        change = {"grad_accum": min(max(4 * options.pp, 2 * options.grad_accum), MAX_GRAD_ACCUM)}
    yield Diagnosis(title, evidence, activity=Activity.BUBBLES, change=change)
    stages = max(count for count in range(1, options.pp) if options.pp % count == 0)
    yield Diagnosis(
        "Use fewer stages, and more replicas",
        evidence,
        activity=Activity.BUBBLES,
        change={"pp": stages} | subject.with_replicas(options.dp * options.pp // stages),
        reported_without_gain=True,
    )


def _explain_bubbles(subject: Subject) -> str:
    options = subject.options
    fill_share = (options.pp - 1) / (options.grad_accum + options.pp - 1)
    explanation = (
        f"With {plural(options.grad_accum, 'batch')}, even {options.pp} equal stages idle for "
        f"{format_share(fill_share)} of a step, while the pipeline fills and drains."
    )
    slowest = max(subject.tables.stages, key=lambda stage: stage.busy_s)
    fastest = min(subject.tables.stages, key=lambda stage: stage.busy_s)
    if fastest.busy_s < (1 - NOTABLE_SHARE) * slowest.busy_s:
        explanation += (
            f" These are not equal: stage {slowest.stage} is busy for {format_seconds(slowest.busy_s)}, and stage "
            f"{fastest.stage} for {format_seconds(fastest.busy_s)}."
        )
    return explanation
