"""Keep the experts' biases from undoing a split. Models look a bias up for each row, and add it after the matmul."""

from collections.abc import Sequence

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph, Node, View, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.matmul import routes_rows


def add_biases_out_of_place(graph: Graph) -> Graph:
    """Give an expert matmul a buffer of its own if the next node adds to its result in place."""
    buffers = list(graph.buffers)
    nodes = list(graph.nodes)
    for position, (matmul, add) in enumerate(zip(graph.nodes, graph.nodes[1:], strict=False)):
        if routes_rows(matmul) and add.op == "aten.add_" and _adds_to(add, matmul.output):
            result = matmul.output
            product = new_view(buffers, result.shape, result.dtype, like=result.strides)
            arguments = add.arguments | {"self": product}
            nodes[position] = replace(matmul, outputs=(product,))
            nodes[position + 1] = replace(add, op="aten.add", arguments=arguments, outputs=(result,), mutates=())
    return replace(graph, buffers=tuple(buffers), nodes=tuple(nodes))


def _adds_to(add: Node, result: View) -> bool:
    uses = [view for view in add.operands if view.buffer == result.buffer]
    return uses == [result] == [add["self"]] and add.get("alpha", 1) == 1


def bias_position(flow: Flow, matmul: Node) -> int | None:
    """Return the position of the node that adds a bias to an expert matmul's result, if nothing else reads that."""
    result = matmul.output
    if not routes_rows(matmul) or len(flow.readers[result.buffer]) != 1 or result.buffer in flow.whole:
        return None
    (position,) = flow.readers[result.buffer]
    add = flow.nodes[position]
    is_bias = add.op == "aten.add" and _adds_to(add, result) and add.output.shape == result.shape
    return position if is_bias and position not in flow.rewritten else None


def with_share_of_bias(add: Node, partial_sums: View, result: View, ranks: int) -> Node:
    """Have each rank add an equal part of the bias, so that the all-reduce can wait for the sum over a token's rows."""
    return replace(add, arguments=add.arguments | {"self": partial_sums, "alpha": 1 / ranks}, outputs=(result,))


def look_up_own_columns(nodes: Sequence[Node], flow: Flow) -> list[Node]:
    """Where a rank would look up whole rows of an expert layer's table and slice them, slice the table instead."""
    expert_modules = {node.module for node in nodes if routes_rows(node)}
    changed: list[Node] = []
    for node in nodes:
        is_candidate = node.module in expert_modules and operator_of(node).takes_slice
        lookup = _sliced_lookup(node, flow) if is_candidate else None
        if lookup is None:
            changed.append(node)
            continue
        table, rows = lookup["self"], node["self"]
        offset = table.offset + rows.offset * table.strides[1]
        columns = replace(table, shape=(table.shape[0], rows.shape[1]), offset=offset)
        piece = new_view(flow.buffers, (table.shape[0], node.output.shape[1]), table.dtype)
        changed.append(replace(node, arguments=node.arguments | {"self": columns}, outputs=(piece,)))
        changed.append(replace(lookup, arguments=lookup.arguments | {"self": piece}, outputs=node.outputs))
    return changed


def _sliced_lookup(take: Node, flow: Flow) -> Node | None:
    """Return the node that looked up the rows of which `take` copies some columns, if it read a fixed table."""
    rows: View = take["self"]
    writers = flow.writers[rows.buffer]
    if len(writers) != 1 or take["axis"] != 1:
        return None
    lookup = flow.nodes[writers[0]]
    if lookup.op != "aten.index" or len(lookup["indices"]) != 1 or len(rows.shape) != 2:
        return None
    table, (ids,) = lookup["self"], lookup["indices"]
    is_fixed_table = flow.buffers[table.buffer].kind in FIXED_KINDS and len(table.shape) == 2
    has_same_rows = rows.shape[:1] == ids.shape and rows.strides == lookup.output.strides
    return lookup if is_fixed_table and has_same_rows and len(flow.writers[ids.buffer]) <= 1 else None
