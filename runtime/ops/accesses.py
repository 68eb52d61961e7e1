"""Count the distinct bytes that an operator reads and writes."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Buffer, Node, View, views_in
from neuronscope.runtime.ops.work import Work, split
from neuronscope.traces.settings.dtypes import SIZE_BYTES


class Access(Struct, frozen=True, gc=False):
    """The distinct bytes that an operator reads from, or writes to, one view."""

    argument: str
    """The name is empty for a write."""
    view: View
    size_bytes: int


class BytesRead:
    """What an operator or a kernel has read so far."""

    def __init__(self) -> None:
        self._by_buffer: dict[int, int] = {}
        self._by_window: dict[tuple[int, int, int, int], int] = {}

    def read(self, view: View, size_bytes: int, buffer: Buffer) -> int:
        """Add the part of a read that is new, and return its size.

        Different windows on a buffer are taken not to overlap until they must.
        """
        window = _window(view)
        if view.buffer in self._by_buffer:
            unread_bytes = buffer.size_bytes - self._by_buffer[view.buffer]
            size_bytes = max(0, min(size_bytes - self._by_window.get(window, 0), unread_bytes))
        if size_bytes:
            self._add(window, size_bytes)
        return size_bytes

    def hold(self, access: Access) -> None:
        """Add bytes that need not be read, because they were written here."""
        self._add(_window(access.view), access.size_bytes)

    def _add(self, window: tuple[int, int, int, int], size_bytes: int) -> None:
        self._by_buffer[window[0]] = self._by_buffer.get(window[0], 0) + size_bytes
        self._by_window[window] = self._by_window.get(window, 0) + size_bytes


def _window(view: View) -> tuple[int, int, int, int]:
    return view.buffer, view.offset, view.span, view.distinct_elements


def accesses_of(node: Node, work: Work, buffers: Sequence[Buffer]) -> tuple[list[Access], list[Access]]:
    """Return a node's reads and its writes. Where the user declared its bytes, those are spread over them."""
    reads = reads_of(node, work, buffers)
    writes = writes_of(node, work, buffers)
    if work.size_bytes is None:
        return reads, writes
    accesses = reads + writes
    sizes = split(work.size_bytes, [access.size_bytes for access in accesses])
    scaled = [replace(access, size_bytes=size) for access, size in zip(accesses, sizes, strict=True)]
    return scaled[: len(reads)], scaled[len(reads) :]


def min_bytes(node: Node, work: Work, buffers: Sequence[Buffer]) -> int:
    """Return the bytes that a node moves if it touches each element only once."""
    reads, writes = accesses_of(node, work, buffers)
    return sum(access.size_bytes for access in reads + writes)


def reads_of(node: Node, work: Work, buffers: Sequence[Buffer]) -> list[Access]:
    """Return a node's reads, in which each element counts once however many arguments cover it."""
    reads: list[Access] = []
    so_far = BytesRead()
    for name, argument in node.arguments.items():
        if name == "out":
            continue
        for view in views_in(argument):
            buffer = buffers[view.buffer]
            elements = min(work.reads.get(name, view.elements), view.distinct_elements)
            new_bytes = so_far.read(view, _size_bytes(view, elements, buffer), buffer)
            if new_bytes:
                reads.append(Access(name, view, new_bytes))
    return reads


def writes_of(node: Node, work: Work, buffers: Sequence[Buffer]) -> list[Access]:
    writes = []
    for view in node.written:
        elements = view.distinct_elements if work.written is None else work.written
        writes.append(Access("", view, _size_bytes(view, elements, buffers[view.buffer])))
    return writes


def _size_bytes(view: View, elements: int, buffer: Buffer) -> int:
    if buffer.stored_bits is None:
        return elements * SIZE_BYTES[view.dtype]
    return round(elements * buffer.element_bytes)
