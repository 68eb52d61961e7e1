"""Element-wise arithmetic.

To add an element-wise operator, add its name to the first declaration under the rule that fits it. It is then costed,
sharded, differentiated and counted in measured traces.
"""

import numpy as np
from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops.axes import elementwise_axes
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.pointwise import function_work, one_pass
from neuronscope.runtime.ops.registry import declare, declare_measured
from neuronscope.runtime.ops.signature import Arguments, Signature, node_with_result
from neuronscope.runtime.ops.work import ElementPass, Work
from neuronscope.traces.settings.dtypes import FLOATS, SIZE_BYTES


def _rebuild(op: str, named: Arguments, dtype: str | None = None) -> Node:
    """Build a node whose result has the operands' broadcast shape and, by default, their promoted type."""
    views = [value for value in named.values() if isinstance(value, View)]
    shape = np.broadcast_shapes(*(view.shape for view in views))
    widest = max(views, key=_promotion_rank)
    return node_with_result(op, named, shape, dtype or widest.dtype, traits=("pointwise",))


def _promotion_rank(view: View) -> tuple[bool, bool, int]:
    """A tensor outranks a scalar, a float outranks an integer, and a wide type outranks a narrow one."""
    return bool(view.shape), view.dtype in FLOATS, SIZE_BYTES[view.dtype]


def _rebuild_predicate(op: str, named: Arguments) -> Node:
    is_in_place = op.endswith("_")
    return _rebuild(op, named, None if is_in_place else "bool")


_SIGNATURE = Signature("self other third", _rebuild)
_PREDICATE_SIGNATURE = Signature("self other third", _rebuild_predicate)

ELEMENTWISE = Operator(
    family="elementwise",
    work=function_work,
    axes=elementwise_axes,
    has_elementwise_gradient=True,
    signature=_SIGNATURE,
)
_WHERE_TAGGED = replace(ELEMENTWISE, axes=None, has_elementwise_gradient=False)
"""These are sharded and differentiated element by element only in the overloads that PyTorch tags as pointwise."""

declare("silu elu leaky_relu softplus hardtanh hardsigmoid", ELEMENTWISE)
declare("relu", ELEMENTWISE, saves="result")
declare("celu hardshrink softshrink", ELEMENTWISE, signature=None)
declare("gelu mish threshold hardswish", ELEMENTWISE)
declare("selu log_sigmoid_forward _prelu_kernel", ELEMENTWISE, signature=None)
declare("rrelu_with_noise", _WHERE_TAGGED, signature=None)

# These get `function_work` from PyTorch's pointwise tag. With no rule of their own, a user may register another cost.
declare(
    "abs sign pow sqrt rsqrt expm1 log log1p log2 sin cos erf reciprocal floor ceil round nan_to_num",
    _WHERE_TAGGED,
    work=None,
)
declare("exp tanh sigmoid", _WHERE_TAGGED, work=None, saves="result")
declare_measured(
    "threshold_backward gelu_backward silu_backward tanh_backward sigmoid_backward hardtanh_backward "
    "hardswish_backward leaky_relu_backward elu_backward native_dropout_backward mse_loss_backward",
    _SIGNATURE,
)


def arithmetic_work(node: Node) -> Work:
    flops_each = 1 if node.get("alpha", 1) == 1 else 2
    return one_pass(node, alone="scale", together="add", flops_each=flops_each)


declare("neg", ELEMENTWISE, work=arithmetic_work, saves="indices")
declare("add", ELEMENTWISE, work=arithmetic_work, saves="indices", sums_operands=True, passes_gradient_on=True)
declare("sub", ELEMENTWISE, work=arithmetic_work, saves="indices", sums_operands=True)
declare("rsub", ELEMENTWISE, work=arithmetic_work, saves="indices")
declare(
    "mul", ELEMENTWISE, work=arithmetic_work, saves="other factor", factors=("self", "other"), is_linear_in_self=True
)


def selection_work(node: Node) -> Work:
    """Count a division, a comparison, or a choice between values."""
    return one_pass(node, alone="scale", together="combine")


declare(
    "remainder fmod maximum minimum bitwise_and bitwise_or bitwise_not bitwise_xor",
    ELEMENTWISE,
    work=selection_work,
)
declare("clamp clamp_min clamp_max", ELEMENTWISE, work=selection_work, is_idempotent=True)
declare("div", ELEMENTWISE, work=selection_work, saves="operands if several")
declare("where", ELEMENTWISE, work=selection_work, saves="indices")
declare(
    "isnan isinf logical_and logical_or logical_not logical_xor",
    ELEMENTWISE,
    work=selection_work,
    signature=_PREDICATE_SIGNATURE,
)
declare("isfinite", ELEMENTWISE, work=selection_work, signature=None, is_kept_whole=True)
declare("eq ne lt le gt ge", ELEMENTWISE, work=selection_work, signature=_PREDICATE_SIGNATURE)
declare("floor_divide", _WHERE_TAGGED, work=selection_work, axes=elementwise_axes)
declare("masked_fill", _WHERE_TAGGED, work=selection_work, axes=elementwise_axes, saves="indices", is_idempotent=True)
declare("tril triu", _WHERE_TAGGED, work=selection_work, saves="indices", is_idempotent=True)
declare("complex polar", _WHERE_TAGGED, work=selection_work, signature=None)


def three_operand_work(node: Node) -> Work:
    """Count two passes, because an engine combines only two tensors at a time."""
    return Work(one_pass(node, alone="scale", together="add").steps * 2)


declare("addcmul addcdiv lerp", ELEMENTWISE, work=three_operand_work)
declare("linalg_cross affine_grid_generator", _WHERE_TAGGED, work=three_operand_work, signature=None)


def gated_work(node: Node) -> Work:
    elements, dtype = node.output.elements, node.output.dtype
    return Work((ElementPass("function", elements, dtype), ElementPass("add", elements, dtype)))


declare("glu", _WHERE_TAGGED, work=gated_work, signature=None)


def masking_work(node: Node) -> Work:
    """Count an operator that gives a mask beside its result."""
    return one_pass(node, alone="scale", together="combine", flops_each=2)


declare("native_dropout", ELEMENTWISE, work=masking_work, saves="result")
declare(
    "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask",
    _WHERE_TAGGED,
    work=masking_work,
    signature=None,
)
