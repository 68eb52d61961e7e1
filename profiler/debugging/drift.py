"""Split each operator's error into what it adds and what it inherits.

Each operator is computed three times:

- the *actual* result is the compiled program's;
- the *reference* result is computed in FP32 on the reference's operands;
- the *local* result is computed in FP32 on the compiled program's operands, taken before any cast or quantization
  that was made for the operator.

The local result lies between the other two. From it to the actual result is the operator's own error, and from the
reference to it is the error that the operator inherits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import sqrt
from typing import NamedTuple

import torch
from msgspec.structs import replace

from neuronscope.profiler.debugging.execution import DebugExecution, is_rounding
from neuronscope.profiler.running.output_error import result_views
from neuronscope.runtime.compiler.cast import in_fp32, reinterpreted_buffers
from neuronscope.runtime.executor.interpreter import is_rounded
from neuronscope.runtime.executor.kernels import widen
from neuronscope.runtime.executor.memory import Memory, Tensors
from neuronscope.runtime.executor.tensors import as_reals, is_finite
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph, Node, View
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.debugging import Drift
from neuronscope.traces.settings.dtypes import FLOATS, LARGEST, NARROW_FLOATS

CHUNK_ELEMENTS = 2**20


class Comparison(NamedTuple):
    """The drift of each operator, and the outputs of both the compiled program and its reference."""

    drift: list[Drift]
    outputs: Tensors
    reference: Tensors
    resized: list[Node]


class _Errors(NamedTuple):
    """The relative errors of one result. They are None if it has no value that can be compared."""

    own: float | None = None
    inherited: float | None = None
    whole: float | None = None
    norm: float = 0
    """This is the norm of the reference result."""


class _LostShares(NamedTuple):
    """The shares of a tensor's values that rounding took out of range."""

    overflowed: float
    flushed: float


def compare(
    graph: Graph,
    values: dict[int, torch.Tensor],
    inputs: Tensors,
    unrounded_inputs: Tensors,
    on_result: Callable[[Node, Tensors], None],
) -> Comparison:
    """Execute a program beside its reference. `on_result` sees the results of each of the model's own operators."""
    actual = DebugExecution(graph, values, inputs)
    comparer = None
    if is_rounded(graph):
        comparer = _Comparer(actual, DebugExecution(reference_graph(graph, values), values, unrounded_inputs))

    def results_at(position: int) -> Tensors:
        node = actual.nodes[position]
        results = actual.attempt(position)
        if comparer is not None:
            comparer.follow(position, results)
        if position >= len(graph.prelude) and not is_rounding(node):
            on_result(node, results)
        return results

    outputs = actual.run(results_at)
    if comparer is None:  # A program in which nothing is rounded is its own reference, and has no drift.
        return Comparison(drift=[], outputs=outputs, reference=outputs, resized=actual.resized)
    return Comparison(
        drift=comparer.drift(),
        outputs=outputs,
        reference=comparer.reference.outputs(),
        resized=actual.resized + comparer.reference.resized,
    )


def reference_graph(graph: Graph, values: dict[int, torch.Tensor]) -> Graph:
    """Return the same operators with nothing rounded. A weight that exists only in 16 bits is widened at each use."""
    narrow = {index for index, buffer in enumerate(graph.buffers) if buffer.dtype in NARROW_FLOATS}
    narrow_weights = {
        buffer for buffer, tensor in values.items() if tensor.itemsize < 4 and graph.buffers[buffer].kind != "state"
    }
    wide = in_fp32(graph, narrow - narrow_weights - reinterpreted_buffers(graph), lambda _: True)
    return replace(
        wide, prelude=_without_rounding(wide.prelude, "aten.alias"), nodes=_without_rounding(wide.nodes, "aten.clone")
    )


def _without_rounding(nodes: Sequence[Node], stand_in: str) -> tuple[Node, ...]:
    """Replace each cast or quantization by the operator `stand_in`, so that all nodes keep their positions."""
    return tuple(Node(stand_in, {"self": node["self"]}, node.outputs) if is_rounding(node) else node for node in nodes)


