"""Split each operator's error into what it adds and what it inherits.

Each operator runs three times: as compiled; in FP32 on the reference's operands; and in FP32 on the compiled
program's operands, taken before any cast or quantization that was made for it. The last lies between the other two.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import sqrt
from typing import NamedTuple

import torch
from msgspec.structs import replace

from neuronscope.profiler.debugging.walk import ROUNDING_OPS, Walk
from neuronscope.profiler.running.precision import result_views
from neuronscope.runtime.compiler.cast import in_fp32, reinterpreted_buffers
from neuronscope.runtime.executor.kernels import widen
from neuronscope.runtime.executor.memory import Memory, Tensors
from neuronscope.runtime.executor.tensors import as_reals, is_finite
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph, Node, View
from neuronscope.traces.debugging import Drift
from neuronscope.traces.settings.dtypes import FLOATS, LARGEST, NARROW_FLOATS

CHUNK_ELEMENTS = 2**20
_SUMS = ("aten.add", "aten.add_", "aten.sub", "aten.sub_", "aten.cat")


class Comparison(NamedTuple):
    drift: list[Drift]
    outputs: Tensors
    reference: Tensors
    resized: list[Node]


def reference_graph(graph: Graph, values: dict[int, torch.Tensor]) -> Graph:
    """The same operators with nothing rounded. A weight that exists only in 16 bits is widened at each use."""
    narrow = {index for index, buffer in enumerate(graph.buffers) if buffer.dtype in NARROW_FLOATS}
    narrow -= {
        buffer for buffer, tensor in values.items() if tensor.itemsize < 4 and graph.buffers[buffer].kind != "state"
    }
    wide = in_fp32(graph, narrow - reinterpreted_buffers(graph), lambda _: True)

    def unrounded(nodes: Sequence[Node], op: str) -> tuple[Node, ...]:
        return tuple(
            Node(op, {"self": node["self"]}, node.outputs) if node.op in ROUNDING_OPS else node for node in nodes
        )

    return replace(wide, prelude=unrounded(wide.prelude, "aten.alias"), nodes=unrounded(wide.nodes, "aten.clone"))


def _chunks(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """In FP64 and in parts, so that sums neither overflow nor take much memory."""
    for parts in zip(*(tensor.reshape(-1).split(CHUNK_ELEMENTS) for tensor in tensors), strict=True):
        yield [as_reals(part) for part in parts]


def _errors(actual: torch.Tensor, local: torch.Tensor, reference: torch.Tensor) -> tuple[float, ...] | None:
    """Own, inherited and whole error, and the result's norm."""
    sums, counted = torch.zeros(5, dtype=torch.float64), 0
    for parts in _chunks(actual, local, reference):
        # A mask's lowest value stands for -Inf, and would drown every other.
        usable = parts[0].abs() + parts[1].abs() + parts[2].abs() < LARGEST["bf16"]
        given, between, wanted = parts if usable.all() else (part[usable] for part in parts)
        sums += torch.stack(
            [item.square().sum() for item in (given - between, between - wanted, given - wanted, between, wanted)]
        )
        counted += given.numel()
    own, inherited, whole, between_norm, norm = sums.sqrt().tolist()
    scale = norm or whole or 1
    return (own / (between_norm or own or 1), inherited / scale, whole / scale, norm) if counted else None


def _lost_shares(rounded: torch.Tensor, exact: torch.Tensor) -> tuple[float, float]:
    """Of the values, those that overflowed, and those that were flushed to zero."""
    rounded, count = widen(rounded), max(exact.numel(), 1)
    overflowed = 0 if is_finite(rounded) else int((exact.isfinite() & ~rounded.isfinite()).sum())
    return overflowed / count, int(((rounded == 0) & (exact != 0)).sum()) / count


