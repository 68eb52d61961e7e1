"""Why an operator has its bound, in words."""

from collections.abc import Mapping
from typing import Any

from neuronscope.traces.schema import OVERHEAD_ROW
from neuronscope.traces.units import format_number
from neuronscope.viewer.wording.labels import LANE_NAMES


def explain_bound(op: Mapping[str, Any], *, is_fused: bool, is_measured: bool) -> str:
    """Explain the bound of a row of the operator table, in that row's own numbers."""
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
    reason = _explain_roofline(op, is_fused=is_fused)
    surprise = None if is_measured else _explain_time(op)
    return f"{reason} {surprise}" if surprise else reason


def _explain_roofline(op: Mapping[str, Any], *, is_fused: bool) -> str:
    if op["ridge"] is None:
        return "It only moves data: memory-bound."
    if op["intensity"] is None:
        return "All its data stays on chip, so it moves no bytes: compute-bound."
    side = "under" if op["bound"] == "memory" else "over"
    whose = "These are its kernel's figures, for" if is_fused else "That is for"
    return (
        f"{format_number(op['intensity'])} FLOP/byte is {side} the ridge of {format_number(op['ridge'])}: "
        f"{op['bound']}-bound. {whose} the {LANE_NAMES[op['engine']]} engine in {op['engine_dtype']}."
    )


def _explain_time(op: Mapping[str, Any]) -> str | None:
    """Explain an emulated time that is not what the operator's bound would suggest."""
    if not op["time_s"]:
        return "It adds no time, because it is free in its kernel or hides behind DMA."
    if op["bound"] == "memory" and op["limiter"] != "dma":
        engine = LANE_NAMES[op["limiter"]]
        return f"Yet the {engine} engine set its time, through padding, prefetched weights or slower instructions."
    if op["bound"] == "compute" and op["limiter"] == "dma":
        return "Yet DMA set its time, through small transfers or a queue of weights."
    return None
