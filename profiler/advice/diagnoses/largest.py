"""What can be said of any activity. The largest one gets this advice when no other diagnosis speaks to it."""

from dataclasses import asdict
from typing import Any

from neuronscope.profiler.advice.subject import Change, Diagnosis, Subject, layer_name, part_of_that
from neuronscope.profiler.analysis.activities import Activity
from neuronscope.traces.units import format_number, format_share

_TITLES_AND_REMEDIES = {
    Activity.MATMUL: (
        "Do less arithmetic, or do it on a faster device",
        "Fewer or narrower layers, shorter inputs, more {core}s or a newer chip shorten it; `neuron-profile sweep` "
        "compares the last two.",
    ),
    Activity.ATTENTION: (
        "Compute fewer attention scores",
        "Its work grows with heads × queries × keys, so attend over fewer positions (a lower resolution, a window or "
        "pooled keys), or use fewer and wider heads.",
    ),
    Activity.ELEMENTWISE: (
        "Do less element-wise work",
        "{slow_elements}, so each pass over a large tensor counts. "
        "Use a cheaper activation or norm, or apply it where the tensor is smaller.",
    ),
    Activity.REARRANGING: (
        "Rearrange less data",
        "Transposes, copies and concatenations do no arithmetic. Keep one layout from layer to layer.",
    ),
    Activity.OPTIMIZER: (
        "Update fewer weights, or keep less state for each",
        "Its time depends on the weights, whatever the batch. Freeze layers, or use an optimizer with less state.",
    ),
    Activity.WEIGHTS: (
        "Stream fewer weights on each {core}",
        "Every call reads them again. Store them in fewer bits, split them over more {core}s, or use a chip with more "
        "bandwidth.",
    ),
    Activity.CACHE: (
        "Keep a smaller cache",
        "Every step reads all of it. Use a shorter context, a sliding window or fewer key and value heads, or split "
        "the heads over more {core}s.",
    ),
    Activity.SPILLS: (
        "Keep activations smaller",
        "Results that leave the chip are written to memory and read back. Use a narrower type or smaller inputs.",
    ),
    Activity.OTHER_TRAFFIC: (
        "Read and write smaller tensors",
        "This is the traffic of inputs, outputs and gradients. Use a narrower type, or do more work in each call.",
    ),
    Activity.COLLECTIVES: (
        "Send less between {core}s",
        "Use fewer {core}s for one copy of the model, send a narrower type, or choose an instance with faster links.",
    ),
    Activity.HOST_FALLBACK: (
        "Replace the operators that fall back to the host",
        "`neuron-profile debug` lists them all.",
    ),
    Activity.BUBBLES: (
        "Use fewer pipeline stages",
        "A stage idles until the one before it has a result.",
    ),
    Activity.LAUNCH: (
        "Do more work in each call",
        "It is paid on every call, however small the input, so use a larger batch or join several models into one.",
    ),
    Activity.HOST_COPIES: (
        "Copy smaller inputs and outputs",
        "Pass them in a narrower type, and have the model return only what you use.",
    ),
}
"""The names in braces are those of the device's vocabulary."""
_NOT_IN_LAYERS = (Activity.BUBBLES, Activity.LAUNCH, Activity.HOST_COPIES)
_GAIN_FROM_CASTING = (Activity.ATTENTION, Activity.ELEMENTWISE, Activity.REARRANGING, Activity.SPILLS)


def largest_activity(subject: Subject) -> Diagnosis:
    """Say where the largest activity's time is spent, why, and what would shorten it."""
    activity = subject.tables.largest_activity
    title, remedy = (text.format_map(asdict(subject.words)) for text in _TITLES_AND_REMEDIES[activity])
    sentences = [subject.describe_cost(activity)]
    change = None
    if activity not in _NOT_IN_LAYERS:
        group, share = _largest_group(subject, activity)
        sentences.append(f"{part_of_that(share)} is in {layer_name(group)} ({group['op']}).")
        sentences += _explain(subject, activity, group)
        change = _narrower_type(subject, activity, group)
    if change:
        remedy += " It works on FP32 values, and 16 bits are cheaper."
    return Diagnosis(
        title,
        " ".join([*sentences, remedy]),
        activity=activity,
        change=change,
        costs_accuracy=True,
        reported_without_gain=True,
    )


def _largest_group(subject: Subject, activity: Activity) -> tuple[Any, float]:
    """Return the group of like operators with most of an activity's time, and its share of that time."""
    tables = subject.tables
    times_s = tables.activity_times_by_row[activity].groupby(tables.ops["group"]).sum()
    group = tables.groups.set_index("group").loc[times_s.idxmax()]
    return group, float(times_s.max() / times_s.sum())


def _explain(subject: Subject, activity: Activity, group: Any) -> list[str]:
    """Say what holds back a group of matmuls or of attention, if the figures show it."""
    if activity not in (Activity.MATMUL, Activity.ATTENTION) or group["engine"] != "tensor":
        return []
    busy_ns = subject.tables.lane_busy_ns.loc[group["row"]]
    limiter = group["limiter"]
    words = subject.words
    if limiter in ("vector", "scalar") and busy_ns["tensor"]:
        steps = "softmax and copies keep" if activity is Activity.ATTENTION else "element-wise steps keep"
        return [
            f"Its {steps} {words.parts[limiter]} busy for "
            f"{format_number(busy_ns[limiter] / busy_ns['tensor'])} times as long as {words.parts['tensor']}, so "
            "faster matmuls would not help."
        ]
    peak_flops_per_s = subject.tables.record.hardware.peak_flops_per_s["tensor"][group["engine_dtype"]]
    share_of_peak = group["tensor_flops"] / group["time_s"] / peak_flops_per_s
    return [f"It runs at {format_share(share_of_peak)} of {words.possessive('tensor')} peak."]


def _narrower_type(subject: Subject, activity: Activity, group: Any) -> Change | None:
    gains_from_casting = activity in _GAIN_FROM_CASTING
    if gains_from_casting and group["dtype"] == "fp32" and subject.options.auto_cast != "all":
        if subject.device.matmul_dtype("bf16") == "fp32" and subject.device.matmul_dtype("fp16") == "fp16":
            return {"auto_cast": "all", "auto_cast_type": "fp16"}  # A T4 has no BF16.
        return {"auto_cast": "all"}
    return None
