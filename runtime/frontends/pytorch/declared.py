"""Costs that users declare for operators of their own. They are worked out at capture, and stay with the graph."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch

from neuronscope.runtime.fences.pytorch import OpInfo, map_tensors, operator_name, registered_operators
from neuronscope.runtime.ir.graph import Declared
from neuronscope.runtime.ops import rule_for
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
_processors: dict[str, int] = {}


def register_cost(op: Any, *, flops: Amount, bytes_moved: Amount | None = None, engine: str = "gpsimd") -> None:
    """Give a `torch.library` operator its cost, for the models that are captured from now on.

    `op` is the operator or its name. `flops` and `bytes_moved` are numbers, or functions that take the operator's
    arguments, with meta tensors for its tensors. By default each operand and result moves once. `engine` is tensor,
    vector, scalar, gpsimd or host.
    """
    name = operator_name(op)
    if name not in (known := registered_operators()):
        raise unknown_name("operator", name, sorted(known, key=lambda other: (other.startswith("aten."), other)))
    if rule_for(name, is_pointwise=False):
        raise InputError(f"{name} has a cost rule already. Wrap it in an operator of your own to give it another.")
    for what, amount in ("flops", flops), ("bytes_moved", bytes_moved or 0):
        if not callable(amount):
            _checked(name, what, amount)
    _costs[name] = _Cost(flops, bytes_moved, parse_choice("engine", engine, (*ENGINES, "host")))


def declare_cpp(name: str, *, multicore: bool) -> None:
    _processors[name] = GPSIMD_PROCESSORS if multicore else 1


def is_cpp(name: str) -> bool:
    return name in _processors


def is_declared(name: str) -> bool:
    return name in _costs or name in _processors


def _checked(name: str, what: str, amount: Any) -> int:
    if not isinstance(amount, Real) or not 0 <= float(amount) < 2**62:
        raise InputError(f"The {what} of {name} must be a number from 0 to 2**62, and not {amount!r}.")
    return round(float(amount))


def declared_for(info: OpInfo, named: dict[str, Any]) -> Declared | None:
    if not is_declared(info.name):
        return None
    cost, processors = _costs.get(info.name), _processors.get(info.name)
    if cost is None:
        return Declared("gpsimd", processors=processors)
    given = [named.get(name, default) for name, default in zip(info.argument_names, info.defaults, strict=True)]
    arguments = map_tensors(torch.Tensor, lambda item: torch.empty(item.shape, dtype=item.dtype, device="meta"), given)

    def worked_out(what: str, amount: Amount) -> int:
        try:
            value = amount(*arguments) if callable(amount) else amount
        except Exception as error:
            raise InputError(
                f"The {what} function of {info.name} failed ({describe(error)}). It must take "
                f"({', '.join(info.argument_names)}), and read only their shapes and types."
            ) from error
        return _checked(info.name, what, value)

    size_bytes = None if cost.bytes_moved is None else worked_out("bytes_moved", cost.bytes_moved)
    return Declared(
        cost.engine, worked_out("flops", cost.flops), size_bytes, processors if cost.engine == "gpsimd" else None
    )
