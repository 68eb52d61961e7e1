"""Declare operators, and look their entries up."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.axes import elementwise_axes
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.pointwise import function_work
from neuronscope.runtime.ops.signature import Signature

_DECLARED: dict[str, Operator] = {}


def declare(names: str, defaults: Operator, *, in_place: Mapping[str, Any] | None = None, **facts: Any) -> None:
    """Give each operator an entry: the family's `defaults`, with the fields in `facts` changed.

    `names` are separated by spaces, and a name without a namespace is ATen's. Each operator's in-place form, such as
    `add_`, gets the same entry, with the fields in `in_place` changed too.
    """
    for name in names.split():
        op = name if "." in name else f"aten.{name}"
        if op in _DECLARED:
            raise ValueError(f"{op} already has an entry")
        entry = replace(defaults, name=op, **facts)
        _DECLARED[op] = entry
        _DECLARED[f"{op}_"] = replace(entry, name=f"{op}_", **(in_place or {}))
    operator_named.cache_clear()


def declare_measured(names: str, signature: Signature) -> None:
    """Declare operators that occur only in measured traces. In a captured graph they would still be unmodelled."""
    declare(names, Operator(), signature=signature)


@cache
def operator_named(op: str, is_pointwise: bool = False) -> Operator:
    """Return the entry of an operator, which is an unmodelled one if none was declared.

    `is_pointwise` says that PyTorch tags the overload in use as pointwise. Such an overload is sharded and
    differentiated element by element, and if it is ATen's it needs no declaration to have a cost.
    """
    entry = _DECLARED.get(op) or Operator(name=op)
    if not is_pointwise:
        return entry
    if entry.work is None and op.startswith("aten."):
        entry = replace(entry, family="elementwise", work=function_work)
    return replace(entry, axes=elementwise_axes, has_elementwise_gradient=True)


def operator_of(node: Node) -> Operator:
    return operator_named(node.op, "pointwise" in node.traits)


def forward_operator_of(node: Node) -> Operator:
    """Return the entry of a node's operator or, for a backward node, of the operator that it differentiates."""
    return operator_of(node.gradient.forward if node.gradient else node)


def names_where(condition: Callable[[Operator], bool]) -> frozenset[str]:
    """Return the names of the declared operators that meet a condition, for filtering a table by its `op` column."""
    return frozenset(op for op, entry in _DECLARED.items() if condition(entry))
