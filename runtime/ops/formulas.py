"""The operators that activations, norms and softmax are written out with, as NumPy formulas on a sample of rows.

The compiler runs a model's own spelling on such a sample to find out which function it is. No value of the model is
involved. Each row of a sample stands for a real row of `length` elements, in which its values repeat.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from neuronscope.runtime.ir.graph import Node, plain_name
from neuronscope.runtime.ops.axes import elementwise_axes
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.pointwise import function_work, one_pass
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.work import Work

Arguments = dict[str, Any]
"""These are a node's arguments, with a sample in place of each tensor, and with the real rows' `length`."""


class Formula(NamedTuple):
    compute: Callable[[Arguments], Any]
    """The function gives the result, or a tuple of them."""
    row_axes: Callable[[Node], tuple[int, ...]] | None = None
    """If the operator works along rows, the function gives the axes of its first operand that make up a row."""
    addends: tuple[str, ...] = ()
    """These arguments are added or subtracted."""
    factors: tuple[str, ...] = ()
    """The result is in proportion to each of these arguments."""
    is_copy: bool = False
    is_bounding: bool = False
    """It treats some range of values apart from the rest, so a sample may not show what it does."""


def mean(rows: Any) -> Any:
    return rows.mean(-1, keepdims=True)


def relu(rows: Any) -> Any:
    return np.maximum(rows, 0)


def sigmoid(rows: Any) -> Any:
    return 1 / (1 + np.exp(-rows))


def log_sum_exp(rows: Any, length: int) -> Any:
    return np.log(mean(np.exp(rows)) * length)


def root_mean_square_norm(rows: Any) -> Any:
    return rows / np.sqrt(mean(rows**2))


def standard_score(rows: Any) -> Any:
    return root_mean_square_norm(rows - mean(rows))


def _variance(named: Arguments) -> Any:
    correction = named.get("correction", int(named.get("unbiased", True)))
    return named["self"].var(-1, keepdims=True) * named["length"] / max(named["length"] - correction, 1)


def _vector_norm(named: Arguments) -> Any:
    order = named.get("ord", 2)
    return (mean(np.abs(named["self"]) ** order) * named["length"]) ** np.divide(1, order)


def _scaled_and_shifted(normalized: Any, named: Arguments) -> Any:
    return normalized * named.get("weight", 1) + named.get("bias", 0)


def _quotient(named: Arguments) -> Any:
    return np.nan if named.get("rounding_mode") else np.divide(named["self"], named["other"])


def _dims(node: Node) -> tuple[int, ...]:
    rank = len(node.operands[0].shape)
    dims = node.get("dim", ())
    if isinstance(dims, int):
        dims = (dims,)
    return tuple(dim % max(rank, 1) for dim in dims) or tuple(range(rank))


def _last_dims(node: Node) -> tuple[int, ...]:
    rank = len(node["input"].shape)
    return tuple(range(rank - len(node["normalized_shape"]), rank))


def _of_self(function: Callable[[Any], Any], **facts: Any) -> Formula:
    return Formula(lambda named: function(named["self"]), **facts)


def _of_both(choose: Callable[[Any, Any], Any]) -> Formula:
    return Formula(lambda named: 1.0 * choose(named["self"], named["other"]), is_bounding=True)


_BOTH = ("self", "other")
_COPY = _of_self(lambda rows: rows, is_copy=True)
_CLAMP = Formula(
    lambda named: np.clip(named["self"], named.get("min", -np.inf), named.get("max", np.inf)),
    addends=("min",),
    is_bounding=True,
)
_FORMULAS = {
    "to_copy": _COPY,
    "clone": _COPY,
    "add": Formula(lambda named: named["self"] + named.get("alpha", 1) * named["other"], addends=_BOTH),
    "sub": Formula(lambda named: named["self"] - named.get("alpha", 1) * named["other"], addends=_BOTH),
    "rsub": Formula(lambda named: named["other"] - named.get("alpha", 1) * named["self"], addends=_BOTH),
    "neg": _of_self(np.negative, addends=("self",)),
    "mul": Formula(lambda named: named["self"] * named["other"], factors=_BOTH),
    "div": Formula(_quotient, factors=("self",)),
    "addcmul": Formula(
        lambda named: named["self"] + named.get("value", 1) * named["tensor1"] * named["tensor2"],
        addends=("self",),
        factors=("tensor1", "tensor2"),
    ),
    "pow": Formula(lambda named: np.float_power(named["self"], named["exponent"])),
    "sqrt": _of_self(np.sqrt),
    "rsqrt": _of_self(lambda rows: 1 / np.sqrt(rows)),
    "reciprocal": _of_self(np.reciprocal),
    "abs": _of_self(np.abs),
    "exp": _of_self(np.exp),
    "exp2": _of_self(np.exp2),
    "log": _of_self(np.log),
    "tanh": _of_self(np.tanh, is_bounding=True),
    "sigmoid": _of_self(sigmoid, is_bounding=True),
    "relu": _of_self(relu, is_bounding=True),
    "clamp": _CLAMP,
    "clamp_min": _CLAMP,
    "maximum": _of_both(np.maximum),
    "gt": _of_both(np.greater),
    "ge": _of_both(np.greater_equal),
    "lt": _of_both(np.less),
    "le": _of_both(np.less_equal),
    "where": Formula(lambda named: np.where(named["condition"], named["self"], named["other"]), is_bounding=True),
    "masked_fill": Formula(lambda named: np.where(named["mask"], named["value"], named["self"]), is_bounding=True),
    "zeros_like": _of_self(np.zeros_like),
    "ones_like": _of_self(np.ones_like),
    "sum": Formula(lambda named: mean(named["self"]) * named["length"], _dims),
    "mean": _of_self(mean, row_axes=_dims),
    "amax": _of_self(lambda rows: rows.max(-1, keepdims=True), row_axes=_dims),
    "max": _of_self(lambda rows: (rows.max(-1, keepdims=True), np.nan), row_axes=_dims),
    "var": Formula(_variance, _dims),
    "std": Formula(lambda named: np.sqrt(_variance(named)), _dims),
    "var_mean": Formula(lambda named: (_variance(named), mean(named["self"])), _dims),
    "std_mean": Formula(lambda named: (np.sqrt(_variance(named)), mean(named["self"])), _dims),
    "linalg_vector_norm": Formula(_vector_norm, _dims),
    "logsumexp": Formula(lambda named: log_sum_exp(named["self"], named["length"]), _dims),
    "softmax": Formula(lambda named: np.exp(named["self"] - log_sum_exp(named["self"], named["length"])), _dims),
    "log_softmax": Formula(lambda named: named["self"] - log_sum_exp(named["self"], named["length"]), _dims),
    "rms_norm": Formula(
        lambda named: _scaled_and_shifted(root_mean_square_norm(named["input"]), named), _last_dims, factors=("weight",)
    ),
    "layer_norm": Formula(
        lambda named: _scaled_and_shifted(standard_score(named["input"]), named), _last_dims, ("bias",), ("weight",)
    ),
}
_BY_OPERATOR = {f"aten.{name}": formula for name, formula in _FORMULAS.items()}


@cache
def formula_named(op: str) -> Formula | None:
    """Return the formula of an operator or of its in-place form, or None if it has none."""
    return _BY_OPERATOR.get(plain_name(op))


def scaling_work(node: Node) -> Work:
    return one_pass(node, alone="scale", together="add")


# These two stand for any element-wise function of one tensor, and for one that only scales and shifts it.
_OF_ONE_TENSOR = Operator(family="elementwise", axes=elementwise_axes, has_elementwise_gradient=True)

declare("neuronscope.activation", _OF_ONE_TENSOR, work=function_work)
declare("neuronscope.scale_and_shift", _OF_ONE_TENSOR, work=scaling_work, saves="indices")
