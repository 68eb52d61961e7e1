"""Choose which layers to split, and along which axis."""

from math import prod
from statistics import median

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.shard.cut import Cut, even_cut, grouped_cut, resized
from neuronscope.runtime.compiler.shard.expert_biases import (
    add_biases_out_of_place,
    look_up_own_columns,
)
from neuronscope.runtime.compiler.shard.experts import (
    check_experts,
    inner_cut,
    keep_own_experts,
    stays_with_its_experts,
)
from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.compiler.shard.joined_inputs import separate_joined_inputs
from neuronscope.runtime.compiler.shard.partial_sums import PartialSums
from neuronscope.runtime.compiler.shard.readers import Attempt
from neuronscope.runtime.compiler.shard.repeated_heads import share_repeated_heads
from neuronscope.runtime.compiler.shard.replacements import Replacements, node_for
from neuronscope.runtime.compiler.shard.row_statistics import statistics_after, write_out
from neuronscope.runtime.compiler.shard.slicer import RecutError
from neuronscope.runtime.compiler.shard.split_caches import SplitCaches
from neuronscope.runtime.compiler.shard.sums import (
    SumOfProducts,
    first_factor,
    is_adapter,
    is_plain_layer,
    sum_of_products,
)
from neuronscope.runtime.compiler.shard.waste import waste_notes
from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Copies, Graph, Node, View, new_view, one_copy
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.matmul import addend_name, routes_rows

MIN_GATHERED_SHARE = 0.2
"""A weight smaller than this share of the model's median one, such as a router's, is not worth a collective."""
MIN_TYPICAL_SHARE = 0.05
"""A weight below this share of the largest one split with it, such as an adapter's, is left out of that median."""
MIN_ADAPTER_INPUT_ELEMENTS = 2**21
"""Reading this many elements on every core takes about as long as a small all-reduce, some 15 us on Trainium1."""


def shard(graph: Graph, ranks: int, ep: int = 1, copies: Copies = one_copy) -> Graph:
    """Return the graph that each of `ranks` cores runs. All run the same one, on their own slices.

    The ranks form `ep` groups, each with its own experts.
    """
    if ep > 1:
        check_experts(graph, ep)
    if ranks == 1:
        return graph
    graph = drop_dead_code(separate_joined_inputs(share_repeated_heads(graph)))
    graph = add_biases_out_of_place(graph)
    sharder = _Sharder(graph, ranks, ep, copies)
    sharded = sharder.run()
    # A built-in norm or softmax that has its rows gathered is written out, if the ranks then share its reductions.
    positions = statistics_after(sharder.flow, sharder.gathered)
    while positions:
        written = write_out(graph, positions)
        sharder = _Sharder(written.graph, ranks, ep, copies)
        candidate = sharder.run()
        shared = {position for position in positions if sharder.sums.issuperset(written.reductions[position])}
        if shared == positions:
            return candidate
        positions = shared
    return sharded


