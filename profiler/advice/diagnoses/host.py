"""Diagnoses of time spent on the host: launches, copies, and operators that fall back to it."""

from collections.abc import Iterator
from math import ceil

import pandas as pd

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject, layer_name
from neuronscope.traces.schema import HOST_ACTIVITIES
from neuronscope.traces.units import NS_PER_S, format_seconds, format_share, plural

_MAX_BATCH_DOUBLINGS = 8


def launch_overhead(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest a larger batch, where the fixed cost of a call is a large part of its latency."""
    record = subject.tables.record
    fixed_ns = record.launch_ns + int(subject.tables.ops.query("limiter == 'overhead'")["time_ns"].sum())
    if fixed_ns <= 2.5 * NOTABLE_SHARE * record.latency_ns:
        return
    # The batch is doubled until the work would take over four times as long as the overhead.
    work_ns = max(record.latency_ns - fixed_ns, 1)
    doublings = min(ceil(4 * fixed_ns / work_ns).bit_length(), _MAX_BATCH_DOUBLINGS)
    batch = subject.fitting_batch(subject.batch * 2**doublings)
    yield Diagnosis(
        "Use a larger batch, to share the launch overhead",
        f"Launch and synchronisation take {format_seconds(fixed_ns / NS_PER_S)}, or "
        f"{format_share(fixed_ns / record.latency_ns)} of the time, however small the input.",
        change={"batch": batch} if batch > subject.batch else None,
    )


def host_copies(subject: Subject) -> Iterator[Diagnosis]:
    """Point out inputs and outputs that are slow to copy between the host and the device."""
    record = subject.tables.record
    copies = (
        ("inputs", record.input_copy_ns, "Pass them in a narrower type."),
        ("outputs", record.output_copy_ns, "Have the model return only what you use, such as the top logits."),
    )
    for tensors, copy_ns, remedy in copies:
        if copy_ns > 2 * NOTABLE_SHARE * record.latency_ns:
            yield Diagnosis(
                f"Copy smaller {tensors}",
                f"Copying the {tensors} between host and device takes {format_seconds(copy_ns / NS_PER_S)}, or "
                f"{format_share(copy_ns / record.latency_ns)} of the time. {remedy}",
            )


def host_fallback(subject: Subject) -> Iterator[Diagnosis]:
    """Point out the operators that run on the host, with what they cost."""
    rows = subject.tables.ops.query("limiter == 'host'")
    if rows.empty:
        return
    spans = subject.tables.intervals.query("lane == 'host'")
    times_s = (spans["end_ns"] - spans["start_ns"]).groupby(spans["activity"]).sum() / NS_PER_S
    to_host_s, compute_s, to_device_s, launch_s = (times_s.get(activity, 0) for activity in HOST_ACTIVITIES)
    launches = int((spans["activity"] == "launch").sum())
    slowest = rows.loc[rows["time_s"].idxmax()]
    place = slowest["source"] if pd.notna(slowest["source"]) else layer_name(slowest)
    verb = "costs" if len(rows) == 1 else "cost"
    yield Diagnosis(
        "Replace the operators that fall back to the host",
        f"{plural(len(rows), 'operator')} on the host {verb} {format_seconds(rows['time_s'].sum())}, or "
        f"{format_share(subject.time_share(rows))} of the time: {format_seconds(compute_s)} computing, "
        f"{format_seconds(to_host_s + to_device_s)} copying, and {format_seconds(launch_s)} for "
        f"{plural(launches, 'further launch')}. The slowest is {slowest['op']} ({slowest['host_reason']}) at {place}. "
        "`neuron-profile debug` lists them all.",
    )