def _chunks(*tensors: torch.Tensor) -> Iterator[Tensors]:
    """Yield matching parts of the tensors in FP64, so that sums over them neither overflow nor take much memory."""
    split_tensors = [tensor.reshape(-1).split(CHUNK_ELEMENTS) for tensor in tensors]
    for parts in zip(*split_tensors, strict=True):
        yield [as_reals(part) for part in parts]


def _errors(actual_result: torch.Tensor, local_result: torch.Tensor, reference_result: torch.Tensor) -> _Errors:
    squares = torch.zeros(5, dtype=torch.float64)
    counted = 0
    for actual, local, reference in _chunks(actual_result, local_result, reference_result):
        # A mask's lowest value stands for -Inf, and would drown every other.
        usable = actual.abs() + local.abs() + reference.abs() < LARGEST["bf16"]
        if not usable.all():
            actual, local, reference = actual[usable], local[usable], reference[usable]
        vectors = (actual - local, local - reference, actual - reference, local, reference)
        squares += torch.stack([vector.square().sum() for vector in vectors])
        counted += actual.numel()
    if not counted:
        return _Errors()
    own, inherited, whole, local_norm, reference_norm = squares.sqrt().tolist()
    # Where the exact result is all zeros, any error counts as 100%.
    local_scale = local_norm or own or 1
    reference_scale = reference_norm or whole or 1
    return _Errors(
        own=own / local_scale, inherited=inherited / reference_scale, whole=whole / reference_scale, norm=reference_norm
    )


def _lost_shares(rounded: torch.Tensor, exact: torch.Tensor) -> _LostShares:
    rounded = widen(rounded)
    count = max(exact.numel(), 1)
    overflowed = 0 if is_finite(rounded) else int((exact.isfinite() & ~rounded.isfinite()).sum())
    flushed = int(((rounded == 0) & (exact != 0)).sum())
    return _LostShares(overflowed / count, flushed / count)


