"""Choose which layers to split, and put in the collectives."""

from statistics import median

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.shard.cut import Cut, even_cut, grouped_cut, resized
from neuronscope.runtime.compiler.shard.repeated_heads import share_repeated_heads
from neuronscope.runtime.compiler.shard.slicer import Flow, RecutError, Slicer
from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Graph, Node, View, new_view
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.runtime.ops.matmul import addend_name
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import FLOATS
from neuronscope.traces.units import format_share

MIN_GATHERED_SHARE = 0.2
"""A weight this much smaller than the model's usual one, such as a router, is not worth a collective."""


def shard(graph: Graph, ranks: int) -> Graph:
    return graph if ranks == 1 else _Sharder(drop_dead_code(share_repeated_heads(graph)), ranks).run()


class _Sharder:
    def __init__(self, graph: Graph, ranks: int) -> None:
        self._graph, self._ranks, self._flow = graph, ranks, Flow(graph)
        self._replaced: dict[int, list[Node]] = {}
        self._before: list[Node] = []
        self._after: list[Node] = []
        self._weight_sizes: list[int] = []
        self._head_cuts: set[Cut] = set()

    def run(self) -> Graph:
        flow = self._flow
        products = [(index, weight) for index, node in enumerate(flow.nodes) if (weight := flow.weight_of(node))]
        for index, _ in products:
            self._split_rows(index)
        least = MIN_GATHERED_SHARE * median(self._weight_sizes or [0])
        for index, weight in products:
            if index not in self._replaced and weight.elements >= least:
                self._split_columns(index)
        for index, node in enumerate(flow.nodes):
            if operator_of(node).is_embedding and flow.buffers[node["weight"].buffer].kind in FIXED_KINDS:
                # A table of positions, which is narrower than the vocabulary, is as cheap to copy as a small layer.
                rows = node["weight"].shape[0]
                if node["weight"].elements >= least and rows >= max(node["weight"].shape[1], self._ranks):
                    self._split_table(index)
        nodes = [*flow.weight_nodes, *self._before]
        for index, node in enumerate(flow.nodes):
            nodes += self._replaced.get(index) or [replace(node, unique_share=1 / self._ranks)]
        sharded = replace(self._graph, buffers=tuple(flow.buffers), nodes=(*nodes, *self._after))
        return sharded.noting(*self._notes(nodes))

    def _split_rows(self, index: int) -> None:
        flow, node = self._flow, self._flow.nodes[index]
        left_name, right_name = operator_of(node).factors
        left, weight = node[left_name], node[right_name]
        if node.get("alpha", 1) != 1 or node.get("beta", 1) != 1 or len(flow.readers[left.buffer]) > 1:
            return
        cut = even_cut(left.shape[-1], self._ranks)
        while True:
            if left.buffer in flow.whole or cut.units < 2:
                return
            slicer = Slicer(flow)
            try:
                local = slicer.slice(left, len(left.shape) - 1, cut, index)
            except RecutError as error:
                recut = (
                    grouped_cut(error.units, error.groups, self._ranks)
                    if error.groups
                    else even_cut(error.units, self._ranks)
                )
                if recut.units > cut.units or (recut.units == cut.units and cut.groups) or left.shape[-1] % recut.units:
                    return
                cut = recut
                continue
            shared = slicer.shared_buffers(index)
            if not shared:
                break
            flow.whole |= shared
            cut = even_cut(left.shape[-1], self._ranks)
        if not slicer.split_weights:
            return

        rows, _ = flow.take(
            weight, len(weight.shape) + operator_of(node).weight_axes.inner, cut, node, zero_padding=True
        )
        partial = self._like(node.output)
        addend = addend_name(node)
        arguments = {name: value for name, value in node.arguments.items() if name not in (addend, "alpha", "beta")}
        product = replace(
            node,
            arguments=arguments | {left_name: local, right_name: rows},
            outputs=(partial,),
            unique_share=cut.unique_share,
        )
        if addend == "self":
            product = replace(product, op="aten.matmul", arguments={"self": local, "other": rows})
        self._replaced |= slicer.nodes
        self._replaced[index] = [*slicer.nodes[index], product]
        self._add_up(index, partial, node[addend] if addend else None)
        self._keep_caches_split(slicer)
        self._weight_sizes += [item.elements for item in (weight, *slicer.split_weights)]
        if cut.units < left.shape[-1]:
            self._head_cuts.add(cut)

    def _add_up(self, index: int, partial: View, addend: View | None) -> None:
        """All-reduce the partial sums, after whatever linear operators make them smallest, as routing weights do."""
        flow, chain = self._flow, [index]
        while addend is None and (following := self._linear_reader(flow.nodes[chain[-1]].output)) is not None:
            chain.append(following)
        sizes = [flow.buffers[flow.nodes[position].output.buffer].size_bytes for position in chain]
        chain = chain[: sizes.index(min(sizes)) + 1]
        for position in chain[1:]:
            node, earlier = flow.nodes[position], partial
            partial = self._like(node.output)
            arguments = node.arguments | {"self": replace(node["self"], buffer=earlier.buffer)}
            self._replaced[position] = [
                replace(node, arguments=arguments, outputs=(partial,), unique_share=1 / self._ranks)
            ]
        last = flow.nodes[chain[-1]]
        total = last.output if addend is None else self._like(last.output)
        self._replaced[chain[-1]].append(self._node("all_reduce", {"self": partial}, total, last))
        if addend is not None:
            bias = Node("aten.add", {"self": total, "other": addend}, (last.output,), "Tensor", traits=("pointwise",))
            self._replaced[index].append(
                replace(bias, module=last.module, source=last.source, unique_share=1 / self._ranks)
            )
        flow.whole.update(flow.nodes[position].output.buffer for position in chain)

    def _linear_reader(self, view: View) -> int | None:
        flow = self._flow
        if len(flow.readers[view.buffer]) != 1 or view.buffer in flow.whole or len(flow.writers[view.buffer]) > 1:
            return None
        (position,) = flow.readers[view.buffer]
        node = flow.nodes[position]
        uses = [operand for operand in node.operands if operand.buffer == view.buffer]
        is_linear = (
            operator_of(node).is_linear_in_self
            and uses == [node["self"]]
            and not node.mutates
            and node.output.dtype in FLOATS
        )
        return position if is_linear and position not in self._replaced else None

    def _split_columns(self, index: int) -> None:
        flow, node = self._flow, self._flow.nodes[index]
        output, name, addend = node.output, operator_of(node).factors[1], addend_name(node)
        if output.shape[-1] < self._ranks:
            return
        axis, cut = len(output.shape) - 1, even_cut(output.shape[-1], self._ranks)
        arguments = dict(node.arguments)
        nodes: list[Node] = []
        arguments[name], _ = flow.take(
            node[name], len(node[name].shape) + operator_of(node).weight_axes.columns, cut, node
        )
        if addend and node[addend].shape[-1:] == output.shape[-1:]:
            arguments[addend], nodes = flow.take(node[addend], len(node[addend].shape) - 1, cut, node)
        piece = new_view(flow.buffers, resized(output, axis, cut.size).shape, output.dtype)
        self._replaced[index] = [
            *nodes,
            replace(node, arguments=arguments, outputs=(piece,), unique_share=cut.unique_share),
            self._node("all_gather", {"self": piece, **cut.arguments(axis, output.shape[-1])}, output, node),
        ]

    def _split_table(self, index: int) -> None:
        """Each rank looks up the ids in its own rows, and gives zeros for the others."""
        node = self._flow.nodes[index]
        table, partial = node["weight"], self._like(node.output)
        cut = even_cut(table.shape[0], self._ranks)
        rows, _ = self._flow.take(table, 0, cut, node)
        arguments: dict[str, Argument] = {
            "weight": rows,
            "indices": node["indices"],
            "starts": cut.starts,
            "counts": cut.counts,
        }
        self._replaced[index] = [
            self._node("embedding_shard", arguments, partial, node),
            self._node("all_reduce", {"self": partial}, node.output, node),
        ]

    def _keep_caches_split(self, slicer: Slicer) -> None:
        """On the device each rank keeps its own heads. The executor's caller has the whole cache, so it converts."""
        flow = self._flow
        for (buffer, window, cut), piece in slicer.pieces.items():
            if flow.buffers[buffer].kind != "cache":
                continue
            layout, place = flow.layouts[buffer], cut.arguments(window.axis, window.length)
            whole = self._like(layout) if buffer in flow.inputs else layout
            self._after.append(Node("neuronscope.all_gather", {"self": piece, **place}, (whole,), traits=("executor",)))
            if buffer in flow.inputs:
                self._before.append(Node("neuronscope.take", {"self": layout, **place}, (piece,), traits=("executor",)))
                self._after.append(
                    Node("aten.copy_", {"self": layout, "src": whole}, mutates=("self",), traits=("executor",))
                )

    def _like(self, view: View) -> View:
        return new_view(self._flow.buffers, view.shape, view.dtype, like=view.strides)

    @staticmethod
    def _node(op: str, arguments: dict[str, Argument], output: View, place: Node) -> Node:
        return Node(f"neuronscope.{op}", arguments, (output,), module=place.module, source=place.source)

    def _notes(self, nodes: list[Node]) -> list[Note]:
        causes = []
        for cut in sorted(self._head_cuts, key=lambda cut: (cut.units, cut.size)):
            if cut.unique_share < 1:
                causes.append(f"{cut.units} query heads are padded to {cut.size * self._ranks}")
            if cut.groups and cut.groups.unique_share < 1:
                causes.append(f"{cut.groups.units} KV heads are replicated to {cut.groups.size * self._ranks}")
        flops = [(work_of(node).model_flops, node.unique_share) for node in nodes]
        wasted = 1 - sum(count * share for count, share in flops) / max(sum(count for count, _ in flops), 1)
        if any(count and share <= 1 / self._ranks for count, share in flops):
            causes.append("layers that cannot be split run on every core")
        if not causes or wasted < 0.001:
            return []
        return [
            Note(
                f"With --tp {self._ranks}, {' and '.join(causes)}, which wastes {format_share(wasted)} of the matmul "
                "arithmetic."
            )
        ]
