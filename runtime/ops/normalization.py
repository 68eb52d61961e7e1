"""Softmax and the norms."""

from math import prod

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.axes import Axes, axes_except_dim
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.registry import declare, declare_measured
from neuronscope.runtime.ops.signature import Arguments, Signature, backward_node, node_with_result, rebuild_along_rows
from neuronscope.runtime.ops.work import ElementPass, Work


def softmax_passes(elements: int, row: int, dtype: str) -> tuple[ElementPass, ...]:
    return (
        ElementPass("reduce", elements, dtype, row=row),  # Find the maximum.
        ElementPass("function", elements, dtype, flops_each=3, row=row),  # Subtract it, exponentiate and add up.
        ElementPass("scale", elements, dtype, row=row),  # Divide by the sum.
    )


def softmax_work(node: Node) -> Work:
    source = node["self"]
    row = source.shape[node["dim"]] if source.shape else 1
    return Work(softmax_passes(source.elements, row, source.dtype), reduced=row)


def _rebuild_as_softmax(op: str, named: Arguments) -> Node:
    return rebuild_along_rows("aten._softmax", named)


def _rebuild_softmax_backward(op: str, named: Arguments) -> Node:
    grad = named.pop("grad")
    return backward_node(op, _rebuild_as_softmax(op, named), grad, wanted=["self"], saved=["self"])


_SOFTMAX = Operator(
    family="softmax",
    work=softmax_work,
    axes=axes_except_dim,
    saves="result",
    signature=Signature("self", rebuild_along_rows),
)

declare("_softmax _safe_softmax", _SOFTMAX, gives_probabilities=True)
declare("_log_softmax", _SOFTMAX, gives_log_probabilities=True)
declare_measured("_masked_softmax", Signature("self", _rebuild_as_softmax))
declare_measured("_softmax_backward_data _log_softmax_backward_data", Signature("grad self", _rebuild_softmax_backward))


def split_loss_work(node: Node) -> Work:
    """Count a log-sum-exp over each row, in FP32, and picking the target from it."""
    source = node["self"]
    row = source.shape[-1]
    return Work(softmax_passes(source.elements, row, "fp32"), reduced=row)


declare("neuronscope.logit_statistics", Operator(family="softmax", work=split_loss_work, needs_rank=True))
declare("neuronscope.loss_of_ranks", Operator(family="softmax", work=split_loss_work))


def _row_norm_work(node: Node, *, statistics_flops: int) -> Work:
    """Count a norm over the last axes, whose scale and shift vary along each row and so take a pass each."""
    elements, dtype = node["input"].elements, node["input"].dtype
    row = prod(node["normalized_shape"])
    steps = [
        ElementPass("reduce", elements, dtype, statistics_flops, row=row, can_split_rows=True),
        ElementPass("scale", elements, dtype, statistics_flops - 1, row=row, can_split_rows=True),
    ]
    for name in ("weight", "bias"):
        if node.get(name) is not None:
            steps.append(ElementPass("add", elements, dtype, row=row, can_split_rows=True))
    return Work(tuple(steps), reduced=row)


def _channel_norm_work(node: Node, row: int) -> Work:
    """Count a norm over channels, whose scale and shift merge into those of the normalization itself."""
    elements, dtype = node["input"].elements, node["input"].dtype
    steps = ElementPass("reduce", elements, dtype, flops_each=3), ElementPass("scale", elements, dtype, flops_each=2)
    return Work(steps, reduced=row)


def layer_norm_work(node: Node) -> Work:
    return _row_norm_work(node, statistics_flops=3)


def rms_norm_work(node: Node) -> Work:
    return _row_norm_work(node, statistics_flops=2)


