"""Why an operator has its bound, in words and in figures that a reader can check."""

from collections.abc import Mapping
from typing import Any

from neuronscope.traces.schema import OVERHEAD_ROW, ProgramRecord
from neuronscope.traces.units import format_bandwidth, format_bytes, format_flops, format_number, format_seconds
from neuronscope.traces.vocabulary import Vocabulary, vocabulary_of
from neuronscope.viewer.wording.labels import short_op

Operator = Mapping[str, Any]
"""An operator is a row of the operator table, with None for each unknown value."""

_INFERRED_BOUNDS = {
    "memory": "Such a kernel does few FLOPs for each byte: memory-bound.",
    "compute": "Its grid is wide, and it ran too long for a short inner axis: compute-bound.",
}


def describe_fusion(op: Operator) -> str | None:
    """Say whose kernel an operator rides in. Return None for one that leads its own."""
    return f"fused into {short_op(op['fused_into'])}" if op["fused_into"] else None


def describe_recorded(op: Operator) -> list[str]:
    """Give a measured kernel's inferred kind, and the work and rate of one that has no place on the roofline."""
    remarks = [f"{op['inferred_kind']} (inferred)"] if op["inferred_kind"] else []
    if op["hbm_bytes"] is None and op["ridge"] is None and op["min_bytes"] and op["duration_s"]:
        if op["engine"] == "tensor" and op["roof_flops"]:  # A matmul's bytes alone would make it look starved.
            verb = "does"
            work = f"{format_flops(op['roof_flops'])} at {format_flops(op['roof_flops'] / op['duration_s'])}/s"
        else:
            verb = "moves"
            work = f"{format_bytes(op['min_bytes'])} at {format_bandwidth(op['min_bytes'] / op['duration_s'])}"
        remarks.append(f"the slowest {verb} {work}" if op.get("count", 1) > 1 else work)
    return remarks


def explain_intensity(words: Vocabulary) -> str:
    return (
        f"Intensity is one operator's FLOPs over its {words.memory} traffic. Under its {words.any_engine} ridge, it is "
        "memory-bound."
    )


def explain_bound(op: Operator, record: ProgramRecord) -> str:
    """Explain an operator's bound in its own numbers, and why its limiter differs if it does."""
    words = vocabulary_of(record)
    is_measured = record.measured is not None
    if op["op"] == OVERHEAD_ROW:
        if is_measured:
            return "Time in which no operator ran."
        return "The device's start and finish, and the gaps between kernels."
    if op["inferred_kind"]:
        bound = _INFERRED_BOUNDS.get(op["bound"], "Its bound needs shapes.")
        return f"It could not be counted, and its kind, {op['inferred_kind']}, is inferred from its name. {bound}"
    if op["bound"] is None and is_measured:
        return "Its bound is unknown: that needs its FLOPs, its bytes and the device's peaks."
    if op["limiter"] == "host":
        return f"It falls back to the host ({op['host_reason']}). Its time includes its copies and the next launch."
    if op["bound"] is None:
        return "It has no cost rule, so its arithmetic and its bound are unknown, and its time is too low."
    if op["bound"] == "communication":
        return f"It passes data between {words.core}s: communication-bound."
    reason = _explain_roofline(op, words)
    surprise = None if is_measured else _explain_limiter(op, words)
    return f"{reason} {surprise}" if surprise else reason


def _explain_roofline(op: Operator, words: Vocabulary) -> str:
    if op["ridge"] is None and op["flops"]:
        return "Its arithmetic is folded into another instruction of its kernel, so only its bytes count: memory-bound."
    if op["ridge"] is None:
        return "It only moves data: memory-bound."
    if op["intensity"] is None:
        return "All its data stays on chip, so it moves no bytes: compute-bound."
    side = "under" if op["bound"] == "memory" else "over"
    return (
        f"{format_number(op['intensity'])} FLOP/byte is {side} {words.possessive(op['engine'])} ridge of "
        f"{format_number(op['ridge'])}: {op['bound']}-bound."
    )


def _explain_limiter(op: Operator, words: Vocabulary) -> str | None:
    """Explain an emulated time that is not what the operator's bound would suggest."""
    memory = words.parts["dma"]
    if not op["time_s"]:
        return f"It adds no time, because it is free in its kernel or hides behind {memory}."
    if op["limiter"] == "dma":
        if op["bound"] == "memory":
            return None
        if op["fused_into"] or not op["hbm_bytes"]:
            return f"Yet {memory} set its time, because its kernel as a whole waits for its data."
        return f"Yet {memory} set its time, through {words.slow_traffic}."
    if op["bound"] == "compute" and op["limiter"] == op["engine"]:
        return None
    return f"Yet {words.parts[op['limiter']]} set its time, because {_why_engine_limits(op, words)}."


def _why_engine_limits(op: Operator, words: Vocabulary) -> str:
    if op["engine"] is None:
        return words.busy_without_flops
    if op["limiter"] != op["engine"]:
        return "its copies and element-wise steps there take longer than the FLOPs that the roofline counts"
    if op["padded_flops"] and op["padded_flops"] >= 1.25 * op["tensor_flops"]:
        return f"{words.padding} makes {format_number(op['padded_flops'] / op['tensor_flops'])} times the work"
    if op["weight_bytes"] and op["engine"] == "tensor":
        return words.hidden_weights
    return "its transfers hide behind its kernel's instructions, which run below the peak"


def describe_own_time(op: Operator, words: Vocabulary, busy_s: Mapping[str, float]) -> str:
    """Give an operator's time, and say why if a lane is busy with it for longer."""
    time = format_seconds(op["time_s"])
    longer = [words.lanes[lane] for lane, lane_s in busy_s.items() if lane_s > 1.01 * op["time_s"]]
    if longer:
        return f"{time} (its other work on {' and '.join(longer)} hides behind other operators)"
    return time


def detail_rows(op: Operator, record: ProgramRecord, busy_s: Mapping[str, float]) -> dict[str, str]:
    """Write out the arithmetic behind one operator's bound, by name. `busy_s` is its busy time on each lane."""
    hardware = record.hardware
    words = vocabulary_of(record)
    rows = {}
    if op["intensity"] is not None and op["ridge"] is not None:
        division = f"{format_flops(op['roof_flops'])} ÷ {format_bytes(op['roof_bytes'])}"
        rows["Intensity"] = f"{division} = {format_number(op['intensity'])} FLOP/byte"
    if op["ridge"] is not None:
        peak = format_flops(hardware.peak_flops_per_s[op["engine"]][op["engine_dtype"]])
        division = f"{peak}/s ÷ {format_bandwidth(hardware.bandwidth_bytes_per_s)}"
        engine = f"{words.lanes[op['engine']]}, {op['engine_dtype']}"
        rows["Ridge"] = f"{division} = {format_number(op['ridge'])} FLOP/byte ({engine})"
    if op["min_bytes"] and op["hbm_bytes"] is not None:
        rows["Traffic"] = f"{format_bytes(op['hbm_bytes'])}; unfused, it would move {format_bytes(op['min_bytes'])}"
    if recorded := describe_recorded(op):
        rows["Kernel"] = "; ".join(recorded)
    busy = [f"{words.lanes[lane]} {format_seconds(time_s)}" for lane, time_s in busy_s.items() if time_s]
    if busy:
        rows["Busy"] = " · ".join(busy)
    return rows
