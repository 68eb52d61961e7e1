"""Put a built-in operator in the place of each recognised region, and later share its cost among the region's nodes."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.fuse import CountedNode, Kernel, count_work
from neuronscope.runtime.compiler.spelling.functions import function_ending_at, is_affine, possible_function_ends
from neuronscope.runtime.compiler.spelling.norms import norm_ending_at, possible_norm_ends
from neuronscope.runtime.compiler.spelling.regions import Flow, Region
from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Graph, Node
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.work import ElementPass, Matmul, Step, Work

Spellings = dict[int, list[Node]]
"""This maps the `id` of each stand-in to the model's own nodes."""


class Recognised(NamedTuple):
    graph: Graph
    """The graph has stand-ins, so it can be timed but not executed."""
    spellings: Spellings


def recognise(graph: Graph, on_host: set[int]) -> Recognised:
    """Replace each written-out activation, norm and softmax of a forward graph by one node.

    The nodes at the positions `on_host` are left as they are.
    """
    flow = Flow(graph)
    taken = set(on_host)
    nodes: list[Node | None] = list(graph.nodes)
    spellings: Spellings = {}
    # Norms go first, because parts of them are functions. Going backwards finds each region from its very end.
    for possible_ends, find in ((possible_norm_ends, norm_ending_at), (possible_function_ends, function_ending_at)):
        for last in reversed(possible_ends(flow)):
            found = None if last in taken else find(flow, last, taken)
            if found is None:
                continue
            region, built_in = found
            taken.update(region.positions)
            for position in region.positions:
                nodes[position] = None
            nodes[last] = _stand_in(flow, region, built_in)
            spellings[id(nodes[last])] = [graph.nodes[position] for position in region.positions]
    return Recognised(replace(graph, nodes=tuple(node for node in nodes if node is not None)), spellings)


def _stand_in(flow: Flow, region: Region, built_in: Node) -> Node:
    """Give a built-in operator, whose first argument is the region's source, the region's result and place."""
    last = flow.nodes[region.positions[-1]]
    with_gradient = _buffers_with_gradient(flow, region)
    frozen = tuple(at for at, view in enumerate(built_in.operands) if view.buffer not in with_gradient)
    node = replace(built_in, module=last.module, source=last.source, frozen=frozen, unique_share=last.unique_share)
    node = replace(node, traits=(*node.traits, "stand-in"), checkpoint=last.checkpoint, stage=last.stage)
    if last.output.buffer == region.source.buffer:
        return replace(node, mutates=(next(iter(node.arguments)),))
    return replace(node, outputs=(last.output,))


def _buffers_with_gradient(flow: Flow, region: Region) -> set[int]:
    """Return the operands of a region that its result reaches by a path without `detach` or `no_grad`."""
    reached = {region.positions[-1]}
    buffers = set()
    for position in reversed(region.positions):
        if position not in reached:
            continue
        for operand, value in enumerate(flow.values[position]):
            if operand in flow.nodes[position].frozen:
                continue
            if value.writer in region.positions:
                reached.add(value.writer)
            else:
                buffers.add(value.buffer)
    return buffers


def spell_out(kernels: Sequence[Kernel], spellings: Spellings, buffers: Sequence[Buffer]) -> list[Kernel]:
    """Put the model's own nodes back in the kernels, with the steps of their stand-ins."""
    spelled = []
    for kernel in kernels:
        nodes: Kernel = []
        for counted in _with_written_out_bias(kernel, buffers):
            own_nodes = spellings.get(id(counted.node))
            nodes += _share_steps(counted, count_work(own_nodes, buffers)) if own_nodes else [counted]
        spelled.append(nodes)
    return spelled


def _with_written_out_bias(kernel: Kernel, buffers: Sequence[Buffer]) -> Kernel:
    """Count `x @ weight + bias` as a layer that is given its bias, which it adds as the results leave the array."""
    if len(kernel) < 2:
        return kernel
    product, addition = kernel[:2]
    ends_with_matmul = bool(product.work.steps) and isinstance(product.work.steps[-1], Matmul)
    entry = operator_of(addition.node)
    if not ends_with_matmul or entry.family != "elementwise" or not entry.sums_operands:
        return kernel
    result = addition.node.output
    others = [view for view in addition.node.operands if view.buffer != product.node.output.buffer]
    if len(others) != 1 or buffers[others[0].buffer].kind not in FIXED_KINDS:
        return kernel
    if (others[0].distinct_elements,) != result.shape[-1:]:
        return kernel
    work = Work((ElementPass("bias", result.elements, result.dtype),))
    return [product, replace(addition, work=work), *kernel[2:]]


def _share_steps(stand_in: CountedNode, members: list[CountedNode]) -> list[CountedNode]:
    """Give each step, in order, to the member most like it. The arithmetic of the others is folded into those steps."""
    elements = stand_in.node.output.elements
    workers = [
        at
        for at, member in enumerate(members)
        if member.work.flops and any(view.elements == elements for view in member.node.operands)
    ]
    steps: dict[int, list[Step]] = {at: [] for at in range(len(members))}
    for step in stand_in.work.steps:
        alike = [at for at in workers if _is_like(members[at], step)]
        chosen = (alike or workers)[0]
        steps[chosen].append(step)
        workers = [at for at in workers if at > chosen] or [chosen]

    # What the members overwrite on the way to their result is never stored.
    scratch = {stand_in.node.operands[0].buffer} - {stand_in.node.output.buffer}
    shared = []
    for at, member in enumerate(members):
        work = Work(tuple(steps[at]), folded_flops=0 if steps[at] else member.work.flops)
        writes = [access for access in member.writes if access.view.buffer not in scratch]
        shared.append(CountedNode(member.node, work, member.reads, writes))
    return shared


def _is_like(member: CountedNode, step: Step) -> bool:
    assert isinstance(step, ElementPass)
    if step.kind == "function" and is_affine(member.node):
        return False
    return any(isinstance(own, ElementPass) and own.kind == step.kind for own in member.work.steps)
