"""Group consecutive operators into kernels, whose intermediate results pass tile by tile and are never stored."""

from collections.abc import Sequence

from msgspec import Struct

from neuronscope.runtime.ir.graph import Buffer, Node
from neuronscope.runtime.ops import Access, accesses_of, work_of
from neuronscope.runtime.ops.work import Work

MAX_ROW_ELEMENTS = 32 * 1024
"""The longest FP32 row that fits in one SBUF partition beside its result. A longer reduction ends its kernel."""


class CountedNode(Struct, frozen=True):
    node: Node
    work: Work
    reads: list[Access]
    writes: list[Access]


Kernel = list[CountedNode]


def count_work(nodes: Sequence[Node], buffers: Sequence[Buffer]) -> list[CountedNode]:
    """Allocations, and operators on empty tensors, do no work and are left out."""
    operators = []
    for node in nodes:
        work = work_of(node)
        operator = CountedNode(node, work, *accesses_of(node, work, buffers))
        if node.declared or any(access.size_bytes for access in operator.writes):
            operators.append(operator)
    return operators


def fuse(operators: Sequence[CountedNode], *, enabled: bool) -> list[Kernel]:
    kernels: list[Kernel] = []
    read: set[int] = set()
    written: set[int] = set()
    unfinished: set[int] = set()
    for operator in operators:
        wanted = {access.view.buffer for access in operator.reads}
        if not (enabled and kernels and _joins(operator, kernels[-1], wanted, read, written, unfinished)):
            kernels.append([])
            read, written, unfinished = set(), set(), set()
        kernels[-1].append(operator)
        read |= wanted
        made = {access.view.buffer for access in operator.writes}
        written |= made
        if operator.work.reduced > MAX_ROW_ELEMENTS or operator.work.written is not None:
            unfinished |= made
    return kernels


def _joins(
    operator: CountedNode, kernel: Kernel, wanted: set[int], read: set[int], written: set[int], unfinished: set[int]
) -> bool:
    first = kernel[0].work.role
    if operator.work.role != "light" or first not in ("anchor", "light"):
        return False
    if not wanted.isdisjoint(unfinished):
        return False
    # It continues the kernel's result, or, in a kernel without an anchor, works on the same input.
    return not wanted.isdisjoint(written) or (first == "light" and not wanted.isdisjoint(read))
