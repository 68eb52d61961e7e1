"""Recognise experts that are written as dense products, and compute only the rows that the router chose.

Some models apply every expert to every token, weigh the inputs or the results by scores that are zero outside each
token's top k, and sum over the experts. Where the terms that were not chosen are provably zero, the sum is rewritten
in the form that `transformers` gives other models: sort the choices by expert, and use grouped matmuls.
"""

from math import prod

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.experts.pairs import MAX_DEPTH, Origin, PairFlow
from neuronscope.runtime.ir.graph import Argument, Buffer, Graph, Node, Shape, Symbol, View, dense_strides, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.notes import Note


def route_dense_experts(graph: Graph) -> Graph:
    """Rewrite each sum over experts whose terms are zero for all but the chosen ones."""
    if not any(node.op == "aten.topk" for node in graph.nodes):
        return graph
    flow = PairFlow(graph)
    buffers = list(graph.buffers)
    nodes: list[Node] = []
    notes = []
    for position, node in enumerate(graph.nodes, start=len(graph.prelude)):
        terms = _terms_of(node)
        unchosen = terms and flow.unchosen(terms)
        if terms and unchosen and unchosen.value == 0 and unchosen.choices.shape[-1] < terms.shape[0]:
            routed = _RoutedSum(flow, buffers, position, unchosen.choices).nodes_for(terms)
            if routed:
                nodes += routed
                notes.append(_routed_note(terms.shape[0], unchosen.choices.shape[-1]))
                continue
        nodes.append(node)
    if not notes:
        return graph
    return drop_dead_code(replace(graph, buffers=tuple(buffers), nodes=tuple(nodes))).noting(*dict.fromkeys(notes))


def _routed_note(experts: int, top_k: int) -> Note:
    return Note(
        f"The model's code applies all {experts} experts to each token, and gives a weight of zero to all but "
        f"{top_k}. They are counted and run as routed experts, as a server runs them."
    )


def _terms_of(node: Node) -> View | None:
    """If a node sums over one axis, return what it sums with the shape [that axis, rows, width]."""
    if node.op != "aten.sum" or len(node.get("dim", ())) != 1 or len(node["self"].shape) < 3:
        return None
    terms: View = node["self"]
    summed = node["dim"][0] % len(terms.shape)
    *row_axes, last = (axis for axis in range(len(terms.shape)) if axis != summed)
    row_shape = tuple(terms.shape[axis] for axis in row_axes)
    row_strides = tuple(terms.strides[axis] for axis in row_axes)
    row_stride = min((stride for stride in row_strides if stride), default=0)
    is_one_run = row_strides == tuple(row_stride * stride for stride in dense_strides(row_shape))
    if not terms.elements or not is_one_run or node.output.strides != dense_strides(node.output.shape):
        return None
    shape = terms.shape[summed], prod(row_shape), terms.shape[last]
    return replace(terms, shape=shape, strides=(terms.strides[summed], row_stride, terms.strides[last]))


def _reshaped(view: View, shape: Shape) -> View:
    return replace(view, shape=shape, strides=dense_strides(shape))


