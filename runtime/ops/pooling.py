"""Pooling and resampling."""

from math import prod

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.convolution import per_axis, positions_read
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.signature import Arguments, Signature, node_with_result
from neuronscope.runtime.ops.work import ElementPass, Work, ceil_div

_POOLING = Operator(family="pooling")
_GRID_TAPS = {0: 2, 1: 1, 2: 4}
"""Along each axis, the bilinear, nearest and bicubic values of `interpolation_mode` read this many positions."""


def _spatial_axes(node: Node) -> int:
    """Return the number of spatial axes, which is in the operator's name."""
    return next(axes for axes in (1, 2, 3) if f"{axes}d" in node.op)


def _pool(node: Node, visits: int, reads: dict[str, int]) -> Work:
    """Count a reduction that visits input elements `visits` times in all."""
    output = node.output
    steps = [ElementPass("reduce", visits, output.dtype)]
    if "avg" in node.op:
        steps.append(ElementPass("scale", output.elements, output.dtype))
    return Work(tuple(steps), reads=reads, reduced=visits // max(output.elements, 1))


def pool_work(node: Node) -> Work:
    source, output = node["self"], node.output
    axes = _spatial_axes(node)
    window = per_axis(node["kernel_size"], axes)
    strides = per_axis(node.get("stride") or window, axes)
    paddings = per_axis(node.get("padding", 0), axes)
    dilations = per_axis(node.get("dilation", 1), axes)
    touched = map(positions_read, source.shape[-axes:], output.shape[-axes:], window, strides, paddings, dilations)
    visits = output.elements * prod(map(min, window, source.shape[-axes:]))
    return _pool(node, visits, {"self": prod(source.shape[:-axes]) * prod(touched)})


def _rebuild_pool_2d(op: str, named: Arguments) -> Node:
    shape = named["self"].shape
    window = per_axis(named["kernel_size"], 2)
    strides = per_axis(named.get("stride") or window, 2)
    paddings = per_axis(named["padding"], 2)
    lengths = [
        (length + 2 * padding - taps) // stride + 1
        for length, taps, stride, padding in zip(shape[-2:], window, strides, paddings, strict=True)
    ]
    return node_with_result(op, named, (*shape[:-2], *lengths))


declare("max_pool1d max_pool2d max_pool3d", _POOLING, work=pool_work, is_kept_whole=True)
declare(
    "max_pool2d_with_indices",
    _POOLING,
    work=pool_work,
    signature=Signature("self kernel_size stride padding dilation", _rebuild_pool_2d),
)
declare("max_pool3d_with_indices", _POOLING, work=pool_work)
declare(
    "avg_pool2d",
    _POOLING,
    work=pool_work,
    saves="indices",
    signature=Signature("self kernel_size stride padding", _rebuild_pool_2d),
)
declare("avg_pool3d", _POOLING, work=pool_work, saves="indices")


def adaptive_pool_work(node: Node) -> Work:
    source = node["self"]
    axes = _spatial_axes(node)
    lengths = zip(source.shape[-axes:], node.output.shape[-axes:], strict=True)
    visits_by_axis = [_adaptive_visits(length, outputs) for length, outputs in lengths]
    return _pool(node, prod(source.shape[:-axes]) * prod(visits_by_axis), {})


def _adaptive_visits(length: int, outputs: int) -> int:
    """Add up the lengths of the windows along one axis. Their ends are rounded outwards, so they may overlap."""
    return sum(ceil_div((index + 1) * length, outputs) - index * length // outputs for index in range(outputs))


declare("_adaptive_avg_pool2d", _POOLING, work=adaptive_pool_work, saves="indices")
declare("_adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d", _POOLING, work=adaptive_pool_work)


def nearest_work(node: Node) -> Work:
    source, output = node.operands[0], node.output
    read_elements = prod(map(min, source.shape, output.shape))
    return Work((ElementPass("copy", output.elements, output.dtype),), reads={"self": read_elements})


declare("upsample_nearest2d", _POOLING, work=nearest_work, saves="indices")
declare(
    "upsample_nearest1d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    _POOLING,
    work=nearest_work,
)


def interpolation_work(node: Node) -> Work:
    source, output = node.operands[0], node.output
    taps_per_axis = 4 if "cubic" in node.op else 2
    visits = output.elements * taps_per_axis ** _spatial_axes(node)
    if node.op.endswith("_aa"):  # Antialiasing reads every input element, however small the result.
        visits = max(visits, source.elements)
    return Work((ElementPass("combine", visits, output.dtype, flops_each=2),), reads={"self": visits})


declare("upsample_bilinear2d", _POOLING, work=interpolation_work, saves="indices")
declare(
    "upsample_linear1d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    _POOLING,
    work=interpolation_work,
)


def grid_sample_work(node: Node) -> Work:
    output = node.output
    visits = output.elements * _GRID_TAPS[node["interpolation_mode"]] ** _spatial_axes(node)
    steps = (ElementPass("combine", visits, output.dtype, flops_each=2),)
    return Work(steps, "anchor", reads={"input": visits}, gathered={"input": output.shape[1]})


declare("grid_sampler_2d grid_sampler_3d", _POOLING, work=grid_sample_work)
