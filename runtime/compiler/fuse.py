"""Group consecutive operators into kernels, whose intermediate results pass tile by tile and are never stored."""

from collections.abc import Sequence

from msgspec import Struct

from neuronscope.runtime.ir.graph import Buffer, Node
from neuronscope.runtime.ops import Access, accesses_of, work_of
from neuronscope.runtime.ops.work import Work

MAX_ROW_ELEMENTS = 32 * 1024
"""The longest FP32 row that fits in one SBUF partition beside its result. A longer reduction ends its kernel."""


class CountedNode(Struct, frozen=True):
    """A node with its work, and with the bytes that it reads and writes."""

    node: Node
    work: Work
    reads: list[Access]
    writes: list[Access]


Kernel = list[CountedNode]


def count_work(nodes: Sequence[Node], buffers: Sequence[Buffer]) -> list[CountedNode]:
    """Count each node's work and bytes. Allocations, and operators on empty tensors, do none and are left out."""
    counted_nodes = []
    for node in nodes:
        work = work_of(node)
        reads, writes = accesses_of(node, work, buffers)
        if node.declared or any(access.size_bytes for access in writes):
            counted_nodes.append(CountedNode(node, work, reads, writes))
    return counted_nodes


def fuse(counted_nodes: Sequence[CountedNode], *, enabled: bool) -> list[Kernel]:
    """Group nodes into kernels. With fusion disabled, each node is a kernel of its own."""
    if not enabled:
        return [[counted] for counted in counted_nodes]
    kernels: list[Kernel] = []
    current: _GrowingKernel | None = None
    for counted in counted_nodes:
        read = {access.view.buffer for access in counted.reads}
        if current is None or not current.accepts(counted, read):
            current = _GrowingKernel()
            kernels.append(current.nodes)
        current.add(counted, read)
    return kernels


class _GrowingKernel:
    """The latest kernel, with the buffers that decide whether the next node may join it."""

    def __init__(self) -> None:
        self.nodes: Kernel = []
        self._read: set[int] = set()
        self._written: set[int] = set()
        self._unfinished: set[int] = set()
        """These results are complete only when the kernel ends, so nothing inside it may read them."""

    def accepts(self, counted: CountedNode, read: set[int]) -> bool:
        """Whether a node, which reads the buffers `read`, may join."""
        first_role = self.nodes[0].work.role
        if counted.work.role != "light" or first_role not in ("anchor", "light"):
            return False
        if not read.isdisjoint(self._unfinished):
            return False
        continues_result = not read.isdisjoint(self._written)
        # A kernel without an anchor also takes a node that works on the same input.
        return continues_result or (first_role == "light" and not read.isdisjoint(self._read))

    def add(self, counted: CountedNode, read: set[int]) -> None:
        written = {access.view.buffer for access in counted.writes}
        self.nodes.append(counted)
        self._read |= read
        self._written |= written
        if counted.work.reduced > MAX_ROW_ELEMENTS or counted.work.written is not None:
            self._unfinished |= written
