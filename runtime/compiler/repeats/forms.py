"""Compare runs of nodes, whichever buffers and modules they name."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Buffer, Node, View

Links = list[int | None]
"""Each buffer of a run has its position among the buffers of the run before, or None if that does not use it."""


class Form(NamedTuple):
    """A run of nodes, with what it computes apart from where."""

    nodes: list[Node]
    """These have no module, and their views name positions in `buffers`."""
    records: list[Buffer]
    """These describe the buffers, without their names and origins."""
    buffers: list[int]
    """The buffers are in the order of their first use."""
    names: list[str]
    """These are the names of the buffers, and then the module of each node."""

    @property
    def modules(self) -> list[str]:
        return self.names[len(self.buffers) :]

    def is_like(self, other: "Form") -> bool:
        return self.records == other.records and self.nodes == other.nodes

    def links_to(self, earlier: "Form") -> Links:
        positions = {buffer: position for position, buffer in enumerate(earlier.buffers)}
        return [positions.get(buffer) for buffer in self.buffers]


def form_of(nodes: Sequence[Node], buffers: Sequence[Buffer]) -> Form:
    positions: dict[int, int] = {}

    def by_position(view: View) -> View:
        position = positions.setdefault(view.buffer, len(positions))
        return View(position, view.shape, view.strides, view.dtype, view.offset)

    plain_nodes = [node.with_views(by_position, module="") for node in nodes]
    records = [buffers[buffer] for buffer in positions]
    return Form(
        nodes=plain_nodes,
        records=[replace(record, name="", origin=None) for record in records],
        buffers=list(positions),
        names=[record.name for record in records] + [node.module for node in nodes],
    )


def buffers_of(nodes: Iterable[Node]) -> set[int]:
    return {view.buffer for node in nodes for view in (*node.operands, *node.written)}
