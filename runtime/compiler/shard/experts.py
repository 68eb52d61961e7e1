"""`--ep`: give each core whole experts, or with `--tp` a slice of the inner width of those experts.

A replica's stage has tp x ep ranks, and the layers outside the experts are split over all of them, as by `--tp`. So
every rank has every token already, and needs no all-to-all. It computes the rows that chose its own experts, and gives
zeros for the rest. One all-reduce then adds up both the experts and their slices.
"""

from collections.abc import Iterable
from math import gcd

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.axes import argument_axes
from neuronscope.runtime.compiler.shard.cut import Cut, even_cut
from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.compiler.shard.readers import Attempt
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph, Node
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.matmul import routes_rows
from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.errors import InputError


def common_experts(graph: Graph) -> int | None:
    """Return the largest number that divides the experts of every layer, or None if no layer stores experts."""
    layers = [node for node in graph.nodes if routes_rows(node)]
    counts = [node["offs"].elements for node in layers if graph.buffers[node["mat2"].buffer].kind in FIXED_KINDS]
    return gcd(*counts) or None


def check_experts(graph: Graph, ep: int) -> None:
    """Raise unless the graph has experts, and each layer's can be shared equally among `ep` groups."""
    experts = common_experts(graph)
    if experts is None:
        raise InputError(f"{graph.name} has no routed experts for --ep {ep} to divide. Use --tp to split its layers.")
    if experts % ep:
        degrees = ", ".join(str(degree) for degree in range(1, experts + 1) if experts % degree == 0)
        raise InputError(
            f"--ep {ep} does not divide the {experts} experts of {graph.name}. "
            f"Use one of {degrees}, and --tp for more cores."
        )


def inner_cut(units: int, ranks: int, ep: int) -> Cut:
    """Cut an expert's inner width among the ranks that share that expert. Each of the `ep` groups cuts it alike."""
    cut = even_cut(units, ranks // ep)
    return replace(cut, starts=cut.starts * ep, counts=cut.counts * ep)


def stays_with_its_experts(attempt: Attempt, flow: Flow) -> bool:
    """Whether a rank can run the nodes of an attempt on only the rows of its own experts.

    The other rows hold nothing of use until the last matmul discards them, so nothing may mix or keep rows before it.
    """
    sums = [flow.nodes[position] for position in attempt.sums]
    earlier = [node for nodes in attempt.slicer.nodes.values() for node in nodes]
    layers = [node for node in (*sums, *earlier) if routes_rows(node)]
    if not layers:
        return True
    if len(sums) > 1 or not routes_rows(sums[0]) or len({node["offs"] for node in layers}) > 1:
        return False
    for buffer, regions in attempt.slicer.regions.items():
        if flow.buffers[buffer].kind == "cache" or any(region.cut.is_copy for region in regions):
            return False
    return all(routes_rows(node) or _keeps_rows_apart(node) for node in earlier)


def _keeps_rows_apart(node: Node) -> bool:
    return operator_of(node).takes_slice or argument_axes(node, -len(node.output.shape)) is not None


def keep_own_experts(nodes: Iterable[Node], flow: Flow, ranks: int, ep: int) -> list[Node]:
    """Change each expert matmul among `nodes` so that a rank stores and applies only its own experts."""
    changed: list[Node] = []
    for node in nodes:
        if not routes_rows(node):
            changed.append(node)
            continue
        experts = node["mat2"].shape[0]
        size = experts // ep
        starts = tuple(rank // (ranks // ep) * size for rank in range(ranks))
        weights, takes = flow.take(node["mat2"], 0, Cut(experts, size, starts, (size,) * ranks), node)
        arguments = {"self": node["self"], "mat2": weights, "offs": node["offs"], "starts": starts}
        # The groups no longer repeat one another's work, and each has its share of the rows.
        rows = node["self"].shape[0]
        unique_share = node.unique_share * rows / max(ceil_div(rows, ep), 1)
        changed += [
            *takes,
            replace(node, op="neuronscope.expert_shard", arguments=arguments, unique_share=unique_share),
        ]
    return changed
