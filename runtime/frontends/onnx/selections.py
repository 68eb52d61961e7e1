"""tf2onnx writes `where(c, a, b)` as `c * a + (not c) * b`. Attention's masks are recognised only in the first form."""

from collections.abc import Iterator

from neuronscope.runtime.frontends.onnx.graph import Node


def restore_selections(nodes: list[Node]) -> None:
    """Turn each such sum into a Where node. The nodes that computed its terms are left unread."""
    producers = {name: node for node in nodes for name in node.outputs if name}

    def operands_of(name: str, op: str, count: int) -> tuple[str, ...]:
        node = producers.get(name)
        return node.inputs if node and node.op == op and len(node.inputs) == count else ()

    def masked(term: str) -> Iterator[tuple[str, str]]:
        """Yield each way of reading a term as a condition that was cast, times a value."""
        factors = operands_of(term, "Mul", 2)
        for mask, value in zip(factors, reversed(factors), strict=True):
            for condition in operands_of(mask, "Cast", 1):
                yield condition, value

    for node in nodes:
        if node.op != "Add" or len(node.inputs) != 2:
            continue
        choices = [
            (condition, chosen, other)
            for first, second in (node.inputs, reversed(node.inputs))
            for condition, chosen in masked(first)
            for opposite, other in masked(second)
            if operands_of(opposite, "Not", 1) == (condition,)
        ]
        if choices:
            node.op, node.inputs = "Where", choices[0]
