"""Have each rank reduce only its own slice, and combine the ranks' results with collectives."""

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.cut import Cut, even_cut
from neuronscope.runtime.compiler.shard.expert_biases import (
    bias_position,
    with_share_of_bias,
)
from neuronscope.runtime.compiler.shard.replacements import Replacements, node_for
from neuronscope.runtime.compiler.shard.sums import (
    SumOfProducts,
    linear_reader,
)
from neuronscope.runtime.ir.graph import Node, Symbol, View, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.matmul import addend_name


class PartialSums:
    """Writes the nodes of a layer or a reduction whose inner axis is cut among the ranks."""

    def __init__(self, replacements: Replacements) -> None:
        self._replacements = replacements
        self._flow = replacements.flow
        self._ranks = replacements.ranks

    def sum_own_slice(self, position: int, view: View, cut: Cut) -> View:
        """Have a layer or a reduction sum only a rank's slice of its operand, and return the partial sums."""
        flow = self._flow
        node = flow.nodes[position]
        entry = operator_of(node)
        weight = flow.weight_of(node)
        if weight is None:
            local = replace(node, arguments=node.arguments | {"self": self._own_elements(position, view, cut)})
        else:
            rows, _ = flow.take(weight, len(weight.shape) + entry.weight_axes.inner, cut, node, zero_padding=True)
            local = _without_addend(node, view, rows)
        partial_sums = self._replacements.new_view_like(node.output)
        self._replacements.add(position, replace(local, outputs=(partial_sums,), unique_share=cut.unique_share))
        if entry.reduces_by != "mean":
            return partial_sums
        share = self._replacements.new_view_like(node.output)
        self._replacements.add(
            position, self._replacements.arithmetic(node, "aten.mul", partial_sums, cut.size / cut.units, share)
        )
        return share

    def _own_elements(self, position: int, view: View, cut: Cut) -> View:
        """Return a rank's slice with neutral values in place of padding, and of heads that an earlier rank holds."""
        if cut.unique_share == 1:
            return view
        counts = tuple(0 if cut.starts[rank] in cut.starts[:rank] else count for rank, count in enumerate(cut.counts))
        own = Cut(units=cut.size, size=cut.size, starts=(0,) * self._ranks, counts=counts)
        node = self._flow.nodes[position]
        masked, nodes = self._flow.take(view, len(view.shape) - 1, own, node, zero_padding=True)
        if operator_of(node).reduces_by in ("max", "logsumexp"):
            nodes = [replace(take, arguments=take.arguments | {"zero": Symbol("float", "-inf")}) for take in nodes]
        self._replacements.add(position, *nodes)
        return masked

    def reduce_again(self, position: int, partial: View) -> None:
        """Gather the ranks' results and reduce those alike, as a row's maximum is the maximum of its parts' maxima."""
        flow = self._flow
        node = flow.nodes[position]
        rows = node["self"].shape[:-1]
        column = replace(partial, shape=(*rows, 1), strides=(*partial.strides[: len(rows)], 0))
        results = new_view(flow.buffers, (*rows, self._ranks), partial.dtype)
        where = even_cut(self._ranks, self._ranks).arguments(len(rows), self._ranks)
        self._replacements.add(
            position,
            node_for(node, "neuronscope.all_gather", {"self": column, **where}, results),
            self._replacements.on_every_rank(replace(node, arguments=node.arguments | {"self": results})),
        )
        flow.whole.add(node.output.buffer)

    def add_up(self, position: int, partial_sums: View) -> None:
        if addends := self._addends([position]):
            self._all_reduce_and_add(position, partial_sums, addends)
        elif (bias_at := bias_position(self._flow, self._flow.nodes[position])) is not None:
            add = self._flow.nodes[bias_at]
            with_bias = self._replacements.new_view_like(add.output)
            self._replacements.add(bias_at, with_share_of_bias(add, partial_sums, with_bias, self._ranks))
            self._all_reduce_where_smallest(bias_at, with_bias)
        else:
            self._all_reduce_where_smallest(position, partial_sums)

    def add_up_products(self, total: SumOfProducts, partial_sums: list[View]) -> None:
        """Have each rank add its own parts of several products, so that they share one all-reduce."""
        flow = self._flow
        pairs = zip(total.products, partial_sums, strict=True)
        partial_buffers = {flow.nodes[product].output.buffer: view.buffer for product, view in pairs}

        def on_partial_sums(view: View) -> View:
            return replace(view, buffer=partial_buffers.get(view.buffer, view.buffer))

        for link in total.links:
            node = flow.nodes[link]
            partial_buffers[node.output.buffer] = self._replacements.new_view_like(node.output).buffer
            self._replacements.add(link, self._replacements.on_every_rank(node.with_views(on_partial_sums)))
        last = total.links[-1]
        self._all_reduce_and_add(last, on_partial_sums(flow.nodes[last].output), self._addends(total.products))

    def _addends(self, positions: list[int]) -> list[View]:
        nodes = [self._flow.nodes[position] for position in positions]
        return [node[name] for node in nodes if (name := addend_name(node))]

    def _all_reduce_and_add(self, position: int, partial_sums: View, addends: list[View]) -> None:
        """Add up the ranks' partial sums, and only then add any bias, so that it counts once."""
        node = self._flow.nodes[position]
        totals = [*(self._replacements.new_view_like(node.output) for _ in addends), node.output]
        self._replacements.add(position, node_for(node, "neuronscope.all_reduce", {"self": partial_sums}, totals[0]))
        for addend, before, after in zip(addends, totals, totals[1:], strict=False):
            self._replacements.add(position, self._replacements.arithmetic(node, "aten.add", before, addend, after))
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
            partial_sums = self._replacements.new_view_like(node.output)
            self._replacements.add(
                link, self._replacements.on_every_rank(replace(node, arguments=arguments, outputs=(partial_sums,)))
            )
        self._all_reduce_and_add(chain[-1], partial_sums, addends=[])
        flow.whole.update(flow.nodes[link].output.buffer for link in chain)

    def _linear_chain(self, position: int) -> list[int]:
        """Return `position`, and then the positions of the linear operators that its result passes through."""
        chain = []
        link: int | None = position
        while link is not None:
            chain.append(link)
            link = linear_reader(self._flow, self._flow.nodes[link].output)
        return chain


def _without_addend(node: Node, left: View, right: View) -> Node:
    """Return a matmul node that only multiplies the two given factors."""
    addend = addend_name(node)
    if addend == "self":  # `addmm` and its kin cannot do without an addend.
        return replace(node, op="aten.matmul", arguments={"self": left, "other": right})
    left_name, right_name = operator_of(node).factors
    arguments = {name: value for name, value in node.arguments.items() if name not in (addend, "alpha", "beta")}
    return replace(node, arguments=arguments | {left_name: left, right_name: right})
