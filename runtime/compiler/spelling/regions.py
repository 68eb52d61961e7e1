"""Find regions: sets of operators that compute one result from one tensor, and whose other results nothing uses."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph, Node, View

MAX_REGION_NODES = 48
"""The limit keeps the search linear in the number of operators."""
_OUTSIDE = -1
"""This position stands for what writes a buffer before the call, or reads it afterwards."""


class Value(NamedTuple):
    """What a buffer holds after the node at position `writer` has written it."""

    writer: int
    buffer: int


class Region(NamedTuple):
    positions: tuple[int, ...]
    """The nodes are in the program's order, and the last one gives the result."""
    source: Value
    """All else that the nodes read is either a coefficient or the result of one of them."""


IsCoefficient = Callable[[Value, View], bool]


class Flow:
    """Which node made each value of a graph, and which nodes use it."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.buffers = graph.buffers
        self.values: list[tuple[Value, ...]] = []
        """Each node has the value of each of its operands."""
        self._inputs = {view.buffer: view for view in graph.inputs}
        self._readers: dict[int, set[int]] = defaultdict(set)
        self._overwriter: dict[Value, int] = {}
        self._fixed_writers: set[int] = set()
        writers: dict[int, int] = {}
        for position, node in enumerate(graph.nodes):
            values = tuple([Value(writers.get(view.buffer, _OUTSIDE), view.buffer) for view in node.operands])
            self.values.append(values)
            for value in values:
                self._readers[value.writer].add(position)
            if all(map(self.is_fixed, values)) and "random" not in node.traits:
                self._fixed_writers.add(position)
            for view in node.written:
                if node.mutates:
                    self._overwriter[Value(writers.get(view.buffer, _OUTSIDE), view.buffer)] = position
                writers[view.buffer] = position
        outputs = {view.buffer for view in graph.outputs}
        for buffer, position in writers.items():
            if buffer in outputs or graph.buffers[buffer].kind != "activation":
                self._readers[position].add(_OUTSIDE)

    def is_fixed(self, value: Value) -> bool:
        """Whether a value follows from weights and constants alone."""
        if value.writer == _OUTSIDE:
            return self.buffers[value.buffer].kind in FIXED_KINDS
        return value.writer in self._fixed_writers

    def first_view(self, value: Value) -> View | None:
        """Return the view in which a value was made, before any reshape."""
        if value.writer == _OUTSIDE:
            return self._inputs.get(value.buffer)
        return next(view for view in self.nodes[value.writer].written if view.buffer == value.buffer)

    def reads(self, position: int) -> Iterator[tuple[Value, View]]:
        return zip(self.values[position], self.nodes[position].operands, strict=True)

    def regions_ending_at(
        self, last: int, may_join: Callable[[int], bool], is_coefficient: IsCoefficient
    ) -> Iterator[Region]:
        """Yield the regions whose result the node at `last` gives. Each one contains the one before it."""
        members: set[int] = set()
        needed: set[Value] = set()
        position = last
        while len(members) < MAX_REGION_NODES and may_join(position) and self._writes_whole_buffers(position):
            members.add(position)
            needed = {value for value in needed if value.writer != position}
            needed.update(value for value, view in self.reads(position) if not is_coefficient(value, view))
            if not needed:
                return
            latest = max(needed)
            if len(needed) == 1:
                yield Region(tuple(sorted(members)), latest)
            # No earlier node can read the latest value, so if it cannot join, no larger region has a single source.
            position = latest.writer
            if position == _OUTSIDE or not self._readers[position] <= members:
                return

    def can_run_at_once(self, region: Region) -> bool:
        """Whether all of a region could run where its last node does, although buffers are updated in place."""
        own_buffers = {region.source.buffer}
        for position in region.positions:
            node = self.nodes[position]
            own_buffers.update(view.buffer for view in node.outputs if view)
            if node.output.buffer not in own_buffers:
                return False
            for value in self.values[position]:
                overwriter = self._overwriter.get(value)
                if overwriter is not None and overwriter < region.positions[-1] and overwriter not in region.positions:
                    return False
        return True

    def _writes_whole_buffers(self, position: int) -> bool:
        node = self.nodes[position]
        return not node.mutates or node.output.elements == self.buffers[node.output.buffer].elements


def is_plain(node: Node) -> bool:
    """Whether a node runs on the device at the cost of its own rule, and gives the same result in every call."""
    is_special = node.declared or node.is_executor_only or "random" in node.traits
    return not is_special and bool(node.written) and "out" not in node.arguments and node.output.elements > 0
