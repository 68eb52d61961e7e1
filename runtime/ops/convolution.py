"""Convolution of any rank: plain, grouped, dilated and transposed."""

from math import prod

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.work import ElementPass, Matmul, Pairing, Step, Work, cost_rule


def per_axis(value: int | tuple[int, ...], axes: int) -> tuple[int, ...]:
    values = value if isinstance(value, tuple) else (value,)
    return values * axes if len(values) == 1 else values


def positions_read(length: int, outputs: int, window: int, stride: int, padding: int, dilation: int = 1) -> int:
    """Input positions along one axis that some window touches. A stride wider than the window skips some."""
    if dilation == 1 and stride <= window:
        return max(0, min(length, (outputs - 1) * stride + window - padding))
    taps = {start * stride + tap * dilation - padding for start in range(outputs) for tap in range(window)}
    return sum(0 <= position < length for position in taps)


@cost_rule("convolution _convolution")
def convolution_work(node: Node) -> Work:
    source, weight, output, groups = node["input"], node["weight"], node.output, node["groups"]
    window = weight.shape[2:]
    taps, axes = prod(window), len(window)
    strides, paddings, dilations = (per_axis(node[name], axes) for name in ("stride", "padding", "dilation"))
    inner, columns = source.shape[1] // groups, output.shape[1] // groups
    reads = {}
    if node["transposed"]:  # Each input position is spread over one window of the output.
        rows = source.shape[0] * prod(source.shape[2:])
    else:
        rows = output.shape[0] * prod(output.shape[2:])
        touched = map(positions_read, source.shape[2:], output.shape[2:], window, strides, paddings, dilations)
        reads["input"] = prod(source.shape[:2]) * prod(touched)
    steps: list[Step] = [Matmul(rows, inner, columns, source.dtype, taps=taps, groups=groups)]
    if taps > 1 and strides == window and set(dilations) == {1} and not node["transposed"]:
        # Windows that do not overlap are patches: rearranged, they make one plain product.
        patches = Matmul(rows, inner * taps, columns, source.dtype, groups=groups)
        steps = [ElementPass("transpose", reads["input"], source.dtype), patches]
    if node.get("bias"):
        steps.append(ElementPass("bias", output.elements, output.dtype))
    return Work(tuple(steps), "anchor", reads=reads, pairing=Pairing(("input",), ("weight",), groups, rows * columns))
