"""The nodes that take the place of a graph's own, as sharding rewrites it."""

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.ir.graph import Argument, Node, View, new_view


class Replacements:
    """What each rank runs in place of the nodes that have been split so far."""

    def __init__(self, flow: Flow, ranks: int) -> None:
        self.flow = flow
        self.ranks = ranks
        self.by_position: dict[int, list[Node]] = {}
        """This maps a position in the graph to the nodes that replace the one there."""

    def add(self, position: int, *nodes: Node) -> None:
        """Add to the nodes that take the place of the one at `position`."""
        self.by_position.setdefault(position, []).extend(nodes)
        self.flow.rewritten.add(position)

    def arithmetic(self, owner: Node, op: str, left: View, right: View | float, output: View) -> Node:
        node = node_for(owner, op, {"self": left, "other": right}, output)
        return self.on_every_rank(replace(node, overload="Tensor", traits=("pointwise",)))

    def on_every_rank(self, node: Node) -> Node:
        """Mark a node as one that every rank runs in full."""
        return replace(node, unique_share=1 / self.ranks)

    def new_view_like(self, view: View) -> View:
        return new_view(self.flow.buffers, view.shape, view.dtype, like=view.strides)


def node_for(owner: Node, op: str, arguments: dict[str, Argument], output: View) -> Node:
    """Build a node that is reported under the module and the source line of `owner`."""
    return Node(op, arguments, (output,), module=owner.module, source=owner.source)
