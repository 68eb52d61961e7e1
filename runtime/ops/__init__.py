"""Count each operator's arithmetic and bytes. Rules read shapes and types, never values."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Buffer, Graph, Node, View, views_in
from neuronscope.runtime.ops import (  # noqa: F401  (importing a family registers its rules)
    attention,
    collectives,
    convolution,
    elementwise,
    matmul,
    movement,
    normalization,
    pooling,
    recurrent,
    reduction,
)
from neuronscope.runtime.ops.backward import backward_work
from neuronscope.runtime.ops.work import RULES, Matmul, Routine, Rule, Work, split
from neuronscope.traces.settings.dtypes import SIZE_BYTES

_UNMODELLED = Work(role="alone", modelled=False)


class Access(Struct, frozen=True, gc=False):
    """The distinct bytes that an operator reads from, or writes to, one view."""

    argument: str
    view: View
    size_bytes: int


def rule_for(op: str, *, is_pointwise: bool) -> Rule | None:
    rule = RULES.get(op) or RULES.get(op.removesuffix("_"))
    return elementwise.function_work if rule is None and is_pointwise and op.startswith("aten.") else rule


def declared_work(node: Node) -> Work:
    """A C++ operator without a cost still takes GpSimd's time for each result."""
    declared = node.declared
    assert declared is not None
    results = sum(view.elements for view in node.written)
    dtype = (*node.operands, *node.written)[0].dtype
    routine = Routine(declared.engine, declared.flops or 0, results, dtype, declared.processors)
    in_hbm, modelled = declared.processors is not None, declared.flops is not None
    return Work((routine,), "alone", size_bytes=declared.size_bytes, in_hbm=in_hbm, modelled=modelled)


def work_of(node: Node) -> Work:
    """An operator with no rule is flagged, and still pays for its bytes."""
    rule = declared_work if node.declared else rule_for(node.op, is_pointwise="pointwise" in node.traits)
    work = rule(node) if rule and not node.gradient else _UNMODELLED
    if node.gradient:
        work = backward_work(node, work_of(node.gradient.forward))
    if node.host_reason:
        return replace(work, role="host", in_hbm=True)
    if node.multiplies_as is None:
        return work
    steps = (replace(step, dtype=node.multiplies_as) if isinstance(step, Matmul) else step for step in work.steps)
    return replace(work, steps=tuple(steps))


def model_flops(graph: Graph) -> int:
    return sum(work_of(node).model_flops for node in graph.nodes)


def _size_bytes(view: View, elements: int, buffer: Buffer) -> int:
    if buffer.stored_bits is None:
        return elements * SIZE_BYTES[view.dtype]
    return round(elements * buffer.element_bytes)


def reads_of(node: Node, work: Work, buffers: Sequence[Buffer]) -> list[Access]:
    """Each element once, however many arguments cover it."""
    reads: list[Access] = []
    for name, argument in node.arguments.items():
        for view in views_in(argument) if name != "out" else ():
            buffer = buffers[view.buffer]
            size_bytes = _size_bytes(view, min(work.reads.get(name, view.elements), view.distinct_elements), buffer)
            if size_bytes := unread_bytes(reads, view, size_bytes, buffer):
                reads.append(Access(name, view, size_bytes))
    return reads


def unread_bytes(earlier: Sequence[Access], view: View, size_bytes: int, buffer: Buffer) -> int:
    """How much of a read is new. Different windows on a buffer are taken not to overlap until they must."""
    same_buffer = [access for access in earlier if access.view.buffer == view.buffer]
    if not same_buffer:
        return size_bytes
    same_window = sum(access.size_bytes for access in same_buffer if _window(access.view) == _window(view))
    return max(0, min(size_bytes - same_window, buffer.size_bytes - sum(access.size_bytes for access in same_buffer)))


def _window(view: View) -> tuple[int, int, int]:
    return view.offset, view.span, view.distinct_elements


def writes_of(node: Node, work: Work, buffers: Sequence[Buffer]) -> list[Access]:
    return [
        Access(
            "",
            view,
            _size_bytes(view, view.distinct_elements if work.written is None else work.written, buffers[view.buffer]),
        )
        for view in node.written
    ]


def accesses_of(node: Node, work: Work, buffers: Sequence[Buffer]) -> tuple[list[Access], list[Access]]:
    """Its reads and its writes. Declared bytes are spread over them."""
    reads, writes = reads_of(node, work, buffers), writes_of(node, work, buffers)
    if work.size_bytes is None:
        return reads, writes
    sizes = split(work.size_bytes, [access.size_bytes for access in (*reads, *writes)])
    scaled = [replace(access, size_bytes=size) for access, size in zip((*reads, *writes), sizes, strict=True)]
    return scaled[: len(reads)], scaled[len(reads) :]


def min_bytes(node: Node, work: Work, buffers: Sequence[Buffer]) -> int:
    return sum(access.size_bytes for accesses in accesses_of(node, work, buffers) for access in accesses)
