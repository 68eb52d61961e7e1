"""Count each operator's arithmetic and bytes. Rules read shapes and types, never values."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.costs import (  # noqa: F401  (importing a family registers its rules)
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
from neuronscope.runtime.costs.work import RULES, Product, Work
from neuronscope.runtime.dtypes import SIZE_BYTES
from neuronscope.runtime.graph import Buffer, Graph, Node, View, views_in

_UNMODELLED = Work(role="alone", modelled=False)


class Access(Struct, frozen=True, gc=False):
    """The distinct bytes that an operator reads from, or writes to, one view."""

    argument: str
    view: View
    size_bytes: int


def work_of(node: Node) -> Work:
    """An operator with no rule is flagged, and still pays for its bytes."""
    rule = RULES.get(node.op) or RULES.get(node.op.removesuffix("_"))
    if rule is None and "pointwise" in node.traits and node.op.startswith("aten."):
        rule = elementwise.function_work
    work = rule(node) if rule else _UNMODELLED
    if node.multiplies_as is None:
        return work
    steps = (replace(step, dtype=node.multiplies_as) if isinstance(step, Product) else step for step in work.steps)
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


def min_bytes(node: Node, work: Work, buffers: Sequence[Buffer]) -> int:
    return sum(access.size_bytes for access in (*reads_of(node, work, buffers), *writes_of(node, work, buffers)))
