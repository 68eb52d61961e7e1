"""Diagnoses of time spent on the host: launches, copies, and operators that fall back to it."""

from collections.abc import Iterator
from math import ceil

import pandas as pd

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject, layer_name
from neuronscope.profiler.analysis.activities import Activity
from neuronscope.traces.schema import HOST_ACTIVITIES
from neuronscope.traces.units import NS_PER_S, NS_PER_US, format_seconds, plural

_MAX_BATCH_DOUBLINGS = 8


def launch_overhead(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest a larger batch, where the fixed cost of a call is a large part of its latency."""
    share = subject.share(Activity.LAUNCH)
    if share <= 2.5 * NOTABLE_SHARE:
        return
    # The batch is doubled until the work would take over four times as long as the overhead.
    work_share = max(1 - share, 2**-_MAX_BATCH_DOUBLINGS)
    doublings = min(ceil(4 * share / work_share).bit_length(), _MAX_BATCH_DOUBLINGS)
    batch = subject.fitting_batch(subject.batch * 2**doublings)
    evidence = f"{subject.describe_cost(Activity.LAUNCH)} That time is the same however small the input."
    if subject.is_on_gpu:
        gap = format_seconds(subject.device.constants.kernel_gap_us * NS_PER_US / NS_PER_S)
        evidence += f" Each kernel costs {gap}, even in a CUDA graph."
    yield Diagnosis(
        "Use a larger batch, to share the launch overhead",
        evidence,
        activity=Activity.LAUNCH,
        change={"batch": batch} if batch > subject.batch else None,
    )


def _returns_logits(subject: Subject) -> bool:
    return subject.workload.phase in ("prefill", "decode") and subject.options.sampling != "device"


def logits_copy(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest choosing the token on the device, where a language model's logits are slow to copy."""
    record = subject.tables.record
    if not _returns_logits(subject) or record.output_copy_ns <= NOTABLE_SHARE / 2 * record.latency_ns:
        return
    yield Diagnosis(
        "Choose the token on the device",
        f"{subject.describe_cost(Activity.HOST_COPIES)} The logits and any other outputs take "
        f"{format_seconds(record.output_copy_ns / NS_PER_S)} to reach the host, where only an id for each sample is "
        "needed. The host's own sampling is not timed, so a real server gains more.",
        activity=Activity.HOST_COPIES,
        change={"sampling": "device"},
    )


def host_copies(subject: Subject) -> Iterator[Diagnosis]:
    """Point out inputs and outputs that are slow to copy between the host and the device."""
    record = subject.tables.record
    if subject.share(Activity.HOST_COPIES) <= 2 * NOTABLE_SHARE:
        return
    if record.input_copy_ns > record.output_copy_ns:
        tensors, copy_ns, remedy = "inputs", record.input_copy_ns, "Pass them in a narrower type."
    elif _returns_logits(subject):
        return  # `logits_copy` speaks to these.
    else:
        tensors, copy_ns = "outputs", record.output_copy_ns
        remedy = "Have the model return only what you use, such as the top logits."
    yield Diagnosis(
        f"Copy smaller {tensors}",
        f"{subject.describe_cost(Activity.HOST_COPIES)} The {tensors} take {format_seconds(copy_ns / NS_PER_S)} to "
        f"pass between host and device. {remedy}",
        activity=Activity.HOST_COPIES,
    )


def host_fallback(subject: Subject) -> Iterator[Diagnosis]:
    """Point out the operators that run on the host, with what they cost."""
    rows = subject.tables.ops.query("limiter == 'host'")
    if rows.empty:
        return
    spans = subject.tables.intervals.query("lane == 'host'")
    times_s = (spans["end_ns"] - spans["start_ns"]).groupby(spans["activity"]).sum() / NS_PER_S
    times_s /= subject.tables.record.concurrent_stages
    to_host_s, compute_s, to_device_s, launch_s = (times_s.get(activity, 0) for activity in HOST_ACTIVITIES)
    launches = int((spans["activity"] == "launch").sum())
    slowest = rows.loc[rows["time_s"].idxmax()]
    place = slowest["source"] if pd.notna(slowest["source"]) else layer_name(slowest)
    verb = "spends" if len(rows) == 1 else "spend"
    yield Diagnosis(
        "Replace the operators that fall back to the host",
        f"{subject.describe_cost(Activity.HOST_FALLBACK)} {plural(len(rows), 'operator')} {verb} "
        f"{format_seconds(compute_s)} computing, "
        f"{format_seconds(to_host_s + to_device_s)} copying, and {format_seconds(launch_s)} on "
        f"{plural(launches, 'further launch')}. The slowest is {slowest['op']} ({slowest['host_reason']}) at {place}. "
        "`neuron-profile debug` lists them all.",
        activity=Activity.HOST_FALLBACK,
    )
