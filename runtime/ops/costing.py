"""Count the work of a node, whether it is a forward, a backward or a user's own operator."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Copies, Declared, Graph, Node, one_copy
from neuronscope.runtime.ops.backward import backward_work
from neuronscope.runtime.ops.registry import operator_of
from neuronscope.runtime.ops.work import UNMODELLED, Matmul, Routine, Work


def work_of(node: Node) -> Work:
    """Count a node's work. An operator with no rule is flagged as unmodelled, and still pays for its bytes."""
    if node.gradient:
        work = backward_work(node, work_of(node.gradient.forward))
    elif node.declared:
        work = _declared_work(node, node.declared)
    else:
        rule = operator_of(node).work
        work = rule(node) if rule else UNMODELLED
    if node.host_reason:
        return replace(work, role="host", in_hbm=True)
    if "recomputed" in node.traits:
        work = _with_matmuls(work, is_repeated=True)
    return work if node.multiplies_as is None else _with_matmuls(work, dtype=node.multiplies_as)


def _with_matmuls(work: Work, **changes: str | bool) -> Work:
    steps = (replace(step, **changes) if isinstance(step, Matmul) else step for step in work.steps)
    return replace(work, steps=tuple(steps))


def model_flops(graph: Graph, copies: Copies = one_copy) -> int:
    return sum(work_of(node).model_flops * copies(node) for node in graph.nodes)


def _declared_work(node: Node, declared: Declared) -> Work:
    """Count a user's operator. One in C++ that was given no cost still takes GpSimd's time for each result."""
    results = sum(view.elements for view in node.written)
    dtype = (*node.operands, *node.written)[0].dtype
    routine = Routine(declared.engine, declared.flops or 0, results, dtype, declared.processors)
    return Work(
        (routine,),
        "alone",
        size_bytes=declared.size_bytes,
        in_hbm=declared.processors is not None,
        modelled=declared.flops is not None,
    )