def group_norm_work(node: Node) -> Work:
    groups = node.get("num_groups") or node["group"]
    return _channel_norm_work(node, row=prod(node["input"].shape[1:]) // groups)


def batch_norm_work(node: Node) -> Work:
    """Count a batch norm or an instance norm. With running statistics, either is only a scale and a shift."""
    source = node["input"]
    if node.get("training"):
        return _channel_norm_work(node, row=prod(source.shape[2:]) * source.shape[0])
    if node.get("use_input_stats"):
        return _channel_norm_work(node, row=prod(source.shape[2:]))
    return Work((ElementPass("scale", source.elements, source.dtype, flops_each=2),))


def weight_norm_work(node: Node) -> Work:
    source = node["v"]
    steps = (
        ElementPass("reduce", source.elements, source.dtype, flops_each=2),
        ElementPass("scale", source.elements, source.dtype),
    )
    return Work(steps, reduced=source.elements // max(node["g"].elements, 1))


def _row_norm_axes(node: Node, axis: int) -> Axes | None:
    return {"input": axis} if axis < -len(node["normalized_shape"]) else None


def _rebuild_norm(op: str, named: Arguments) -> Node:
    """Every kernel for batch norm is counted as the same operator. By default a row norm covers the last axis."""
    shape = named["input"].shape
    counted_op = "aten.batch_norm" if "batch" in op else op
    return node_with_result(counted_op, {"normalized_shape": shape[-1:]} | named, shape)


def _rebuild_norm_backward(op: str, named: Arguments) -> Node:
    grad = named.pop("grad")
    forward = _rebuild_norm(op.removesuffix("_backward"), named | {"training": True})
    return backward_node(op, forward, grad, wanted=("input", "weight"), saved=("input", "weight"))


_NORM = Operator(family="normalization")
_LAYER_NORM = replace(_NORM, work=layer_norm_work, axes=_row_norm_axes)
_BATCH_NORM = replace(_NORM, work=batch_norm_work, is_foldable_norm=True)
_BATCH_NORM_SIGNATURE = Signature("input weight bias running_mean running_var training", _rebuild_norm)

declare("layer_norm", _LAYER_NORM, is_kept_whole=True)
declare("native_layer_norm", _LAYER_NORM, signature=Signature("input normalized_shape weight bias", _rebuild_norm))
declare("rms_norm", _NORM, work=rms_norm_work, axes=_row_norm_axes, is_kept_whole=True)
declare(
    "_fused_rms_norm",
    _NORM,
    work=rms_norm_work,
    axes=_row_norm_axes,
    signature=Signature("input normalized_shape weight", _rebuild_norm),
)
declare("group_norm", _NORM, work=group_norm_work, is_kept_whole=True)
declare(
    "native_group_norm",
    _NORM,
    work=group_norm_work,
    signature=Signature("input weight bias _ _ _ group", _rebuild_norm),
)
declare("batch_norm", _BATCH_NORM, is_kept_whole=True)
declare("native_batch_norm", _BATCH_NORM, signature=_BATCH_NORM_SIGNATURE)
declare("_native_batch_norm_legit_no_training", _BATCH_NORM)
declare("_native_batch_norm_legit", _NORM, work=batch_norm_work)
declare("instance_norm", _NORM, work=batch_norm_work, is_kept_whole=True)
declare("_weight_norm_interface", _NORM, work=weight_norm_work)
declare("renorm", Operator(), is_idempotent=True)

declare_measured("cudnn_batch_norm miopen_batch_norm", _BATCH_NORM_SIGNATURE)
declare_measured(
    "native_layer_norm_backward", Signature("grad input normalized_shape _ _ weight", _rebuild_norm_backward)
)
declare_measured("native_batch_norm_backward", Signature("grad input weight", _rebuild_norm_backward))
declare_measured(
    "cudnn_batch_norm_backward miopen_batch_norm_backward", Signature("input grad weight", _rebuild_norm_backward)
)

# These work on constants, so they run when the program is loaded and need no cost.
declare("neuronscope.fold_norm_weight neuronscope.fold_norm_bias", Operator(family="norm folding"))
