"""The names and colours that every view shares. It imports nothing heavy."""

from neuronscope.traces.units import UNKNOWN, format_number, is_unknown

# From Okabe and Ito's palette for colour-blind readers. Each is legible on white and on black.
CAUSE_COLOURS = {
    "compute": "#E69F00",
    "memory": "#2B8FD0",
    "communication": "#CC79A7",
    "overhead": "#8C8C8C",
    "unclassified": "#A89F7C",
}
# From the bottom of a stack up. None is a cause's colour, and neighbours differ in lightness too.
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
}
MAX_NAMES = 8
LANE_NAMES = {
    "tensor": "Tensor",
    "vector": "Vector",
    "scalar": "Scalar",
    "gpsimd": "GpSimd",
    "kernels": "Kernels",
    "dma": "DMA",
    "link": "Link",
    "host": "Host",
}
LANE_CAUSES = dict.fromkeys(LANE_NAMES, "compute") | {
    "kernels": "unclassified",
    "dma": "memory",
    "link": "communication",
    "host": "overhead",
}


def short_op(op: str) -> str:
    name = op.removeprefix("aten.").removeprefix("neuronscope.")
    return "attention" + "_backward" * ("backward" in name) if "scaled_dot_product" in name else name.strip("_")


def counted_op(op: str, count: int) -> str:
    return short_op(op) + (f" ×{count}" if count > 1 else "")


def describe_limiter(limiter: str | None) -> str:
    return LANE_NAMES.get(limiter, limiter) if limiter else UNKNOWN


def describe_bound(bound: str | None, limiter: str | None) -> str:
    """An operator on the host has no place on the device's roofline."""
    return bound or (limiter if limiter and limiter in ("host", "overhead") else UNKNOWN)


def describe_intensity(intensity: float | None, ridge: float | None, bound: str | None) -> str:
    if intensity and not is_unknown(intensity):
        return format_number(intensity)
    return "-" if bound in (None, UNKNOWN) or is_unknown(ridge) else "on-chip" if is_unknown(intensity) else "0"


def describe_origin(origin: str) -> str:
    return "emulated estimate" if origin == "emulated" else origin


def describe_unmodelled(names: list[str], origin: str = "emulated") -> str:
    if origin == "measured":
        more = f", and {len(names) - MAX_NAMES} more" * (len(names) > MAX_NAMES)
        return f"Operators without a cost rule, whose time is unclassified: {', '.join(names[:MAX_NAMES])}{more}."
    return f"Unmodelled operators, whose arithmetic is unknown, so the time is too low: {', '.join(names)}."
