"""Convolution of any rank: plain, grouped, dilated and transposed."""

from math import prod

from neuronscope.runtime.ir.graph import Argument, Node
from neuronscope.runtime.ops.axes import Axes
from neuronscope.runtime.ops.entry import Operator, Quantization
from neuronscope.runtime.ops.registry import declare, declare_measured
from neuronscope.runtime.ops.signature import Arguments, Signature, backward_node, node_with_result
from neuronscope.runtime.ops.work import ElementPass, Matmul, Pairing, Step, Work


def per_axis(value: int | tuple[int, ...], axes: int) -> tuple[int, ...]:
    """Expand a stride, a padding or the like to one value for each axis, if one value was given for all."""
    values = value if isinstance(value, tuple) else (value,)
    return values * axes if len(values) == 1 else values


def positions_read(length: int, outputs: int, window: int, stride: int, padding: int, dilation: int = 1) -> int:
    """Count the input positions on one axis that some window touches. A stride wider than the window skips some."""
    if dilation == 1 and stride <= window:
        return max(0, min(length, (outputs - 1) * stride + window - padding))
    taps = {start * stride + tap * dilation - padding for start in range(outputs) for tap in range(window)}
    return sum(0 <= position < length for position in taps)


def convolution_work(node: Node) -> Work:
    source, output = node["input"], node.output
    groups = node["groups"]
    window = node["weight"].shape[2:]
    taps = prod(window)
    strides, paddings, dilations = (per_axis(node[name], len(window)) for name in ("stride", "padding", "dilation"))
    inner = source.shape[1] // groups
    columns = output.shape[1] // groups

    reads = {}
    if node["transposed"]:  # Each input position is spread over one window of the output.
        rows = source.shape[0] * prod(source.shape[2:])
    else:
        rows = output.shape[0] * prod(output.shape[2:])
        touched = map(positions_read, source.shape[2:], output.shape[2:], window, strides, paddings, dilations)
        reads["input"] = prod(source.shape[:2]) * prod(touched)

    steps: list[Step] = []
    if taps > 1 and strides == window and set(dilations) == {1} and not node["transposed"]:
        # Windows that do not overlap are patches. Once rearranged, they make one plain matmul.
        steps.append(ElementPass("transpose", reads["input"], source.dtype))
        steps.append(Matmul(rows, inner * taps, columns, source.dtype, groups=groups))
    else:
        steps.append(Matmul(rows, inner, columns, source.dtype, taps=taps, groups=groups))
    if node.get("bias"):
        steps.append(ElementPass("bias", output.elements, output.dtype))
    return Work(tuple(steps), "anchor", reads=reads, pairing=Pairing(("input",), ("weight",), groups, rows * columns))


def _quantization(node: Node) -> Quantization:
    """The weight has a scale for each output channel, and the input has one for each sample."""
    channel_axis = 1 if node["transposed"] else 0
    weight_axes = tuple(axis for axis in range(len(node["weight"].shape)) if axis != channel_axis)
    return Quantization("weight", weight_axes, "input", tuple(range(1, len(node["input"].shape))))


def _depthwise_axes(node: Node, axis: int) -> Axes | None:
    """Where each channel has a filter of its own, a slice of the channels needs only that slice of the input."""
    shape = node.output.shape
    if axis != 1 - len(shape) or not node["groups"] == shape[1] == node["input"].shape[1]:
        return None
    axes = {"input": axis, "weight": -len(shape)}
    return axes | {"bias": -1} if node.get("bias") else axes


def _depthwise_groups(node: Node) -> dict[str, Argument]:
    return {"groups": node.output.shape[1]}


def _absorbs_norm(node: Node) -> bool:
    return not node["transposed"]


def _rebuild(op: str, named: Arguments) -> Node:
    source_shape, weight_shape = named["input"].shape, named["weight"].shape
    window = weight_shape[2:]
    settings = [per_axis(named[name], len(window)) for name in ("stride", "padding", "dilation", "output_padding")]
    lengths = []
    for length, taps, stride, padding, dilation, extra in zip(source_shape[2:], window, *settings, strict=True):
        reach = (taps - 1) * dilation + 1 - 2 * padding
        if named["transposed"]:
            lengths.append((length - 1) * stride + reach + extra)
        else:
            lengths.append((length - reach) // stride + 1)
    channels = weight_shape[1] * named["groups"] if named["transposed"] else weight_shape[0]
    return node_with_result(op, named, (source_shape[0], channels, *lengths))


def _rebuild_backward(op: str, named: Arguments) -> Node:
    """The mask says which gradients are wanted. That of each factor needs the other factor."""
    grad = named.pop("grad")
    mask = named.pop("mask")
    wanted = [name for name, is_wanted in zip(("input", "weight"), mask, strict=False) if is_wanted]
    saved = [name for name in ("input", "weight") if wanted != [name]]
    return backward_node(op, _rebuild("aten.convolution", named), grad, wanted, saved)


_CONVOLUTION = Operator(family="convolution", work=convolution_work, multiplied=("input", "weight"))

declare(
    "convolution",
    _CONVOLUTION,
    axes=_depthwise_axes,
    restates_shape=_depthwise_groups,
    quantization=_quantization,
    absorbs_norm=_absorbs_norm,
    signature=Signature("input weight bias stride padding dilation transposed output_padding groups", _rebuild),
)
declare("_convolution", _CONVOLUTION, quantization=_quantization, absorbs_norm=_absorbs_norm)
declare_measured(
    "convolution_backward",
    Signature(
        "grad input weight sizes stride padding dilation transposed output_padding groups mask", _rebuild_backward
    ),
)
