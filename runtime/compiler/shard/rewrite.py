"""Choose which layers to split, and put in the collectives."""

from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.shard.cut import Cut, even_cut, grouped_cut, resized
from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.compiler.shard.repeated_heads import share_repeated_heads
from neuronscope.runtime.compiler.shard.slicer import RecutError, Slicer
from neuronscope.runtime.compiler.shard.waste import waste_notes
from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Graph, Node, View, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.matmul import addend_name
from neuronscope.traces.settings.dtypes import FLOATS

MIN_GATHERED_SHARE = 0.2
"""A weight smaller than this share of the model's median one, such as a router's, is not worth a collective."""


def shard(graph: Graph, ranks: int) -> Graph:
    """Return the graph that each of `ranks` cores runs. All run the same one, on their own slices."""
    if ranks == 1:
        return graph
    return _Sharder(drop_dead_code(share_repeated_heads(graph)), ranks).run()


class _SlicedInput(NamedTuple):
    """A rank's slice of a matmul's left factor, with the cut and the attempt that gave it."""

    view: View
    cut: Cut
    slicer: Slicer


class _Sharder:
    def __init__(self, graph: Graph, ranks: int) -> None:
        self._graph = graph
        self._ranks = ranks
        self._flow = Flow(graph)
        self._replaced: dict[int, list[Node]] = {}
        """This maps a position in the graph to the nodes that replace the one there."""
        self._before: list[Node] = []
        self._after: list[Node] = []
        self._split_weight_elements: list[int] = []
        self._head_cuts: set[Cut] = set()

    def run(self) -> Graph:
        flow = self._flow
        weights = {}
        for position, node in enumerate(flow.nodes):
            if weight := flow.weight_of(node):
                weights[position] = weight
        for position in weights:
            self._split_rows(position)

        min_elements = MIN_GATHERED_SHARE * median(self._split_weight_elements or [0])
        for position, weight in weights.items():
            if position not in self._replaced and weight.elements >= min_elements:
                self._split_columns(position)
        for position, node in enumerate(flow.nodes):
            if operator_of(node).is_embedding and self._is_table_worth_splitting(node["weight"], min_elements):
                self._split_table(position)

        nodes = [*flow.weight_nodes, *self._before]
        for position, node in enumerate(flow.nodes):
            nodes += self._replaced.get(position) or [self._on_every_rank(node)]
        sharded = replace(self._graph, buffers=tuple(flow.buffers), nodes=(*nodes, *self._after))
        return sharded.noting(*waste_notes(nodes, self._head_cuts, self._ranks))

    def _split_rows(self, position: int) -> None:
        """Split a layer along its inner axis, if that lets the layers before it be split by columns."""
        flow = self._flow
        node = flow.nodes[position]
        entry = operator_of(node)
        left_name, right_name = entry.factors
        left, weight = node[left_name], node[right_name]
        # An activation function that works in place reads the buffer too, but only to make the layer's input.
        users = [at for at in flow.readers[left.buffer] if at >= position or at not in flow.writers[left.buffer]]
        if node.get("alpha", 1) != 1 or node.get("beta", 1) != 1 or len(users) > 1:
            return
        sliced = self._slice_inner_axis(left, position)
        if sliced is None or not sliced.slicer.split_weights:
            return
        cut, slicer = sliced.cut, sliced.slicer

        inner_axis = len(weight.shape) + entry.weight_axes.inner
        rows, _ = flow.take(weight, inner_axis, cut, node, zero_padding=True)
        partial_sums = self._new_view_like(node.output)
        matmul = _without_addend(node, sliced.view, rows)
        matmul = replace(matmul, outputs=(partial_sums,), unique_share=cut.unique_share)
        self._replaced |= slicer.nodes
        self._replaced[position] = [*slicer.nodes[position], matmul]
        if addend := addend_name(node):
            self._all_reduce_and_add(position, partial_sums, node[addend])
        else:
            self._all_reduce_where_smallest(position, partial_sums)

        self._keep_caches_split(slicer)
        self._split_weight_elements += [view.elements for view in (weight, *slicer.split_weights)]
        if cut.units < left.shape[-1]:
            self._head_cuts.add(cut)

    def _slice_inner_axis(self, left: View, position: int) -> _SlicedInput | None:
        """Find the finest cut of a left factor's last axis for which each rank computes only its own slice."""
        flow = self._flow
        length = left.shape[-1]
        cut = even_cut(length, self._ranks)
        while left.buffer not in flow.whole and cut.units >= 2:
            slicer = Slicer(flow)
            try:
                view = slicer.slice(left, len(left.shape) - 1, cut, position)
            except RecutError as error:
                coarser = self._coarser_cut(cut, error)
                if coarser is None or length % coarser.units:
                    return None
                cut = coarser
                continue
            shared = slicer.shared_buffers(position)
            if not shared:
                return _SlicedInput(view, cut, slicer)
            # Start over with those buffers whole. What forced a coarser cut may then be out of reach.
            flow.whole |= shared
            cut = even_cut(length, self._ranks)
        return None

    def _coarser_cut(self, cut: Cut, error: RecutError) -> Cut | None:
        """Return the cut that the error asks for, or None if trying it would make no progress."""
        if error.units > cut.units or (error.units == cut.units and cut.groups):
            return None
        if error.groups:
            return grouped_cut(error.units, error.groups, self._ranks)
        return even_cut(error.units, self._ranks)

    def _all_reduce_and_add(self, position: int, partial_sums: View, addend: View) -> None:
        """Add up the ranks' partial sums, and only then add the bias, so that it counts once."""
        node = self._flow.nodes[position]
        total = self._new_view_like(node.output)
        all_reduce = _node_for(node, "neuronscope.all_reduce", {"self": partial_sums}, total)
        add = _node_for(node, "aten.add", {"self": total, "other": addend}, node.output)
        add = replace(add, overload="Tensor", traits=("pointwise",))
        self._replaced[position] += [all_reduce, self._on_every_rank(add)]
        self._flow.whole.add(node.output.buffer)

    def _all_reduce_where_smallest(self, position: int, partial_sums: View) -> None:
        """Add up the partial sums after whatever linear operators make them smallest, as routing weights do."""
        flow = self._flow
        chain = self._linear_chain(position)
        sizes = [flow.buffers[flow.nodes[link].output.buffer].size_bytes for link in chain]
        chain = chain[: sizes.index(min(sizes)) + 1]
        for link in chain[1:]:
            node = flow.nodes[link]
            arguments = node.arguments | {"self": replace(node["self"], buffer=partial_sums.buffer)}
            partial_sums = self._new_view_like(node.output)
            self._replaced[link] = [self._on_every_rank(replace(node, arguments=arguments, outputs=(partial_sums,)))]
        last = flow.nodes[chain[-1]]
        self._replaced[chain[-1]].append(_node_for(last, "neuronscope.all_reduce", {"self": partial_sums}, last.output))
        flow.whole.update(flow.nodes[link].output.buffer for link in chain)

    def _linear_chain(self, position: int) -> list[int]:
        """Return `position`, and then the positions of the linear operators that its result passes through."""
        chain = []
        link: int | None = position
        while link is not None:
            chain.append(link)
            link = self._linear_reader(self._flow.nodes[link].output)
        return chain

    def _linear_reader(self, view: View) -> int | None:
        """Return the position of a view's only reader, if that can be applied to partial sums."""
        flow = self._flow
        if len(flow.readers[view.buffer]) != 1 or view.buffer in flow.whole or len(flow.writers[view.buffer]) > 1:
            return None
        (position,) = flow.readers[view.buffer]
        node = flow.nodes[position]
        if position in self._replaced or node.mutates or not operator_of(node).is_linear_in_self:
            return None
        uses = [operand for operand in node.operands if operand.buffer == view.buffer]
        return position if uses == [node["self"]] and node.output.dtype in FLOATS else None

    def _split_columns(self, position: int) -> None:
        """Have each rank compute some of a layer's columns, and gather them afterwards."""
        flow = self._flow
        node = flow.nodes[position]
        output = node.output
        columns = output.shape[-1]
        if columns < self._ranks:
            return
        entry = operator_of(node)
        cut = even_cut(columns, self._ranks)
        arguments = dict(node.arguments)

        weight_name = entry.factors[1]
        weight = node[weight_name]
        arguments[weight_name], _ = flow.take(weight, len(weight.shape) + entry.weight_axes.columns, cut, node)
        addend_nodes: list[Node] = []
        addend = addend_name(node)
        if addend and node[addend].shape[-1:] == (columns,):
            arguments[addend], addend_nodes = flow.take(node[addend], len(node[addend].shape) - 1, cut, node)

        axis = len(output.shape) - 1
        piece = new_view(flow.buffers, resized(output, axis, cut.size).shape, output.dtype)
        self._replaced[position] = [
            *addend_nodes,
            replace(node, arguments=arguments, outputs=(piece,), unique_share=cut.unique_share),
            _node_for(node, "neuronscope.all_gather", {"self": piece, **cut.arguments(axis, columns)}, output),
        ]

    def _is_table_worth_splitting(self, table: View, min_elements: float) -> bool:
        if self._flow.buffers[table.buffer].kind not in FIXED_KINDS or table.elements < min_elements:
            return False
        # A table of positions, which has far fewer rows than a vocabulary, is as cheap to copy as a small layer.
        rows, width = table.shape
        return rows >= max(width, self._ranks)

    def _split_table(self, position: int) -> None:
        """Have each rank look up the ids that fall in its own rows, and give zeros for the others."""
        node = self._flow.nodes[position]
        table = node["weight"]
        partial_sums = self._new_view_like(node.output)
        cut = even_cut(table.shape[0], self._ranks)
        rows, _ = self._flow.take(table, 0, cut, node)
        arguments: dict[str, Argument] = {
            "weight": rows,
            "indices": node["indices"],
            "starts": cut.starts,
            "counts": cut.counts,
        }
        self._replaced[position] = [
            _node_for(node, "neuronscope.embedding_shard", arguments, partial_sums),
            _node_for(node, "neuronscope.all_reduce", {"self": partial_sums}, node.output),
        ]

    def _keep_caches_split(self, slicer: Slicer) -> None:
        """On the device each rank keeps its own heads. The executor's caller has the whole cache, so it converts."""
        flow = self._flow
        for (buffer, window, cut), piece in slicer.pieces.items():
            if flow.buffers[buffer].kind != "cache":
                continue
            layout = flow.layouts[buffer]
            where = cut.arguments(window.axis, window.length)
            is_input = buffer in flow.input_caches
            gathered = self._new_view_like(layout) if is_input else layout
            gather = Node("neuronscope.all_gather", {"self": piece, **where}, (gathered,), traits=("executor",))
            self._after.append(gather)
            if is_input:
                take = Node("neuronscope.take", {"self": layout, **where}, (piece,), traits=("executor",))
                copy = Node("aten.copy_", {"self": layout, "src": gathered}, mutates=("self",), traits=("executor",))
                self._before.append(take)
                self._after.append(copy)

    def _on_every_rank(self, node: Node) -> Node:
        """Mark a node as one that every rank runs in full."""
        return replace(node, unique_share=1 / self._ranks)

    def _new_view_like(self, view: View) -> View:
        return new_view(self._flow.buffers, view.shape, view.dtype, like=view.strides)


def _without_addend(node: Node, left: View, right: View) -> Node:
    """Return a matmul node that only multiplies the two given factors."""
    addend = addend_name(node)
    if addend == "self":  # `addmm` and its kin cannot do without an addend.
        return replace(node, op="aten.matmul", arguments={"self": left, "other": right})
    left_name, right_name = operator_of(node).factors
    arguments = {name: value for name, value in node.arguments.items() if name not in (addend, "alpha", "beta")}
    return replace(node, arguments=arguments | {left_name: left, right_name: right})


def _node_for(owner: Node, op: str, arguments: dict[str, Argument], output: View) -> Node:
    """Build a node that is reported under the module and the source line of `owner`."""
    return Node(op, arguments, (output,), module=owner.module, source=owner.source)
