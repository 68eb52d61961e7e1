"""Choose which layers to split, and put in the collectives."""

from math import prod
from statistics import median

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.shard.bands import window_of
from neuronscope.runtime.compiler.shard.cut import Cut, even_cut, grouped_cut, resized
from neuronscope.runtime.compiler.shard.expert_biases import (
    add_biases_out_of_place,
    bias_position,
    look_up_own_columns,
    with_share_of_bias,
)
from neuronscope.runtime.compiler.shard.experts import (
    check_experts,
    inner_cut,
    keep_own_experts,
    stays_with_its_experts,
)
from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.compiler.shard.joined_inputs import separate_joined_inputs
from neuronscope.runtime.compiler.shard.readers import Attempt
from neuronscope.runtime.compiler.shard.repeated_heads import share_repeated_heads
from neuronscope.runtime.compiler.shard.row_statistics import statistics_after, write_out
from neuronscope.runtime.compiler.shard.slicer import RecutError, Slicer
from neuronscope.runtime.compiler.shard.sums import (
    SumOfProducts,
    first_factor,
    is_adapter,
    is_plain_layer,
    linear_reader,
    sum_of_products,
)
from neuronscope.runtime.compiler.shard.waste import waste_notes
from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Copies, Graph, Node, Symbol, View, new_view, one_copy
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
        self._replaced: dict[int, list[Node]] = {}
        """This maps a position in the graph to the nodes that replace the one there."""
        self._before: list[Node] = []
        self._after: list[Node] = []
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

        nodes = [*flow.weight_nodes, *self._before]
        for position, node in enumerate(flow.nodes):
            nodes += self._replaced.get(position) or [self._on_every_rank(node)]
        nodes = look_up_own_columns(nodes, flow)
        sharded = replace(self._graph, buffers=tuple(flow.buffers), nodes=(*nodes, *self._after))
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
                self._replace(position, *nodes)
        partial_sums = {at: self._sum_own_slice(at, *sliced) for at, sliced in attempt.sums.items()}
        if total.links:
            self._add_up_products(total, [partial_sums.pop(product) for product in total.products])
        for position, view in partial_sums.items():
            if operator_of(self.flow.nodes[position]).reduces_by in (None, "sum", "mean"):
                self._add_up(position, view)
            else:
                self._reduce_again(position, view)
        self.sums.update(attempt.sums)
        self._keep_caches_split(attempt.slicer)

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
                self._replace(position, *takes)
                self._add_up(position, self._sum_own_slice(position, left, cut))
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

    def _sum_own_slice(self, position: int, view: View, cut: Cut) -> View:
        """Have a layer or a reduction sum only a rank's slice of its operand, and return the partial sums."""
        flow = self.flow
        node = flow.nodes[position]
        entry = operator_of(node)
        weight = flow.weight_of(node)
        if weight is None:
            local = replace(node, arguments=node.arguments | {"self": self._own_elements(position, view, cut)})
        else:
            rows, _ = flow.take(weight, len(weight.shape) + entry.weight_axes.inner, cut, node, zero_padding=True)
            local = _without_addend(node, view, rows)
        partial_sums = self._new_view_like(node.output)
        self._replace(position, replace(local, outputs=(partial_sums,), unique_share=cut.unique_share))
        if entry.reduces_by != "mean":
            return partial_sums
        share = self._new_view_like(node.output)
        self._replace(position, self._arithmetic(node, "aten.mul", partial_sums, cut.size / cut.units, share))
        return share

    def _own_elements(self, position: int, view: View, cut: Cut) -> View:
        """Return a rank's slice with neutral values in place of padding, and of heads that an earlier rank holds."""
        if cut.unique_share == 1:
            return view
        counts = tuple(0 if cut.starts[rank] in cut.starts[:rank] else count for rank, count in enumerate(cut.counts))
        own = Cut(units=cut.size, size=cut.size, starts=(0,) * self._ranks, counts=counts)
        node = self.flow.nodes[position]
        masked, nodes = self.flow.take(view, len(view.shape) - 1, own, node, zero_padding=True)
        if operator_of(node).reduces_by in ("max", "logsumexp"):
            nodes = [replace(take, arguments=take.arguments | {"zero": Symbol("float", "-inf")}) for take in nodes]
        self._replace(position, *nodes)
        return masked

    def _reduce_again(self, position: int, partial: View) -> None:
        """Gather the ranks' results and reduce those alike, as a row's maximum is the maximum of its parts' maxima."""
        flow = self.flow
        node = flow.nodes[position]
        rows = node["self"].shape[:-1]
        column = replace(partial, shape=(*rows, 1), strides=(*partial.strides[: len(rows)], 0))
        results = new_view(flow.buffers, (*rows, self._ranks), partial.dtype)
        where = even_cut(self._ranks, self._ranks).arguments(len(rows), self._ranks)
        self._replace(
            position,
            _node_for(node, "neuronscope.all_gather", {"self": column, **where}, results),
            self._on_every_rank(replace(node, arguments=node.arguments | {"self": results})),
        )
        flow.whole.add(node.output.buffer)

    def _add_up(self, position: int, partial_sums: View) -> None:
        if addends := self._addends([position]):
            self._all_reduce_and_add(position, partial_sums, addends)
        elif (bias_at := bias_position(self.flow, self.flow.nodes[position])) is not None:
            add = self.flow.nodes[bias_at]
            with_bias = self._new_view_like(add.output)
            self._replace(bias_at, with_share_of_bias(add, partial_sums, with_bias, self._ranks))
            self._all_reduce_where_smallest(bias_at, with_bias)
        else:
            self._all_reduce_where_smallest(position, partial_sums)

    def _add_up_products(self, total: SumOfProducts, partial_sums: list[View]) -> None:
        """Have each rank add its own parts of several products, so that they share one all-reduce."""
        flow = self.flow
        pairs = zip(total.products, partial_sums, strict=True)
        partial_buffers = {flow.nodes[product].output.buffer: view.buffer for product, view in pairs}

        def on_partial_sums(view: View) -> View:
            return replace(view, buffer=partial_buffers.get(view.buffer, view.buffer))

        for link in total.links:
            node = flow.nodes[link]
            partial_buffers[node.output.buffer] = self._new_view_like(node.output).buffer
            self._replace(link, self._on_every_rank(node.with_views(on_partial_sums)))
        last = total.links[-1]
        self._all_reduce_and_add(last, on_partial_sums(flow.nodes[last].output), self._addends(total.products))

    def _addends(self, positions: list[int]) -> list[View]:
        nodes = [self.flow.nodes[position] for position in positions]
        return [node[name] for node in nodes if (name := addend_name(node))]

    def _all_reduce_and_add(self, position: int, partial_sums: View, addends: list[View]) -> None:
        """Add up the ranks' partial sums, and only then add any bias, so that it counts once."""
        node = self.flow.nodes[position]
        totals = [*(self._new_view_like(node.output) for _ in addends), node.output]
        self._replace(position, _node_for(node, "neuronscope.all_reduce", {"self": partial_sums}, totals[0]))
        for addend, before, after in zip(addends, totals, totals[1:], strict=False):
            self._replace(position, self._arithmetic(node, "aten.add", before, addend, after))
        self.flow.whole.add(node.output.buffer)

    def _all_reduce_where_smallest(self, position: int, partial_sums: View) -> None:
        """Add up the partial sums after whatever linear operators make them smallest, as routing weights do."""
        flow = self.flow
        chain = self._linear_chain(position)
        sizes = [flow.buffers[flow.nodes[link].output.buffer].size_bytes for link in chain]
        chain = chain[: sizes.index(min(sizes)) + 1]
        for link in chain[1:]:
            node = flow.nodes[link]
            arguments = node.arguments | {"self": replace(node["self"], buffer=partial_sums.buffer)}
            partial_sums = self._new_view_like(node.output)
            self._replace(link, self._on_every_rank(replace(node, arguments=arguments, outputs=(partial_sums,))))
        self._all_reduce_and_add(chain[-1], partial_sums, addends=[])
        flow.whole.update(flow.nodes[link].output.buffer for link in chain)

    def _linear_chain(self, position: int) -> list[int]:
        """Return `position`, and then the positions of the linear operators that its result passes through."""
        chain = []
        link: int | None = position
        while link is not None:
            chain.append(link)
            link = linear_reader(self.flow, self.flow.nodes[link].output)
        return chain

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
            _node_for(node, "neuronscope.all_gather", {"self": piece, **cut.arguments(axis, columns)}, output),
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
        partial_sums = self._new_view_like(node.output)
        cut = even_cut(table.shape[0], self._ranks)
        rows, _ = self.flow.take(table, 0, cut, node)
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
        flow = self.flow
        for buffer, regions in slicer.regions.items():
            if flow.buffers[buffer].kind != "cache":
                continue
            layout = flow.layouts[buffer]
            is_input = buffer in flow.input_caches
            parts = []
            for region in sorted(regions, key=lambda region: region.band):
                window = window_of(layout, region.band)
                assert window is not None  # The slicer cuts a cache only along an axis of its layout.
                part, piece = window.of(layout, window.axis), slicer.part_of(layout, window, region)
                where = region.cut.arguments(window.axis, window.length)
                if is_input:
                    self._before.append(
                        Node("neuronscope.take", {"self": part, **where}, (piece,), traits=("executor",))
                    )
                parts.append(self._new_view_like(part))
                self._after.append(
                    Node("neuronscope.all_gather", {"self": piece, **where}, (parts[-1],), traits=("executor",))
                )
            joined = self._new_view_like(layout) if is_input else layout
            arguments: dict[str, Argument] = {"tensors": tuple(parts), "dim": where["axis"]}
            self._after.append(Node("aten.cat", arguments, (joined,), traits=("executor",)))
            if is_input:
                self._after.append(
                    Node("aten.copy_", {"self": layout, "src": joined}, mutates=("self",), traits=("executor",))
                )

    def _replace(self, position: int, *nodes: Node) -> None:
        """Add to the nodes that take the place of the one at `position`."""
        self._replaced.setdefault(position, []).extend(nodes)
        self.flow.rewritten.add(position)

    def _arithmetic(self, owner: Node, op: str, left: View, right: View | float, output: View) -> Node:
        node = _node_for(owner, op, {"self": left, "other": right}, output)
        return self._on_every_rank(replace(node, overload="Tensor", traits=("pointwise",)))

    def _on_every_rank(self, node: Node) -> Node:
        """Mark a node as one that every rank runs in full."""
        return replace(node, unique_share=1 / self._ranks)

    def _new_view_like(self, view: View) -> View:
        return new_view(self.flow.buffers, view.shape, view.dtype, like=view.strides)


def _widens(node: Node) -> bool:
    """Whether a layer has at least twice as many outputs as inputs."""
    return prod(node.output.shape[-1:]) >= 2 * first_factor(node).shape[-1]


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
