"""Why an operator has its bound, in words and in figures that a reader can check."""

from collections.abc import Mapping
from typing import Any

from neuronscope.traces.schema import OVERHEAD_ROW, Hardware
from neuronscope.traces.units import format_bandwidth, format_bytes, format_flops, format_number, format_seconds
from neuronscope.viewer.wording.labels import LANE_NAMES, short_op

Operator = Mapping[str, Any]
"""An operator is a row of the operator table, with None for each unknown value."""


def describe_fusion(op: Operator) -> str | None:
    """Say whose kernel an operator rides in. Return None for one that leads its own."""
    return f"fused into {short_op(op['fused_into'])}" if op["fused_into"] else None


def explain_bound(op: Operator, *, is_measured: bool) -> str:
    """Explain an operator's bound in its own numbers, and why its limiter differs if it does."""
    if op["op"] == OVERHEAD_ROW:
        if is_measured:
            return "Time in which no operator ran."
        return "The device's start and finish, and the gaps between kernels."
    if op["bound"] is None and is_measured:
        return "Its bound is unknown: that needs its FLOPs, its bytes and the device's peaks."
    if op["limiter"] == "host":
        return f"It falls back to the host ({op['host_reason']}). Its time includes its copies and the next launch."
    if op["bound"] is None:
        return "It has no cost rule, so its arithmetic and its bound are unknown, and its time is too low."
    if op["bound"] == "communication":
        return "It passes data between cores: communication-bound."
    reason = _explain_roofline(op)
    surprise = None if is_measured else _explain_limiter(op)
    return f"{reason} {surprise}" if surprise else reason


def _explain_roofline(op: Operator) -> str:
    if op["ridge"] is None and op["flops"]:
        return "Its arithmetic is folded into another instruction of its kernel, so only its bytes count: memory-bound."
    if op["ridge"] is None:
        return "It only moves data: memory-bound."
    if op["intensity"] is None:
        return "All its data stays on chip, so it moves no bytes: compute-bound."
    side = "under" if op["bound"] == "memory" else "over"
    return (
        f"{format_number(op['intensity'])} FLOP/byte is {side} the {LANE_NAMES[op['engine']]} engine's ridge of "
        f"{format_number(op['ridge'])}: {op['bound']}-bound."
    )


def _explain_limiter(op: Operator) -> str | None:
    """Explain an emulated time that is not what the operator's bound would suggest."""
    if not op["time_s"]:
        return "It adds no time, because it is free in its kernel or hides behind DMA."
    if op["limiter"] == "dma":
        if op["bound"] == "memory":
            return None
        if op["fused_into"] or not op["hbm_bytes"]:
            return "Yet DMA set its time, because its kernel as a whole waits for memory."
        return "Yet DMA set its time, through its kernel's other traffic, small transfers or a queue of weights."
    if op["bound"] == "compute" and op["limiter"] == op["engine"]:
        return None
    return f"Yet the {LANE_NAMES[op['limiter']]} engine set its time, because {_why_engine_limits(op)}."


def _why_engine_limits(op: Operator) -> str:
    if op["engine"] is None:
        return "it copies data on chip"
    if op["limiter"] != op["engine"]:
        return "its copies and element-wise steps there take longer than the FLOPs that the roofline counts"
    if op["padded_flops"] and op["padded_flops"] >= 1.25 * op["tensor_flops"]:
        return f"padding to whole tiles makes {format_number(op['padded_flops'] / op['tensor_flops'])} times the work"
    if op["weight_bytes"] and op["engine"] == "tensor":
        return "its weights arrive early or during its arithmetic, which also pays for transposes and stalls"
    return "its transfers hide behind its kernel's instructions, which run below the peak"


def describe_own_time(op: Operator, busy_s: Mapping[str, float]) -> str:
    """Give an operator's time, and say why if a lane is busy with it for longer."""
    time = format_seconds(op["time_s"])
    longer = [LANE_NAMES[lane] for lane, lane_s in busy_s.items() if lane_s > 1.01 * op["time_s"]]
    if longer:
        return f"{time} (its other work on {' and '.join(longer)} hides behind other operators)"
    return time


def detail_rows(op: Operator, hardware: Hardware, busy_s: Mapping[str, float]) -> dict[str, str]:
    """Write out the arithmetic behind one operator's bound, by name. `busy_s` is its busy time on each lane."""
    rows = {}
    if op["intensity"] is not None and op["ridge"] is not None:
        division = f"{format_flops(op['roof_flops'])} ÷ {format_bytes(op['roof_bytes'])}"
        rows["Intensity"] = f"{division} = {format_number(op['intensity'])} FLOP/byte"
    if op["ridge"] is not None:
        peak = format_flops(hardware.peak_flops_per_s[op["engine"]][op["engine_dtype"]])
        division = f"{peak}/s ÷ {format_bandwidth(hardware.bandwidth_bytes_per_s)}"
        engine = f"{LANE_NAMES[op['engine']]}, {op['engine_dtype']}"
        rows["Ridge"] = f"{division} = {format_number(op['ridge'])} FLOP/byte ({engine})"
    if op["min_bytes"] and op["hbm_bytes"] is not None:
        rows["Traffic"] = f"{format_bytes(op['hbm_bytes'])}; unfused, it would move {format_bytes(op['min_bytes'])}"
    busy = [f"{LANE_NAMES[lane]} {format_seconds(time_s)}" for lane, time_s in busy_s.items() if time_s]
    if busy:
        rows["Busy"] = " · ".join(busy)
    return rows
