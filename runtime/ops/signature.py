"""Rebuild a node from the arguments that PyTorch's profiler recorded, so that the usual rules can count it.

The profiler gives arguments by position, and gives no results. Composite operators, such as `linear`, have no
signature, because the operators that they call are recorded too, with plainer shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Gradient, Node, View, dense_strides, views_in

Arguments = dict[str, Any]


class Signature(Struct, frozen=True):
    """How an operator appears in a measured trace."""

    argument_names: str
    """The names of the leading arguments are separated by spaces. An argument named `_` is ignored."""
    build: Callable[[str, Arguments], Node]
    """The builder takes the operator's name and its named arguments, and works out the result."""

    def rebuild(self, op: str, arguments: Sequence[Any]) -> Node:
        pairs = zip(self.argument_names.split(), arguments, strict=False)
        named = {name: value for name, value in pairs if name != "_" and value is not None}
        return self.build(op, named)


def node_with_result(op: str, named: Arguments, shape: Sequence[int], dtype: str | None = None, **fields: Any) -> Node:
    """Build a node with one dense result, which by default has the type of the first tensor argument."""
    first = next(view for value in named.values() for view in views_in(value))
    result = View(-1, tuple(shape), dense_strides(tuple(shape)), dtype or first.dtype)
    return Node(op, named, (result,), **fields)


def backward_node(op: str, forward: Node, grad: View, wanted: Sequence[str], saved: Sequence[str]) -> Node:
    """Build the node that computes the gradients of the `wanted` arguments of `forward` from its `saved` ones."""
    gradient = Gradient(forward, wanted=_positions(forward, wanted), saved=_positions(forward, saved))
    outputs = tuple(
        replace(forward.operands[position], buffer=-1 - index) for index, position in enumerate(gradient.wanted)
    )
    saved_views = tuple(forward.operands[position] for position in gradient.saved)
    return Node(op, {"grad": (grad,), "saved": saved_views}, outputs, gradient=gradient)


def _positions(node: Node, names: Sequence[str]) -> tuple[int, ...]:
    return tuple(position for position, name in enumerate(node.operand_names) if name in names)


def rebuild_like_self(op: str, named: Arguments) -> Node:
    return node_with_result(op, named, named["self"].shape)


def rebuild_along_rows(op: str, named: Arguments) -> Node:
    """Take the operator to run along the last axis. The true axis would change neither its FLOPs nor its bytes."""
    return rebuild_like_self(op, named | {"dim": -1})