class _Comparer:
    def __init__(self, graph: Graph, values: dict[int, torch.Tensor], inputs: Tensors, unrounded: Tensors) -> None:
        self.actual = Walk(graph, values, inputs)
        self.reference = Walk(reference_graph(graph, values), values, unrounded)
        self._before_rounding = Memory(self.reference.graph.buffers, set(), {})
        self._rounded: set[int] = set()
        self.rows: dict[int, Drift] = {}
        self._sizes: dict[int, tuple[float, float]] = {}
        """The whole error and the norm of each operator's result."""
        self.sources: dict[int, dict[int, float]] = {}
        """For each operator, the earlier ones whose error it inherits, with their weights."""
        self.writers: dict[int, int] = {}

    def _exact(self, view: View) -> torch.Tensor:
        """`view` is the reference's."""
        kind = self.actual.graph.buffers[view.buffer].kind
        if view.buffer in self._rounded:
            return self._before_rounding.load(view)
        if kind in FIXED_KINDS:
            return self.reference.load(view)
        return widen(self.actual.load(self._as_compiled(view)))

    def _as_compiled(self, view: View) -> View:
        was, now = (walk.graph.buffers[view.buffer].dtype for walk in (self.actual, self.reference))
        return view if was == now else replace(view, dtype=was)

    def step(self, position: int) -> Tensors:
        node, twin = self.actual.nodes[position], self.reference.nodes[position]
        results = self.actual.attempt(position)
        wanted = self.reference.attempt(position)
        if position >= len(self.actual.graph.prelude):
            if node.op in ROUNDING_OPS:
                self._before_rounding.store(twin.output, self._exact(twin["self"]).clone())
                self._rounded.add(node.output.buffer)
                if (source := node["self"].buffer) in self.writers:
                    self.writers[node.output.buffer] = self.writers[source]
            else:
                self._measure(position, results[0], wanted[0])
        for walk, made in (self.actual, results), (self.reference, wanted):
            walk.commit(position, made)
        dead = self._rounded.intersection(self.actual.dying(position))
        self._before_rounding.free(dead)
        self._rounded -= dead
        return results

    def _measure(self, position: int, result: torch.Tensor, wanted: torch.Tensor) -> None:
        node, twin = self.actual.nodes[position], self.reference.nodes[position]
        earlier = {self.writers[view.buffer] for view in node.operands if view.buffer in self.writers}
        # A sum's error is absolute, so a small branch counts for little in a large residual stream.
        self.sources[position] = {
            at: (error * (norm if node.op in _SUMS else 1)) ** 2 for at in earlier for error, norm in [self._sizes[at]]
        }
        self.writers |= {view.buffer: position for view in node.written}
        if node.output.dtype not in FLOATS:
            self._sizes[position] = sqrt(float((result != wanted).float().mean().nan_to_num())), 0
            return
        local = self.reference.attempt(position, self._exact)[0]
        own, inherited, whole, norm = _errors(result, local, wanted) or (None, None, None, 0)
        self._sizes[position] = whole or 0, norm or 0
        shares = [_lost_shares(result, local)]
        for view, wide in zip(node.operands, twin.operands, strict=True):
            buffer = self.actual.graph.buffers[view.buffer]
            is_cast_weight = buffer.kind in FIXED_KINDS and (buffer.stored_as or view.dtype != wide.dtype)
            if view.buffer in self._rounded or (is_cast_weight and node.op != "aten.embedding"):
                shares.append(_lost_shares(self.actual.load(view), widen(self._exact(wide))))
        overflowed, flushed = map(max, zip(*shares, strict=True))
        self.rows[position] = Drift(
            position=position,
            op=node.op,
            module=node.module,
            source=node.source or None,
            dtype=node.output.dtype,
            own_error=own,
            inherited_error=inherited,
            error=whole,
            overflow_share=overflowed,
            flushed_share=flushed,
        )

    def output_shares(self) -> dict[int, float]:
        """Hand the outputs' error back through the graph. Errors are taken to be independent, so their squares add."""
        graph = self.actual.graph
        last = {self.writers[view.buffer] for view in result_views(graph) if view.buffer in self.writers}
        owed: dict[int, float] = defaultdict(float)
        total = sum(self._sizes[position][0] ** 2 for position in last)
        owed |= {position: self._sizes[position][0] ** 2 / total for position in last if total}
        shares = {}
        for position, sources in reversed(self.sources.items()):
            row = self.rows.get(position)
            own, inherited = ((row.own_error or 0) ** 2, (row.inherited_error or 0) ** 2) if row else (0, 1)
            shares[position] = owed[position] * own / (own + inherited or 1)
            for source, weight in sources.items():
                owed[source] += (owed[position] - shares[position]) * weight / (sum(sources.values()) or 1)
        return shares


def compare(
    graph: Graph,
    values: dict[int, torch.Tensor],
    inputs: Tensors,
    unrounded_inputs: Tensors,
    on_result: Callable[[Node, Tensors], None],
) -> Comparison:
    """A program in which nothing is rounded is its own reference, and has no drift."""

    def report(position: int, node: Node, results: Tensors) -> None:
        if position >= len(graph.prelude) and node.op not in ROUNDING_OPS:
            on_result(node, results)

    if all(buffer.dtype not in NARROW_FLOATS and not buffer.stored_as for buffer in graph.buffers):
        walk = Walk(graph, values, inputs)
        outputs = walk.finish(report)
        return Comparison([], outputs, outputs, walk.resized)
    comparer = _Comparer(graph, values, inputs, unrounded_inputs)
    for position, node in enumerate(comparer.actual.nodes):
        report(position, node, comparer.step(position))
    shares = comparer.output_shares()
    drift = [replace(row, output_share=shares[position]) for position, row in comparer.rows.items()]
    walks = comparer.actual, comparer.reference
    return Comparison(drift, walks[0].outputs(), walks[1].outputs(), [*walks[0].resized, *walks[1].resized])
