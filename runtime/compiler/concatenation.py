"""Turn a tensor that is allocated and then filled slice by slice into one concatenation, which later passes follow."""

from collections import defaultdict

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.cut import resized
from neuronscope.runtime.ir.graph import Argument, Graph, Node, View
from neuronscope.runtime.ops import operator_of


def join_filled_slices(graph: Graph) -> Graph:
    allocated = {
        node.output.buffer for node in graph.nodes if operator_of(node).family == "allocation" and node.outputs
    }
    if not allocated:
        return graph
    users: dict[int, list[int]] = defaultdict(list)
    last_write: dict[int, int] = {}
    for position, node in enumerate(graph.nodes):
        for buffer in allocated.intersection(view.buffer for view in (*node.operands, *node.written)):
            users[buffer].append(position)
        last_write |= {view.buffer: position for view in node.written}

    nodes: list[Node | None] = list(graph.nodes)
    for buffer, (allocation, *later) in users.items():
        # The copies must come before every read, and what they copy must stay as it is until the last of them.
        fills = [position for position in later if position <= last_write[buffer]]
        joined = _concatenation(graph.nodes[allocation].output, [graph.nodes[position] for position in fills])
        if joined is None or any(last_write.get(graph.nodes[at]["src"].buffer, -1) >= at for at in fills):
            continue
        for position in (allocation, *fills):
            nodes[position] = None
        nodes[fills[-1]] = joined
    return replace(graph, nodes=tuple(node for node in nodes if node is not None))


def _concatenation(whole: View, copies: list[Node]) -> Node | None:
    """Return the node that does the work of the copies, if they fill `whole` exactly once along one axis."""
    if len(copies) < 2 or not all(_is_plain_copy_into(whole, node) for node in copies):
        return None
    copies = sorted(copies, key=lambda node: node["self"].offset)
    lengths = zip(whole.shape, copies[0]["self"].shape, strict=True)
    axis = next((axis for axis, (length, filled) in enumerate(lengths) if length != filled), None)
    if axis is None:
        return None
    start = 0
    for node in copies:
        target = node["self"]
        if target != resized(whole, axis, target.shape[axis], start):
            return None
        start += target.shape[axis]
    if start != whole.shape[axis]:
        return None
    tensors = tuple(node["src"] for node in copies)
    frozen = tuple(index for index, node in enumerate(copies) if node.operand_names.index("src") in node.frozen)
    last = copies[-1]
    arguments: dict[str, Argument] = {"tensors": tensors, "dim": axis}
    return Node("aten.cat", arguments, (whole,), module=last.module, source=last.source, frozen=frozen)


def _is_plain_copy_into(whole: View, node: Node) -> bool:
    """Whether a node copies a tensor into a part of `whole`, with neither a cast nor a broadcast."""
    if not operator_of(node).overwrites_self or not node.mutates or not isinstance(node.get("src"), View):
        return False
    target, source = node["self"], node["src"]
    is_part = target.buffer == whole.buffer and len(target.shape) == len(whole.shape)
    return is_part and (source.shape, source.dtype) == (target.shape, target.dtype)
