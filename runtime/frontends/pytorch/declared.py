"""Costs that users declare for operators of their own. They are worked out at capture, and stay with the graph."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch

from neuronscope.runtime.fences.pytorch import OpInfo, map_tensors, operator_name, registered_operators
from neuronscope.runtime.ir.graph import Declared
from neuronscope.runtime.ops import operator_named
from neuronscope.traces.errors import InputError, describe, unknown_name
from neuronscope.traces.schema import ENGINES
from neuronscope.traces.settings.declaration import parse_choice

Amount = int | float | Callable[..., int | float]
GPSIMD_PROCESSORS = 8


class _Cost(NamedTuple):
    flops: Amount
    bytes_moved: Amount | None
    engine: str


_costs: dict[str, _Cost] = {}
_cpp_processors: dict[str, int] = {}
"""Each C++ operator is timed on this many GpSimd processors."""


def register_cost(op: Any, *, flops: Amount, bytes_moved: Amount | None = None, engine: str = "gpsimd") -> None:
    """Give a `torch.library` operator its cost, for the models that are captured from now on.

    `op` is the operator or its name. `flops` and `bytes_moved` are numbers, or functions that take the operator's
    arguments, with meta tensors for its tensors. By default each operand and result moves once. `engine` is tensor,
    vector, scalar, gpsimd or host.
    """
    name = operator_name(op)
    known = registered_operators()
    if name not in known:
        own_operators_first = sorted(known, key=lambda other: (other.startswith("aten."), other))
        raise unknown_name("operator", name, own_operators_first)
    if operator_named(name).work:
        raise InputError(f"{name} has a cost rule already. Wrap it in an operator of your own to give it another.")
    for what, amount in ("flops", flops), ("bytes_moved", bytes_moved or 0):
        if not callable(amount):
            _check_amount(name, what, amount)
    _costs[name] = _Cost(flops, bytes_moved, parse_choice("engine", engine, (*ENGINES, "host")))


def declare_cpp(name: str, *, multicore: bool) -> None:
    _cpp_processors[name] = GPSIMD_PROCESSORS if multicore else 1


def is_cpp(name: str) -> bool:
    return name in _cpp_processors


def is_declared(name: str) -> bool:
    """Return whether the user gave the operator a cost, or built it from C++."""
    return name in _costs or name in _cpp_processors


def declared_for(info: OpInfo, named: dict[str, Any]) -> Declared | None:
    """Return the declared cost of one call of an operator, or None if the user has declared nothing for it."""
    if not is_declared(info.name):
        return None
    cost = _costs.get(info.name)
    processors = _cpp_processors.get(info.name)
    if cost is None:
        return Declared("gpsimd", processors=processors)
    given = [named.get(name, default) for name, default in zip(info.argument_names, info.defaults, strict=True)]
    arguments = map_tensors(torch.Tensor, lambda item: torch.empty(item.shape, dtype=item.dtype, device="meta"), given)
    size_bytes = None if cost.bytes_moved is None else _evaluate(info, "bytes_moved", cost.bytes_moved, arguments)
    return Declared(
        engine=cost.engine,
        flops=_evaluate(info, "flops", cost.flops, arguments),
        size_bytes=size_bytes,
        processors=processors if cost.engine == "gpsimd" else None,
    )


def _evaluate(info: OpInfo, what: str, amount: Amount, arguments: list[Any]) -> int:
    """Return an amount as a whole number, calling it with the operator's arguments if it is a function."""
    try:
        value = amount(*arguments) if callable(amount) else amount
    except Exception as error:
        raise InputError(
            f"The {what} function of {info.name} failed ({describe(error)}). It must take "
            f"({', '.join(info.argument_names)}), and read only their shapes and types."
        ) from error
    _check_amount(info.name, what, value)
    return round(float(value))


def _check_amount(name: str, what: str, amount: Any) -> None:
    if not isinstance(amount, Real) or not 0 <= float(amount) < 2**62:
        raise InputError(f"The {what} of {name} must be a number from 0 to 2**62, and not {amount!r}.")
