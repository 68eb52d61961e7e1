"""Group operators into kernels, whose intermediate results pass tile by tile and are never stored.

Fusion follows the flow of data, whatever order Python wrote the operators in. Matmuls, collectives and the like keep
their order. A light operator moves up into the kernel that makes its last operand. If it cannot, it waits with the
light operators that it depends on, until their branch meets another or something needs its result.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from neuronscope.runtime.ir.graph import Buffer, Node
from neuronscope.runtime.ops import Access, accesses_of, work_of
from neuronscope.runtime.ops.work import Work

MAX_ROW_ELEMENTS = 32 * 1024
"""The longest FP32 row that fits in one SBUF partition beside its result. A longer reduction ends its kernel."""
REACH_KERNELS = 4
"""An operator that may lengthen a tensor's life moves past at most this many kernels, which bounds the memory that
it costs. That is enough for a rotary embedding to pass the projections of keys and values."""
_RANDOM_STATE = -1
"""Random operators are taken to update a buffer of this number, which keeps them in order."""


class CountedNode(Struct, frozen=True):
    """A node with its work, and with the bytes that it reads and writes."""

    node: Node
    work: Work
    reads: list[Access]
    writes: list[Access]
    original: "CountedNode | None" = None
    """In a repeated layer, the node is a copy of this one, with other buffers and another module."""


Kernel = list[CountedNode]


def template_of(kernel: Kernel) -> int:
    """Return a number that a kernel shares only with its copies in other layers."""
    return id(kernel[0].original or kernel[0])


def count_work(nodes: Sequence[Node], buffers: Sequence[Buffer]) -> list[CountedNode]:
    """Count each node's work and bytes. Allocations, and operators on empty tensors, do none and are left out."""
    counted_nodes = []
    for node in nodes:
        work = work_of(node)
        reads, writes = accesses_of(node, work, buffers)
        if node.declared or any(access.size_bytes for access in writes):
            counted_nodes.append(CountedNode(node, work, reads, writes))
    return counted_nodes


def fuse(counted_nodes: Sequence[CountedNode], buffers: Sequence[Buffer], *, enabled: bool) -> list[Kernel]:
    """Group nodes into kernels, in an order in which they can run. With fusion disabled, each node is a kernel."""
    if not enabled:
        return [[counted] for counted in counted_nodes]
    fuser = _Fuser(counted_nodes, buffers)
    part = None
    for counted in counted_nodes:
        # No kernel spans two parts or stages of a training step, or a trip to the host.
        traits = counted.node.traits
        next_part = "backward" in traits, "optimizer" in traits, "recomputed" in traits, counted.node.stage
        if next_part != part or counted.work.role == "host":
            fuser.close_kernels()
        part = next_part
        fuser.add(counted)
    fuser.close_kernels()
    return [group.nodes for group in fuser.placed]


class _Group:
    """A kernel that is still growing. It is waiting until it has a `position` among the kernels."""

    def __init__(self, began_at: int) -> None:
        self.nodes: Kernel = []
        self.read: set[int] = set()
        self.written: set[int] = set()
        self.unfinished: set[int] = set()
        """These results are complete only when the kernel ends, so nothing inside it may read them."""
        self.began_at = began_at
        """This many kernels had been placed when the group began."""
        self.after = -1
        """The last kernel that the group depends on has this position."""
        self.position: int | None = None
        self.merged_into: _Group | None = None

    def add(self, counted: CountedNode, read: set[int]) -> None:
        written = {access.view.buffer for access in counted.writes}
        self.nodes.append(counted)
        self.read |= read
        self.written |= written
        if counted.work.reduced > MAX_ROW_ELEMENTS or counted.work.written is not None:
            self.unfinished |= written

    def absorb(self, other: "_Group") -> None:
        self.nodes += other.nodes
        self.read |= other.read
        self.written |= other.written
        self.unfinished |= other.unfinished
        other.merged_into = self

    def current(self) -> "_Group":
        """Return the group that now holds this one's nodes."""
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        if group is not self:
            self.merged_into = group
        return group


