"""The names and colours that every view shares. This module imports nothing heavy."""

from neuronscope.traces.units import UNKNOWN, format_number, is_unknown
from neuronscope.traces.vocabulary import Vocabulary

# A bound is the roofline's verdict. The first three colours come from Okabe and Ito's palette for colour-blind readers.
# Time on the host and overhead have no place on the roofline, and go by their limiter's word and colour.
BOUND_COLOURS = {
    "memory": "#2B8FD0",
    "compute": "#E69F00",
    "communication": "#CC79A7",
    "host": "#96694A",
    "overhead": "#8C8C8C",
    "idle": "#B4B4B4",
    "unclassified": "#A89F7C",
}
BOUND_NAMES = {
    "memory": "memory-bound",
    "compute": "compute-bound",
    "communication": "communication",
    "host": "on the host",
    "overhead": "overhead",
    "idle": "idle",
    "unclassified": "unclassified",
}
# A limiter is the hardware that was waited for, and so is a lane of the timeline. The engines are shades of green.
LIMITER_COLOURS = {
    "tensor": "#17876A",
    "vector": "#7DB83A",
    "scalar": "#5CC9B4",
    "gpsimd": "#6B7A1E",
    "kernels": BOUND_COLOURS["unclassified"],
    "dma": "#8266D4",
    "link": "#CF4A40",
    "host": BOUND_COLOURS["host"],
    "overhead": BOUND_COLOURS["overhead"],
    "idle": BOUND_COLOURS["idle"],
    "unclassified": BOUND_COLOURS["unclassified"],
}
STEP_PART_COLOURS = {
    "forward": "#5D6B98",
    "backward": "#A65FB5",
    "recomputation": "#E8C547",
    "optimizer": "#9FB0E0",
    "collective": LIMITER_COLOURS["link"],
    "bubbles": LIMITER_COLOURS["idle"],
    "overhead": LIMITER_COLOURS["overhead"],
}
PASS_NAMES = {"forward": "forward pass", "backward": "backward pass", "optimizer": "update"}
REQUEST_PART_COLOURS = {
    "queue": "#E8C547",
    "prefill": "#5D6B98",
    "decode": "#5CC9B4",
    "stalled": "#CF4A40",
    "padding": "#A9ADB3",
}
# These are listed from the bottom of a stack up. None is a bound's colour, and neighbours differ in lightness too.
MEMORY_COLOURS = {
    "weights": "#5d6b98",
    "optimizer state": "#9fb0e0",
    "gradients": "#7a4fa3",
    "cache": "#009E73",
    "inputs": "#b8a98a",
    "outputs": "#8a6d3b",
    "saved activations": "#f0a878",
    "activations": "#D55E00",
    "tiles": "#b4bac4",
    # A measurement does not say what a buffer holds.
    "allocated earlier": "#5d6b98",
    "allocated while recording": "#D55E00",
}
MAX_NAMES = 8


def short_op(op: str) -> str:
    """Return an operator's name without its namespace. Every variant of attention is called "attention"."""
    name = op.removeprefix("aten.").removeprefix("neuronscope.")
    if "scaled_dot_product" in name or "flex_attention" in name:
        return "attention_backward" if "backward" in name else "attention"
    return name.strip("_")


def counted_op(op: str, count: int) -> str:
    """Return an operator's short name with its count, such as "linear ×12"."""
    return f"{short_op(op)} ×{count}" if count > 1 else short_op(op)


def describe_module(module: str | None) -> str:
    return module or "(top level)"


def describe_limiter(limiter: str | None, words: Vocabulary) -> str:
    return words.lanes.get(limiter, limiter) if limiter else UNKNOWN


def describe_step_part(part: str) -> str:
    return "exposed communication" if part == "collective" else part


def limiter_colour(limiter: str | None) -> str:
    return LIMITER_COLOURS[limiter or "unclassified"]


def describe_bound(bound: str | None, limiter: str | None) -> str:
    """Name an operator's bound. Host time and overhead have no place on the roofline, and go by their limiter."""
    if bound:
        return bound
    if limiter is not None and limiter in ("host", "overhead"):
        return limiter
    return UNKNOWN


def describe_intensity(intensity: float | None, ridge: float | None, bound: str | None) -> str:
    """Give an operator's FLOP/byte. It is "on-chip" if no bytes move, and "-" if the operator has no roof."""
    if intensity and not is_unknown(intensity):
        return format_number(intensity)
    if bound in (None, UNKNOWN) or is_unknown(ridge):
        return "-"
    return "on-chip" if is_unknown(intensity) else "0"


def describe_ridge(ridge: float | None) -> str:
    return "-" if ridge is None else format_number(ridge)


def describe_origin(origin: str) -> str:
    return "emulated estimate" if origin == "emulated" else origin


def describe_unmodelled(names: list[str], origin: str = "emulated") -> str:
    """Warn of the operators that have no cost rule."""
    if origin != "measured":
        return f"Unmodelled operators, whose arithmetic is unknown, so the time is too low: {', '.join(names)}."
    listed = ", ".join(names[:MAX_NAMES])
    if len(names) > MAX_NAMES:
        listed += f", and {len(names) - MAX_NAMES} more"
    return f"Operators without a cost rule, whose FLOPs are unknown: {listed}."