class _Comparer:
    """Keeps the reference in step with the actual execution, and measures each operator against it."""

    def __init__(self, actual: DebugExecution, reference: DebugExecution) -> None:
        self.actual = actual
        self.reference = reference
        self._rounded: set[int] = set()
        """These live buffers hold the result of a cast or a quantization."""
        self._before_rounding = Memory(reference.graph.buffers)
        """This holds the values that each of the rounded buffers was made from."""
        self._writers: dict[int, int] = {}
        """This gives the position of the operator that last wrote each buffer, looking through casts."""

        # The keys of the rest are positions of operators.
        self._rows: dict[int, Drift] = {}
        self._whole_errors: dict[int, float] = {}
        self._norms: dict[int, float] = {}
        self._sources: dict[int, dict[int, float]] = {}
        """An operator inherits error from these earlier ones, in proportion to their weights."""

    def follow(self, position: int, results: Tensors) -> None:
        """Take the reference through one node, whose actual `results` are about to be stored."""
        reference_results = self.reference.attempt(position)
        if position >= len(self.actual.graph.prelude):
            if is_rounding(self.actual.nodes[position]):
                self._remember_unrounded(position)
            else:
                self._link_to_sources(position)
                self._measure(position, results[0], reference_results[0])
        self.reference.commit(position, reference_results)
        dead = self._rounded.intersection(self.actual.dead_buffers(position))
        self._before_rounding.free(dead)
        self._rounded -= dead

    def drift(self) -> list[Drift]:
        """Return a row for each operator with a floating-point result, once the execution is over."""
        shares = self._output_shares()
        return [replace(row, output_share=shares[position]) for position, row in self._rows.items()]

    def _local_operand(self, view: View) -> torch.Tensor:
        """Return what the actual execution has for a view of the reference graph, before any rounding."""
        buffer = self.actual.graph.buffers[view.buffer]
        if view.buffer in self._rounded:
            return self._before_rounding.load(view)
        if buffer.kind in FIXED_KINDS:
            return self.reference.load(view)
        if buffer.dtype != self.reference.graph.buffers[view.buffer].dtype:
            view = replace(view, dtype=buffer.dtype)
        return widen(self.actual.load(view))

    def _remember_unrounded(self, position: int) -> None:
        node = self.actual.nodes[position]
        reference_node = self.reference.nodes[position]
        self._before_rounding.store(reference_node.output, self._local_operand(reference_node["self"]).clone())
        self._rounded.add(node.output.buffer)
        source = node["self"].buffer
        if source in self._writers:
            self._writers[node.output.buffer] = self._writers[source]

    def _link_to_sources(self, position: int) -> None:
        node = self.actual.nodes[position]
        sources = {self._writers[view.buffer] for view in node.operands if view.buffer in self._writers}
        weights = {}
        for source in sources:
            error = self._whole_errors[source]
            # A sum's error is absolute, so a small branch counts for little in a large residual stream.
            if operator_of(node).sums_operands:
                error *= self._norms[source]
            weights[source] = error**2
        self._sources[position] = weights
        for view in node.written:
            self._writers[view.buffer] = position

    def _measure(self, position: int, result: torch.Tensor, reference_result: torch.Tensor) -> None:
        node = self.actual.nodes[position]
        if node.output.dtype not in FLOATS:
            differing_share = float((result != reference_result).float().mean().nan_to_num())
            self._whole_errors[position] = sqrt(differing_share)
            self._norms[position] = 0
            return
        local_result = self.reference.attempt(position, self._local_operand)[0]
        errors = _errors(result, local_result, reference_result)
        self._whole_errors[position] = errors.whole or 0
        self._norms[position] = errors.norm
        lost = [_lost_shares(result, local_result), *self._lost_in_operands(position)]
        self._rows[position] = Drift(
            position=position,
            op=node.op,
            module=node.module,
            source=node.source or None,
            dtype=node.output.dtype,
            own_error=errors.own,
            inherited_error=errors.inherited,
            error=errors.whole,
            overflow_share=max(shares.overflowed for shares in lost),
            flushed_share=max(shares.flushed for shares in lost),
        )

    def _lost_in_operands(self, position: int) -> Iterator[_LostShares]:
        """Yield what was lost from each operand that was cast or quantized for an operator."""
        node = self.actual.nodes[position]
        for view, reference_view in zip(node.operands, self.reference.nodes[position].operands, strict=True):
            buffer = self.actual.graph.buffers[view.buffer]
            is_cast_weight = buffer.kind in FIXED_KINDS and (buffer.stored_as or view.dtype != reference_view.dtype)
            if view.buffer in self._rounded or (is_cast_weight and not operator_of(node).is_embedding):
                yield _lost_shares(self.actual.load(view), widen(self._local_operand(reference_view)))

    def _output_shares(self) -> dict[int, float]:
        """Hand the outputs' error back through the graph, and return the share that began at each operator.

        Errors are taken to be independent, so their squares add.
        """
        views = result_views(self.actual.graph)
        last_writers = {self._writers[view.buffer] for view in views if view.buffer in self._writers}
        total = sum(self._whole_errors[position] ** 2 for position in last_writers)
        # This is the share of the outputs' error that has passed through each operator.
        passing: dict[int, float] = defaultdict(float)
        if total:
            for position in last_writers:
                passing[position] = self._whole_errors[position] ** 2 / total

        shares = {}
        for position, weights in reversed(self._sources.items()):
            shares[position] = self._own_part(position, passing[position])
            inherited_share = passing[position] - shares[position]
            total_weight = sum(weights.values()) or 1
            for source, weight in weights.items():
                passing[source] += inherited_share * weight / total_weight
        return shares

    def _own_part(self, position: int, share: float) -> float:
        """Return how much of the `share` that passed through an operator began there."""
        row = self._rows.get(position)
        if row is None:  # An operator with an integer result only passes error on.
            return 0.0
        own = (row.own_error or 0) ** 2
        inherited = (row.inherited_error or 0) ** 2
        return share * own / (own + inherited or 1)
