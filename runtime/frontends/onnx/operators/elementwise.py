"""Arithmetic, comparisons, activations and casts."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from neuronscope.runtime.frontends.onnx.known import is_known, is_scalar, number


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Tensor, Tensor], Any]:
    """Pass a known scalar as the Python number that the model had, so that the compiler can recognise its formula."""

    def as_operand(value: Tensor, other: Tensor) -> Any:
        return number(value) if is_scalar(value) and not is_known(other) and value.dim() <= other.dim() else value

    return lambda a, b: function(as_operand(a, b), as_operand(b, a))


def _divide(a: Tensor, b: Tensor) -> Any:
    if a.is_floating_point():
        return _binary(operator.truediv)(a, b)
    return torch.div(a, b, rounding_mode="trunc")


def _power(base: Tensor, exponent: Tensor) -> Any:
    return _binary(operator.pow)(base, exponent).to(base.dtype)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    limits = [number(limit) if is_scalar(limit) else limit for limit in (min, max)]
    if any(isinstance(limit, Tensor) for limit in limits):
        return torch.clamp(x, min, max)
    return x if limits == [None, None] else torch.clamp(x, *limits)


def _larger(a: Tensor, b: Tensor) -> Tensor:
    """A known bound is passed as a number, so that a norm that keeps its variance above zero is still recognised."""
    if is_scalar(a):
        a, b = b, a
    return a.clamp(min=number(b)) if is_scalar(b) and b.dim() <= a.dim() else torch.maximum(a, b)


def _cast(x: Tensor, to: torch.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if to.is_floating_point and to.itemsize == 1 and x.dtype != to:
        if not saturate:
            raise NotImplementedError("with FP8 that does not saturate")
        x = x.float().clamp(torch.finfo(to).min, torch.finfo(to).max)
    return x.to(to)


def _is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return x.isinf()
    if detect_negative or detect_positive:
        return x.isposinf() if detect_positive else x.isneginf()
    return torch.zeros_like(x, dtype=torch.bool)


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if abs(alpha - 1 / 6) < 1e-7 and beta == 0.5:
        return functional.hardsigmoid(x)
    return (x * alpha + beta).clamp(0, 1)


def _parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    has_slope_for_each_channel = x.dim() > 1 and slope.shape[1 - x.dim() :] == (slope.numel(), *[1] * (x.dim() - 2))
    if x.is_floating_point() and (slope.numel() == 1 or has_slope_for_each_channel):
        return functional.prelu(x, slope.flatten())
    return torch.where(x < 0, x * slope, x)


def _dropout(
    x: Tensor, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, outputs: tuple[str, ...]
) -> tuple[Tensor, ...]:
    share = 0.5 if ratio is None else number(ratio)
    if training_mode is not None and number(training_mode) and share:
        return torch.native_dropout(x, share, True)
    return (x, torch.ones_like(x, dtype=torch.bool)) if any(outputs[1:]) else (x,)


def _shift(x: Tensor, places: Tensor, *, direction: str) -> Tensor:
    return x << places if direction == "LEFT" else x >> places


_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg Reciprocal Relu Round"
_SAME_NAME += " Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
_SAME_NAME += " Digamma Erfc Erfinv Expm1 Lgamma Log1p"  # ONNX lacks these, so tf2onnx leaves TensorFlow's own.

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    "Not": _unary(torch.logical_not),
    "BitwiseNot": _unary(torch.bitwise_not),
    "HardSwish": _unary(functional.hardswish),
    "Mish": _unary(functional.mish),
    "Softplus": _unary(functional.softplus),
    "Softsign": _unary(functional.softsign),
    "Add": _binary(operator.add),
    "Sub": _binary(operator.sub),
    "Mul": _binary(operator.mul),
    "Div": _divide,
    "Pow": _power,
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Equal": _binary(operator.eq),
    "Less": _binary(operator.lt),
    "LessOrEqual": _binary(operator.le),
    "Greater": _binary(operator.gt),
    "GreaterOrEqual": _binary(operator.ge),
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Xor": lambda a, b: a ^ b,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "BitShift": _shift,
    "Max": lambda *operands: reduce(_larger, operands),
    "Min": lambda *operands: reduce(torch.minimum, operands),
    "Sum": lambda *operands: reduce(torch.add, operands),
    "Mean": lambda *operands: reduce(torch.add, operands) / len(operands),
    "Where": lambda condition, a, b: torch.where(condition, a, b),
    "Clip": _clip,
    "IsInf": _is_infinite,
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1, round_mode="up": _cast(x, like.dtype, saturate),
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": _parametric_relu,
    "Selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: torch.ops.aten.elu(x, alpha, gamma),
    "Swish": lambda x, alpha=1.0: functional.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: functional.threshold(x, alpha, 0),
    "Dropout": _dropout,
}