class _Sharder:
    def __init__(self, graph: Graph, ranks: int, ep: int, copies: Copies) -> None:
        self._graph = graph
        self._ranks = ranks
        self._ep = ep
        self._copies = copies
        self.flow = Flow(graph)
        self._replacements = Replacements(self.flow, ranks)
        self._replaced = self._replacements.by_position
        self._partial_sums = PartialSums(self._replacements)
        self._caches = SplitCaches(self._replacements)
        self._split_weight_elements: list[int] = []
        self._head_cuts: set[Cut] = set()
        self.gathered: set[int] = set()
        """These buffers are the results of layers that are split by columns and gathered."""
        self.sums: set[int] = set()
        """At these positions, each rank reduces only its own slice."""

    def run(self) -> Graph:
        flow = self.flow
        weights = {}
        for position, node in enumerate(flow.nodes):
            if weight := flow.weight_of(node):
                weights[position] = weight
        # A layer that widens is better split by columns, so the layers after it get the first chance to do that.
        for position in sorted(weights, key=lambda position: _widens(flow.nodes[position])):
            if position not in self._replaced and is_plain_layer(flow, position):
                self._split_rows(position)
        if self._ep > 1:
            self._divide_experts([position for position in weights if routes_rows(flow.nodes[position])])
        for position in weights:
            is_worth_it = first_factor(flow.nodes[position]).elements >= MIN_ADAPTER_INPUT_ELEMENTS
            if is_worth_it and position not in self._replaced and is_plain_layer(flow, position):
                self._split_adapter(position)

        min_elements = MIN_GATHERED_SHARE * median(self._split_weight_elements or [0])
        for position, weight in weights.items():
            if position not in self._replaced and weight.elements >= min_elements:
                self._split_columns(position)
        for position, node in enumerate(flow.nodes):
            if operator_of(node).is_embedding and self._is_table_worth_splitting(node["weight"], min_elements):
                self._split_table(position)

        nodes = [*flow.weight_nodes, *self._caches.before]
        for position, node in enumerate(flow.nodes):
            nodes += self._replaced.get(position) or [self._replacements.on_every_rank(node)]
        nodes = look_up_own_columns(nodes, flow)
        sharded = replace(self._graph, buffers=tuple(flow.buffers), nodes=(*nodes, *self._caches.after))
        return sharded.noting(*waste_notes(nodes, self._head_cuts, self._ranks, self._ep, self._copies))

    def _split_rows(self, position: int) -> None:
        """Split a layer along its inner axis, if that lets the layers before it be split by columns."""
        flow = self.flow
        total = sum_of_products(flow, position)
        if total is None:
            return
        whole_before = set(flow.whole)
        attempt = self._slice_inner_axis(total.products)
        if attempt is None or not self._is_acceptable(attempt, position):
            flow.whole = whole_before  # What this cut could not slice, another layer's cut may.
            return
        self._accept(attempt, total)

        weights = [flow.weight_of(flow.nodes[position]), *attempt.slicer.split_weights]
        sizes = [weight.elements for weight in weights if weight]
        typical = [size for size in sizes if size >= MIN_TYPICAL_SHARE * max(sizes)]
        self._split_weight_elements += typical * self._copies(flow.nodes[position])
        _, cut = attempt.sums[position]
        if cut.units < first_factor(flow.nodes[position]).shape[-1]:
            self._head_cuts.add(cut)

    def _split_adapter(self, position: int) -> None:
        """Split the narrow layer of an adapter by rows, although every rank has all of its input."""
        flow = self.flow
        if not is_adapter(flow, position):
            return
        cut = even_cut(first_factor(flow.nodes[position]).shape[-1], self._ranks)
        while True:
            attempt = Attempt(flow, self._ranks)
            try:
                attempt.add_sum(position, cut)
                shared = attempt.shared_buffers()
            except RecutError:
                return
            if not shared:
                break
            flow.whole |= shared
        self._accept(attempt, SumOfProducts([position], []))

    def _accept(self, attempt: Attempt, total: SumOfProducts) -> None:
        """Put an attempt's nodes in the program, with an all-reduce for each of the sums at which it ends."""
        for position, nodes in attempt.slicer.nodes.items():
            if nodes:
                self._replacements.add(position, *nodes)
        partial_sums = {at: self._partial_sums.sum_own_slice(at, *sliced) for at, sliced in attempt.sums.items()}
        if total.links:
            self._partial_sums.add_up_products(total, [partial_sums.pop(product) for product in total.products])
        for position, view in partial_sums.items():
            if operator_of(self.flow.nodes[position]).reduces_by in (None, "sum", "mean"):
                self._partial_sums.add_up(position, view)
            else:
                self._partial_sums.reduce_again(position, view)
        self.sums.update(attempt.sums)
        self._caches.keep_split(attempt.slicer)

    def _is_acceptable(self, attempt: Attempt, position: int) -> bool:
        nodes = self.flow.nodes
        if not attempt.slicer.split_weights:
            return False
        # Gathering the narrow rows of a norm moves less than adding up the wide results of the layer after it.
        if _widens(nodes[position]) and any(operator_of(nodes[at]).reduces_by for at in attempt.sums):
            return False
        return self._ep == 1 or stays_with_its_experts(attempt, self.flow)

    def _divide_experts(self, positions: list[int]) -> None:
        """Leave each rank only its own experts in these matmuls, of which any that is still whole is split by rows."""
        flow = self.flow
        for position in positions:
            if position not in self._replaced:
                node = flow.nodes[position]
                cut = self._even_cut(node["self"].shape[1], position)
                left, takes = flow.take(node["self"], 1, cut, node)
                self._replacements.add(position, *takes)
                self._partial_sums.add_up(position, self._partial_sums.sum_own_slice(position, left, cut))
            self._replaced[position] = keep_own_experts(self._replaced[position], flow, self._ranks, self._ep)

    def _even_cut(self, units: int, position: int) -> Cut:
        """Cut the inner axis of the matmul at `position` among the ranks that share its weight."""
        if routes_rows(self.flow.nodes[position]):
            return inner_cut(units, self._ranks, self._ep)
        return even_cut(units, self._ranks)

    def _slice_inner_axis(self, products: list[int]) -> Attempt | None:
        """Find the finest cut of the products' inner axis for which each rank computes only its own slice."""
        flow = self.flow
        left = first_factor(flow.nodes[products[0]])
        length = left.shape[-1]
        cut = self._even_cut(length, products[0])
        while left.buffer not in flow.whole and cut.units >= 2:
            attempt = Attempt(flow, self._ranks)
            try:
                for product in products:
                    attempt.add_sum(product, cut)
                shared = attempt.shared_buffers()
            except RecutError as error:
                coarser = self._coarser_cut(cut, error, products[0])
                if coarser is None or length % coarser.units:
                    return None
                cut = coarser
                continue
            if not shared:
                return attempt
            # Start over with those buffers whole. What forced a coarser cut may then be out of reach.
            flow.whole |= shared
            cut = self._even_cut(length, products[0])
        return None

    def _coarser_cut(self, cut: Cut, error: RecutError, position: int) -> Cut | None:
        """Return the cut that the error asks for, or None if trying it would make no progress."""
        if error.units > cut.units or (error.units == cut.units and cut.groups):
            return None
        if error.groups:
            return grouped_cut(error.units, error.groups, self._ranks)
        return self._even_cut(error.units, position)

    def _split_columns(self, position: int) -> None:
        """Have each rank compute some of a layer's columns, and gather them afterwards."""
        flow = self.flow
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
        self.gathered.add(output.buffer)
        self._replaced[position] = [
            *addend_nodes,
            replace(node, arguments=arguments, outputs=(piece,), unique_share=cut.unique_share),
            node_for(node, "neuronscope.all_gather", {"self": piece, **cut.arguments(axis, columns)}, output),
        ]

    def _is_table_worth_splitting(self, table: View, min_elements: float) -> bool:
        if self.flow.buffers[table.buffer].kind not in FIXED_KINDS or table.elements < min_elements:
            return False
        # A table of positions, which has far fewer rows than a vocabulary, is as cheap to copy as a small layer.
        rows, width = table.shape
        return rows >= max(width, self._ranks)

    def _split_table(self, position: int) -> None:
        """Have each rank look up the ids that fall in its own rows, and give zeros for the others."""
        node = self.flow.nodes[position]
        table = node["weight"]
        partial_sums = self._replacements.new_view_like(node.output)
        cut = even_cut(table.shape[0], self._ranks)
        rows, _ = self.flow.take(table, 0, cut, node)
        arguments: dict[str, Argument] = {
            "weight": rows,
            "indices": node["indices"],
            "starts": cut.starts,
            "counts": cut.counts,
        }
        self._replaced[position] = [
            node_for(node, "neuronscope.embedding_shard", arguments, partial_sums),
            node_for(node, "neuronscope.all_reduce", {"self": partial_sums}, node.output),
        ]


def _widens(node: Node) -> bool:
    """Whether a layer has at least twice as many outputs as inputs."""
    return prod(node.output.shape[-1:]) >= 2 * first_factor(node).shape[-1]
