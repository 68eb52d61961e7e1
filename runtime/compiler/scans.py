"""Time a Python loop of `state = decay[t] * state + update[t]` as one scan, which the Vector engine has built in.

Where each state is then multiplied by a vector and the results are stacked, as in a state-space layer, that joins the
scan's kernel, so the states never reach memory. AWS's tutorial builds this kernel (nki/guides/tutorials/fused_mamba).
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Argument, Graph, Node, View, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.linear import is_addition, is_cast
from neuronscope.traces.notes import Note

MIN_STEPS = 4
"""A shorter run of multiplications and additions may be no loop at all, and gains little."""


class _Step(NamedTuple):
    """One turn of the loop, with the positions of its two nodes."""

    product: int
    total: int
    previous: View
    decay: View
    update: View
    state: View


class _Readout(NamedTuple):
    """The nodes that multiply one state by a vector, of which the last is the matmul."""

    positions: list[int]
    vector: View


def roll_scans(graph: Graph) -> Graph:
    """Replace each unrolled linear recurrence by a scan."""
    return _Roller(graph).run()


class _Roller:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = graph.nodes
        self._buffers = list(graph.buffers)
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._writers: dict[int, list[int]] = defaultdict(list)
        for position, node in enumerate(graph.nodes):
            for view in node.operands:
                self._readers[view.buffer].append(position)
            for view in node.written:
                self._writers[view.buffer].append(position)
        self._outputs = {view.buffer for view in graph.outputs}
        self._replaced: dict[int, list[Node]] = {}
        self._moved: dict[int, View] = {}
        """This maps the buffer of each step's state to its place among the scan's results."""

    def run(self) -> Graph:
        for position, node in enumerate(self._nodes):
            if position in self._replaced or not _is_elementwise_product(node):
                continue
            for previous in node.operands:
                steps = self._steps_from(position, previous)
                if len(steps) >= MIN_STEPS:
                    self._roll(steps)
                    break
        if not self._replaced:
            return self._graph
        nodes = [new for at, node in enumerate(self._nodes) for new in self._replaced.get(at, [node])]
        rolled = replace(self._graph, buffers=tuple(self._buffers), nodes=tuple(map(self._with_moved_states, nodes)))
        return rolled.noting(
            Note(
                "A Python loop over time steps is timed as a scan kernel, which you must supply. Compiled as a loop, "
                "AWS's Mamba example takes about 900 times as long as its kernel."
            )
        )

    def _steps_from(self, position: int, previous: View) -> list[_Step]:
        """Follow a state for as long as each step takes the next slice of the same two tensors."""
        steps: list[_Step] = []
        step = self._step_at(position, previous)
        if step and not (self._is_final(step.decay, position) and self._is_final(step.update, position)):
            return []
        while step and self._continues(steps, step):
            steps.append(step)
            candidates = (self._step_at(reader, step.state) for reader in self._readers[step.state.buffer])
            step = next(filter(None, candidates), None)
        return steps

    def _step_at(self, position: int, previous: View) -> _Step | None:
        product = self._nodes[position]
        if not _is_elementwise_product(product) or previous not in product.operands or not self._is_plain(position):
            return None
        at = self._only_reader(product.output)
        if at is None or not is_addition(self._nodes[at]) or not self._is_plain(at):
            return None
        total = self._nodes[at]
        decays = [view for view in product.operands if view != previous]
        updates = [view for view in total.operands if view != product.output]
        state = total.output
        if len(total.operands) != 2 or len(decays) != 1 or len(updates) != 1:
            return None
        if not previous.shape == product.output.shape == state.shape or product.output.dtype != state.dtype:
            return None
        return _Step(position, at, previous, decays[0], updates[0], state)

    def _continues(self, steps: list[_Step], step: _Step) -> bool:
        if not steps:
            return True
        sample = [*steps[:2], step]
        if steps[-1].state.buffer in self._outputs or replace(step.state, buffer=0) != replace(
            steps[0].state, buffer=0
        ):
            return False
        decays, updates = [each.decay for each in sample], [each.update for each in sample]
        return _is_slice(len(steps), decays) and _is_slice(len(steps), updates)

    def _is_plain(self, position: int) -> bool:
        """Whether a node makes a new tensor that nothing changes afterwards, and passes gradients as usual."""
        node = self._nodes[position]
        if position in self._replaced or node.mutates or node.is_executor_only:
            return False
        stops_gradients = bool(node.frozen) and self._graph.workload.phase == "train"
        return not stops_gradients and len(self._writers[node.output.buffer]) == 1

    def _is_final(self, view: View, position: int) -> bool:
        """Whether nothing writes a view's buffer from `position` on."""
        return all(writer < position for writer in self._writers[view.buffer])

    def _only_reader(self, view: View) -> int | None:
        readers = self._readers[view.buffer]
        return readers[0] if len(readers) == 1 and view.buffer not in self._outputs else None

    def _roll(self, steps: list[_Step]) -> None:
        first, last = steps[0], steps[-1]
        owner = self._nodes[first.total]
        shape, rank = first.state.shape, len(first.state.shape)
        size = first.state.elements
        states = new_view(self._buffers, (len(steps), *shape), first.state.dtype, like=(size, *first.state.strides))
        places = [replace(first.state, buffer=states.buffer, offset=index * size) for index in range(len(steps))]
        arguments: dict[str, Argument] = {
            "decay": _stacked([step.decay for step in steps], rank),
            "update": _stacked([step.update for step in steps], rank),
            "initial": first.previous,
        }
        for step in steps:
            self._replaced |= {step.product: [], step.total: []}
        self._replaced[first.product] = [
            _node_for(owner, "neuronscope.linear_scan", arguments, states),
            _node_for(owner, "aten.clone", {"self": places[-1]}, last.state),
        ]
        self._moved |= {step.state.buffer: place for step, place in zip(steps[:-1], places, strict=False)}
        self._roll_readouts(steps, states)

    def _roll_readouts(self, steps: list[_Step], states: View) -> None:
        """If the loop stacks each state's product with a vector, compute all of those in one multiplication and sum."""
        readouts = [readout for step in steps if (readout := self._readout_of(step.state))]
        if len(readouts) < len(steps):
            return
        matmuls = [self._nodes[readout.positions[-1]] for readout in readouts]
        at = self._only_reader(matmuls[0].output)
        if at is None or any(self._only_reader(matmul.output) != at for matmul in matmuls):
            return
        stack, vectors = self._nodes[at], [readout.vector for readout in readouts]
        results = [replace(each.output, shape=states.shape[1:-1], strides=each.output.strides[:-1]) for each in matmuls]
        if not operator_of(stack).stacks or list(stack["tensors"]) != results or not self._is_plain(at):
            return
        are_slices = all(_is_slice(index, [*vectors[:2], vector]) for index, vector in enumerate(vectors))
        if not are_slices or not self._is_final(vectors[0], steps[0].product):
            return

        rank = len(states.shape) - 1
        rows = _stacked(vectors, rank).permuted((*range(rank - 1), rank, rank - 1))
        products = new_view(self._buffers, states.shape, "fp32", like=states.strides)
        time_axis = stack.get("dim", 0) % rank
        result = stack.output.permuted((time_axis, *(axis for axis in range(rank) if axis != time_axis)))
        multiply = _node_for(matmuls[0], "aten.mul", {"self": states, "other": rows}, products)
        add_up = _node_for(matmuls[0], "aten.sum", {"self": products, "dim": (-1,)}, result)
        self._replaced |= {position: [] for readout in readouts for position in readout.positions}
        self._replaced[at] = [
            replace(multiply, overload="Tensor", traits=("pointwise",), widen=True),
            replace(add_up, overload="dim_IntList"),
        ]

    def _readout_of(self, state: View) -> _Readout | None:
        for reader in self._readers[state.buffer]:
            positions, view = [reader], state
            node = self._nodes[reader]
            if is_cast(node) and node["self"] == state and (following := self._only_reader(node.output)) is not None:
                positions, view = [reader, following], node.output
                node = self._nodes[following]
            entry = operator_of(node)
            if not entry.multiplies_batches or len(node.operands) != 2 or not all(map(self._is_plain, positions)):
                continue
            left, right = (node[name] for name in entry.factors)
            is_column = len(right.shape) >= 2 and node.output.shape == (*state.shape[:-1], 1)
            if left == view and len(state.shape) >= 2 and is_column and state.dtype != "fp64":
                return _Readout(positions, right)
        return None

    def _with_moved_states(self, node: Node) -> Node:
        def moved(view: View) -> View:
            place = self._moved.get(view.buffer)
            return replace(view, buffer=place.buffer, offset=place.offset + view.offset) if place else view

        return node.with_views(moved) if any(view.buffer in self._moved for view in node.operands) else node


def _is_elementwise_product(node: Node) -> bool:
    entry = operator_of(node)
    return entry.family == "elementwise" and bool(entry.factors) and len(node.operands) == 2


def _is_slice(index: int, views: Sequence[View]) -> bool:
    """Whether the last of the views is number `index` in the series of slices that the first two begin."""
    stride = views[1].offset - views[0].offset
    return stride >= 0 and views[-1] == replace(views[0], offset=views[0].offset + index * stride)


def _stacked(views: Sequence[View], rank: int) -> View:
    """Return evenly spaced slices as one view, with time before `rank` other axes."""
    first = views[0]
    missing = rank - len(first.shape)
    strides = (views[1].offset - first.offset, *(0,) * missing, *first.strides)
    return replace(first, shape=(len(views), *(1,) * missing, *first.shape), strides=strides)


def _node_for(owner: Node, op: str, arguments: dict[str, Argument], output: View) -> Node:
    return Node(op, arguments, (output,), module=owner.module, source=owner.source)
