"""Softmax and the norms."""

from math import prod

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ir.storage import FORMATS
from neuronscope.runtime.ops.work import ElementPass, Work, cost_rule


def softmax_sweeps(elements: int, row: int, dtype: str) -> tuple[ElementPass, ...]:
    return (
        ElementPass("reduce", elements, dtype, row=row),  # the maximum
        ElementPass("function", elements, dtype, 3, row=row),  # subtract it, exponentiate and add up
        ElementPass("scale", elements, dtype, row=row),
    )


@cost_rule("_softmax _log_softmax _safe_softmax")
def softmax_work(node: Node) -> Work:
    source = node["self"]
    row = source.shape[node["dim"]] if source.shape else 1
    return Work(softmax_sweeps(source.elements, row, source.dtype), reduced=row)


def _normalize(node: Node, row: int, *, statistics_flops: int, affine_per_row: bool) -> Work:
    elements, dtype = node["input"].elements, node["input"].dtype
    affine = sum(node.get(name) is not None for name in ("weight", "bias"))
    steps = [ElementPass("reduce", elements, dtype, statistics_flops, row=None if affine_per_row else row)]
    if affine_per_row:  # The scale and shift merge into those of the normalization.
        return Work((*steps, ElementPass("scale", elements, dtype, 2)), reduced=row)
    steps.append(ElementPass("scale", elements, dtype, statistics_flops - 1, row=row))
    return Work((*steps, *[ElementPass("add", elements, dtype, row=row)] * affine), reduced=row)


@cost_rule("layer_norm native_layer_norm")
def layer_norm_work(node: Node) -> Work:
    return _normalize(node, prod(node["normalized_shape"]), statistics_flops=3, affine_per_row=False)


@cost_rule("rms_norm _fused_rms_norm")
def rms_norm_work(node: Node) -> Work:
    return _normalize(node, prod(node["normalized_shape"]), statistics_flops=2, affine_per_row=False)


@cost_rule("group_norm native_group_norm")
def group_norm_work(node: Node) -> Work:
    row = prod(node["input"].shape[1:]) // (node.get("num_groups") or node["group"])
    return _normalize(node, row, statistics_flops=3, affine_per_row=True)


BATCH_NORM_OPS = ("aten.batch_norm", "aten.native_batch_norm", "aten._native_batch_norm_legit_no_training")


@cost_rule(" ".join((*BATCH_NORM_OPS, "_native_batch_norm_legit", "instance_norm")))
def batch_norm_work(node: Node) -> Work:
    source = node["input"]
    if node.get("training") or node.get("use_input_stats"):
        row = prod(source.shape[2:]) * (source.shape[0] if node.get("training") else 1)
        return _normalize(node, row, statistics_flops=3, affine_per_row=True)
    return Work((ElementPass("scale", source.elements, source.dtype, 2),))


@cost_rule("_weight_norm_interface")
def weight_norm_work(node: Node) -> Work:
    source = node["v"]
    steps = ElementPass("reduce", source.elements, source.dtype, 2), ElementPass("scale", source.elements, source.dtype)
    return Work(steps, reduced=source.elements // max(node["g"].elements, 1))


@cost_rule("neuronscope.quantize")
def quantize_work(node: Node) -> Work:
    """Find each group's largest magnitude, then scale by it."""
    source, storage = node["self"], FORMATS[node["to"]]
    if not storage.scale_bits:
        return Work((ElementPass("copy", source.elements, source.dtype),))
    steps = ElementPass("reduce", source.elements, source.dtype), ElementPass("scale", source.elements, source.dtype)
    return Work(steps, reduced=storage.group or prod(source.shape[axis] for axis in node["axes"]))