class _Fuser:
    """Takes nodes in the program's order. Nothing ever depends on a waiting group, so any of them can be merged."""

    def __init__(self, counted_nodes: Sequence[CountedNode], buffers: Sequence[Buffer]) -> None:
        self._buffers = buffers
        self._last_reader = {access.view.buffer: counted for counted in counted_nodes for access in counted.reads}
        self.placed: list[_Group] = []
        self._waiting: dict[_Group, int] = {}
        """The values number the groups in the order in which they began."""
        self._groups_begun = 0
        self._first_open = 0
        self._writer: dict[int, _Group] = {}
        self._readers: dict[int, list[_Group]] = defaultdict(list)
        """These groups have read each buffer since it was last written."""

    def close_kernels(self) -> None:
        """Place all that waits, and let nothing more join the kernels so far."""
        self._place(self._waiting)
        self._first_open = len(self.placed)

    def add(self, counted: CountedNode) -> None:
        read = {access.view.buffer for access in counted.reads}
        written = {access.view.buffer for access in counted.writes}
        if "random" in counted.node.traits:
            written.add(_RANDOM_STATE)
        earlier = {self._writer[buffer].current() for buffer in read | written if buffer in self._writer}
        for buffer in written:
            earlier.update(reader.current() for reader in self._readers.pop(buffer, ()))

        if counted.work.role == "light":
            group = self._group_to_join(counted, read, earlier)
        else:
            self._place(group for group in self._waiting if group in earlier or not self._may_wait(group))
            group = self._new_group()
            self._place([group])
        group.add(counted, read)
        for buffer in read:
            self._readers[buffer].append(group)
        for buffer in written:
            self._writer[buffer] = group

    def _group_to_join(self, counted: CountedNode, read: set[int], earlier: set[_Group]) -> _Group:
        """Find or make the group of a light node, which must run after, or as a part of, the `earlier` groups."""
        self._place(group for group in earlier if group.position is None and not read.isdisjoint(group.unfinished))
        branches = [group for group in earlier if group.position is None]
        after = max((group.after if group.position is None else group.position for group in earlier), default=-1)
        if after >= self._first_open and self._may_join(after, counted, read, branches):
            return self._merge(self.placed[after], branches)

        branches = branches or self._waiting_readers(read)
        if not branches:
            branches = [self._new_group()]
        first = min(branches, key=self._waiting.__getitem__)
        first.after = max(first.after, after)
        return self._merge(first, [group for group in branches if group is not first])

    def _may_join(self, position: int, counted: CountedNode, read: set[int], branches: list[_Group]) -> bool:
        """Whether a node and the waiting branches that it reads may join the last kernel that they depend on."""
        kernel = self.placed[position]
        if kernel.nodes[0].work.role not in ("anchor", "light") or read.isdisjoint(kernel.written):
            return False
        if any(not buffers.isdisjoint(kernel.unfinished) for buffers in (read, *(group.read for group in branches))):
            return False
        passed_kernels = len(self.placed) - 1 - position
        if passed_kernels == 0:
            return True
        # The node's results would be held while the kernels in between run, so they must not be much larger.
        sources = {buffer: self._buffers[buffer] for buffer in read & kernel.written}
        results = [self._buffers[view.buffer] for view in counted.node.outputs if view]
        if passed_kernels <= REACH_KERNELS:
            return sum(result.elements for result in results) <= sum(source.elements for source in sources.values())
        freed = [source for buffer, source in sources.items() if self._last_reader[buffer] is counted]
        return not branches and _activation_bytes(results) <= _activation_bytes(freed)

    def _waiting_readers(self, read: set[int]) -> list[_Group]:
        """Return a waiting group that loads one of the same buffers, if there is one."""
        for buffer in sorted(read):
            if self._readers[buffer]:
                group = self._readers[buffer][-1].current()
                if group.position is None:
                    return [group]
        return []

    def _may_wait(self, group: _Group) -> bool:
        """Whether a group may let another kernel go first, which keeps its operands alive in place of its result."""
        if len(self.placed) - group.began_at >= REACH_KERNELS:
            return False
        operands = (self._buffers[buffer] for buffer in group.read - group.written)
        results = (self._buffers[access.view.buffer] for access in group.nodes[-1].writes)
        return _activation_bytes(operands) <= _activation_bytes(results)

    def _new_group(self) -> _Group:
        group = _Group(began_at=len(self.placed))
        self._waiting[group] = self._groups_begun
        self._groups_begun += 1
        return group

    def _merge(self, target: _Group, branches: list[_Group]) -> _Group:
        for branch in sorted(branches, key=self._waiting.__getitem__):
            target.absorb(branch)
            del self._waiting[branch]
        return target

    def _place(self, groups: Iterable[_Group]) -> None:
        for group in sorted(groups, key=self._waiting.__getitem__):
            group.position = len(self.placed)
            self.placed.append(group)
            del self._waiting[group]


def _activation_bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.size_bytes for buffer in buffers if buffer.kind == "activation")