class _RoutedSum:
    """One attempt to replace the sum at `position`. Each tensor of pairs becomes one with a row for each choice."""

    def __init__(self, flow: PairFlow, buffers: list[Buffer], position: int, choices: View) -> None:
        self._flow = flow
        self._buffers = buffers
        self._position = position
        self._sum = flow.nodes[position]
        self._choices = choices
        self._rows = choices.elements
        self._nodes: list[Node] = []
        self._computed: dict[tuple[int, Shape], View] = {}
        self._is_stale = False
        """An operand was updated in place before the sum, where the new nodes would read it."""
        self._experts, self._order, self._tokens = (self._new((self._rows,), "int64") for _ in range(3))
        self._ends: View | None = None

    def nodes_for(self, terms: View) -> list[Node] | None:
        """Return the nodes that replace the sum, or None if they would spare no matmul."""
        experts, tokens, width = terms.shape
        self._ends = self._new((experts,), "int32")
        results = self._chosen_rows(terms, self._position, depth=0)
        layers = [node for node in self._nodes if operator_of(node).routes_to_experts]
        if not layers or self._is_stale:
            return None
        body, self._nodes = self._nodes, []
        self._sort_choices(layers[0], experts)
        self._nodes += body
        in_order = _reshaped(self._unsorted(results, layers[0]), (tokens, self._rows // tokens, width))
        arguments = self._sum.arguments | {"self": in_order, "dim": (1,), "keepdim": False}
        output = _reshaped(self._sum.output, (tokens, width))
        return [*self._nodes, replace(self._sum, arguments=arguments, outputs=(output,))]

    def _sort_choices(self, owner: Node, experts: int) -> None:
        """Work out each row's expert and token, and where each expert's rows end."""
        as_floats = self._new((self._rows,), "fp32")
        counts = self._new((experts,), "fp32")
        self._add(owner, "aten.sort", {"self": _reshaped(self._choices, (self._rows,))}, self._experts, self._order)
        self._add(owner, "aten.floor_divide", {"self": self._order, "other": self._choices.shape[-1]}, self._tokens)
        self._add(owner, "aten._to_copy", {"self": self._experts, "dtype": Symbol("dtype", "fp32")}, as_floats)
        self._add(owner, "aten.histc", {"self": as_floats, "bins": experts, "min": 0, "max": experts - 1}, counts)
        self._add(owner, "aten.cumsum", {"self": counts, "dim": 0, "dtype": Symbol("dtype", "int32")}, self._ends)

    def _unsorted(self, rows: View, owner: Node) -> View:
        positions, inverse = (self._new((self._rows,), "int64") for _ in range(2))
        self._add(owner, "aten.arange", {"end": self._rows}, positions)
        self._add(owner, "aten.empty_like", {"self": self._order}, inverse)
        arguments: dict[str, Argument] = {"self": inverse, "indices": (self._order,), "values": positions}
        self._add(owner, "aten.index_put_", arguments, None, mutates=("self",))
        return self._gather(rows, (inverse,), owner)

    def _chosen_rows(self, pairs: View, reader: int, depth: int) -> View:
        """Return the chosen rows of a tensor of pairs. Only those are computed, if that is possible."""
        columns = pairs.shape[2]
        is_score = self._buffers[pairs.buffer].elements <= pairs.shape[0] * pairs.shape[1]
        origin = None if is_score or depth >= MAX_DEPTH else self._flow.origin(pairs)
        if origin is None:
            return self._picked_rows(pairs, reader)
        key = pairs.buffer, pairs.strides[:2]
        if key not in self._computed:
            self._computed[key] = self._computed_rows(origin, depth)
        rows = self._computed[key]
        strides = rows.strides[0], rows.strides[1] * pairs.strides[2]
        offset = rows.offset + rows.strides[1] * pairs.offset
        return replace(rows, shape=(self._rows, columns), strides=strides, offset=offset)

    def _computed_rows(self, origin: Origin, depth: int) -> View:
        node = origin.node
        entry = operator_of(node)
        operands = {name: self._chosen_rows(view, origin.position, depth + 1) for name, view in origin.operands.items()}
        if node.op == "aten.repeat" or entry.is_clone:
            return operands["self"]
        for name, view in zip(node.operand_names, node.operands, strict=True):
            if name not in operands:
                self._check_unchanged(view, origin.position)
        result = self._new((self._rows, origin.width), node.output.dtype)
        if entry.multiplies_batches:
            left, right = entry.factors
            arguments: dict[str, Argument] = {"self": operands[left], "mat2": node[right], "offs": self._ends}
            node = replace(node, op="aten._grouped_mm", overload="default", arguments=arguments)
        else:
            node = replace(node, arguments=node.arguments | operands)
        self._nodes.append(replace(node, outputs=(result,)))
        return result

    def _picked_rows(self, pairs: View, reader: int) -> View:
        """Look rows up by their expert, their token or both. An axis that is broadcast stays so."""
        self._check_unchanged(pairs, reader)
        columns = pairs.shape[2]
        by_expert, _, by_column = pairs.strides
        axes = [axis for axis in (0, 1) if pairs.strides[axis]] if by_expert else [1]
        table = replace(
            pairs,
            shape=(*(pairs.shape[axis] for axis in axes), columns if by_column else 1),
            strides=(*(pairs.strides[axis] for axis in axes), by_column),
        )
        indices = tuple((self._experts, self._tokens)[axis] for axis in axes)
        return replace(self._gather(table, indices, self._flow.nodes[reader]), shape=(self._rows, columns))

    def _check_unchanged(self, view: View, reader: int) -> None:
        if any(reader < writer < self._position for writer in self._flow.writers[view.buffer]):
            self._is_stale = True

    def _gather(self, table: View, indices: tuple[View, ...], owner: Node) -> View:
        rows = self._new((self._rows, table.shape[-1]), table.dtype)
        arguments: dict[str, Argument] = {"self": table, "indices": indices}
        self._nodes.append(Node("aten.index", arguments, (rows,), "Tensor", module=owner.module, source=owner.source))
        return rows

    def _new(self, shape: Shape, dtype: str) -> View:
        return new_view(self._buffers, shape, dtype)

    def _add(
        self, owner: Node, op: str, arguments: dict[str, Argument], *outputs: View | None, mutates: tuple[str, ...] = ()
    ) -> None:
        self._nodes.append(Node(op, arguments, outputs, mutates=mutates, module=owner.module, source=owner.source))
