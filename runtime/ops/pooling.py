"""Pooling and resampling."""

from math import prod

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.convolution import per_axis, positions_read
from neuronscope.runtime.ops.work import ElementPass, Work, ceil_div, cost_rule


def _axes(node: Node) -> int:
    return next(axes for axes in (1, 2, 3) if f"{axes}d" in node.op)


def _pool(node: Node, visits: int, reads: dict[str, int]) -> Work:
    output = node.output
    steps = [ElementPass("reduce", visits, output.dtype)]
    if "avg" in node.op:
        steps.append(ElementPass("scale", output.elements, output.dtype))
    return Work(tuple(steps), reads=reads, reduced=visits // max(output.elements, 1))


@cost_rule("max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d")
def pool_work(node: Node) -> Work:
    source, output, axes = node["self"], node.output, _axes(node)
    window = per_axis(node["kernel_size"], axes)
    strides = per_axis(node.get("stride") or window, axes)
    paddings, dilations = per_axis(node.get("padding", 0), axes), per_axis(node.get("dilation", 1), axes)
    touched = map(positions_read, source.shape[-axes:], output.shape[-axes:], window, strides, paddings, dilations)
    return _pool(
        node,
        output.elements * prod(map(min, window, source.shape[-axes:])),
        {"self": prod(source.shape[:-axes]) * prod(touched)},
    )


@cost_rule("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_pool_work(node: Node) -> Work:
    source, axes = node["self"], _axes(node)
    visits = prod(
        sum(ceil_div((index + 1) * length, outputs) - index * length // outputs for index in range(outputs))
        for length, outputs in zip(source.shape[-axes:], node.output.shape[-axes:], strict=True)
    )
    return _pool(node, prod(source.shape[:-axes]) * visits, {})


@cost_rule(" ".join(f"upsample_nearest{axes}d _upsample_nearest_exact{axes}d" for axes in (1, 2, 3)))
def nearest_work(node: Node) -> Work:
    source, output = node.operands[0], node.output
    read = prod(map(min, source.shape, output.shape))
    return Work((ElementPass("copy", output.elements, output.dtype),), reads={"self": read})


@cost_rule(
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
def interpolation_work(node: Node) -> Work:
    source, output = node.operands[0], node.output
    taps = (4 if "cubic" in node.op else 2) ** _axes(node)
    visits = max(output.elements * taps, source.elements if node.op.endswith("_aa") else 0)
    return Work((ElementPass("combine", visits, output.dtype, 2),), reads={"self": visits})


@cost_rule("grid_sampler_2d grid_sampler_3d")
def grid_sample_work(node: Node) -> Work:
    output = node.output
    visits = output.elements * {0: 2, 1: 1, 2: 4}[node["interpolation_mode"]] ** _axes(node)
    steps = (ElementPass("combine", visits, output.dtype, 2),)
    return Work(steps, "anchor", reads={"input": visits}, gathered={"input": output.shape[1]})
