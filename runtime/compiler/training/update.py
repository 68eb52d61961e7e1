"""Add what becomes of the gradients: they are accumulated, averaged over the replicas, clipped, and applied."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from neuronscope.runtime.compiler.training.sharded_weights import other_shares, own_share
from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Buffer, Graph, Node, Trait, View, flat_view, new_view
from neuronscope.runtime.ops import operator_named
from neuronscope.traces.settings.dtypes import SIZE_BYTES
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import MIB

OPTIMIZER_STATES = {
    name: operator_named(f"neuronscope.{name}").optimizer_states or 0 for name in ("adamw", "sgd", "momentum")
}
"""This gives the number of tensors that each value of `--optimizer` keeps for each weight."""

BUCKET_BYTES = 25 * MIB
"""Gradients are exchanged once this many are ready. It is the default of PyTorch's DistributedDataParallel."""

_Traits = tuple[Trait, ...]


def with_update(
    graph: Graph, gradients: dict[int, int], options: Options, *, tied: list[list[int]], shares: dict[int, View]
) -> Graph:
    """Complete a training step.

    `gradients` maps each trainable buffer to the buffer of its gradient. `tied` lists the copies of weights that
    several stages hold, and `shares` says where a replica stores its share of each weight that `--zero 3` shards.
    """
    return _Update(graph, gradients, options, tied, shares).run()


@dataclass(slots=True, kw_only=True)
class _Weight:
    """One trained tensor, as vectors."""

    whole: View
    gradient: View
    """This is the gradient of one batch."""
    ready_at: int
    """The gradient is complete after the node at this position."""
    module: str
    stage: int
    optimizer: str
    stored_share: View | None
    """With `--zero 3`, the replica stores only this."""
    sums: list[View]
    """The gradient of all batches is in one buffer. With a stored share it is in two: that share's, and the rest's."""


class _Update:
    """Each replica computes on the same example, so the executor also does the work of the other replicas' shares."""

    def __init__(
        self, graph: Graph, gradients: dict[int, int], options: Options, tied: list[list[int]], shares: dict[int, View]
    ) -> None:
        self._graph = graph
        self._options = options
        self._tied = tied
        self._buffers = list(graph.buffers)
        self._prelude = list(graph.prelude)
        self._is_sharded = options.zero > 0 and options.dp > 1
        self._inserted: dict[int, list[Node]] = defaultdict(list)
        """This maps a position in the backward pass to the nodes that follow the one there."""
        self._update: list[Node] = []
        self._resets: list[Node] = []

        first_readers = {view.buffer: node for node in reversed(graph.nodes) for view in node.operands}
        last_writes = {view.buffer: index for index, node in enumerate(graph.nodes) for view in node.written}
        self._weights: list[_Weight] = []
        for buffer, gradient in gradients.items():
            whole = flat_view(self._buffers, buffer)
            trainable = self._buffers[buffer]
            weight = _Weight(
                whole=whole,
                gradient=replace(whole, buffer=gradient),
                ready_at=last_writes[gradient],
                module=trainable.name.rpartition(".")[0] if buffer in shares else first_readers[buffer].module,
                stage=graph.nodes[last_writes[gradient]].stage,
                optimizer=trainable.optimizer or options.optimizer or "adamw",
                stored_share=shares.get(buffer),
                sums=[],
            )
            self._make_sums(weight)
            if trainable.kind in FIXED_KINDS:  # An input may need a gradient, but is neither averaged nor updated.
                self._weights.append(weight)

    def run(self) -> Graph:
        by_stage: list[list[_Weight]] = [[] for _ in range(self._options.pp)]
        for weight in sorted(self._weights, key=lambda weight: weight.ready_at):
            by_stage[weight.stage].append(weight)
        for weights in by_stage:
            self._scatter_after_each_batch([weight for weight in weights if weight.stored_share])
            self._average_after_last_batch([weight for weight in weights if not weight.stored_share])
        self._sum_tied_gradients()
        for weights in by_stage:
            self._apply([weight for weight in weights if weight.optimizer != "none"])

        nodes = []
        for index, node in enumerate(self._graph.nodes):
            nodes.append(node)
            nodes += self._inserted.get(index, ())
        nodes += self._update
        if any(weight.optimizer != "none" for weight in self._weights):
            nodes += self._resets
        return replace(self._graph, buffers=tuple(self._buffers), prelude=tuple(self._prelude), nodes=tuple(nodes))

    # Accumulating and averaging

    def _make_sums(self, weight: _Weight) -> None:
        """Give a weight its gradient sums, which are cleared after the update."""
        dtype = self._update_dtype(weight)
        if weight.stored_share:
            parts = self._parts(weight.whole)
            weight.sums = [self._new_state(weight, part, dtype, "gradients") for part, _ in parts]
            self._resets += [_reset(weight, total, by) for total, (_, by) in zip(weight.sums, parts, strict=True)]
        elif self._options.grad_accum > 1 or dtype != weight.whole.dtype:
            weight.sums = [self._new_state(weight, weight.whole, dtype, "gradients")]
            self._inserted[weight.ready_at].append(_add(weight, weight.sums[0], weight.gradient, ("backward",)))
            self._resets.append(_reset(weight, weight.sums[0], ()))
        else:  # PyTorch keeps a gradient until the next step.
            name = self._buffers[weight.whole.buffer].name
            kept = replace(self._buffers[weight.gradient.buffer], kind="state", purpose="gradients", name=name)
            self._buffers[weight.gradient.buffer] = kept
            weight.sums = [weight.gradient]

    def _average_after_last_batch(self, weights: list[_Weight]) -> None:
        """Exchange each bucket as the last batch completes it. The update begins with the last, and so awaits all."""
        if self._options.dp == 1:
            return
        op = "neuronscope.scatter_gradients" if self._is_sharded else "neuronscope.average_gradients"
        buckets = list(_buckets(weights))
        for bucket in buckets:
            sums = [weight.sums[0] for weight in bucket]
            if self._options.overlap and bucket is not buckets[-1]:
                self._inserted[bucket[-1].ready_at].append(_in_place(op, sums, bucket[-1], ("backward", "once")))
            else:
                self._update.append(_in_place(op, sums, bucket[-1], ("optimizer",)))

    def _scatter_after_each_batch(self, weights: list[_Weight]) -> None:
        """With no room for whole gradients, each batch's are scattered, and added up when the next bucket is ready."""
        buckets = list(_buckets(weights))
        for bucket, following in zip(buckets, [*buckets[1:], *buckets[-1:]], strict=True):
            gradients = [weight.gradient for weight in bucket]
            scatter = _in_place("neuronscope.scatter_gradients", gradients, bucket[-1], ("backward",))
            self._inserted[bucket[-1].ready_at].append(scatter)
            for weight in bucket:
                for total, (part, by) in zip(weight.sums, self._parts(weight.gradient), strict=True):
                    self._inserted[following[-1].ready_at].append(_add(weight, total, part, ("backward", *by)))

    def _sum_tied_gradients(self) -> None:
        """The stages that hold copies of a weight send each other its gradient, once in a step."""
        by_buffer = {weight.whole.buffer: weight for weight in self._weights}
        for buffers in self._tied:
            copies = [by_buffer[buffer] for buffer in buffers if buffer in by_buffer]
            for weight in copies:
                self._update.append(_in_place("neuronscope.send_gradient", weight.sums[:1], weight, ("optimizer",)))
            for sums in zip(*(weight.sums for weight in copies), strict=True):
                self._update.append(_in_place("neuronscope.sum_copies", sums, copies[0], ("optimizer", "executor")))

    # Clipping and the optimizer

    def _apply(self, weights: list[_Weight]) -> None:
        if weights and self._graph.clips_gradients:
            self._clip(weights)
        for bucket in _buckets(weights):
            for weight in bucket:
                self._optimize(weight)
            replicated = [weight.whole for weight in bucket if not weight.stored_share]
            if self._is_sharded and replicated:
                self._update.append(_in_place("neuronscope.share_weights", replicated, bucket[-1], ("optimizer",)))

    def _clip(self, weights: list[_Weight]) -> None:
        """Read every gradient for the norm, add that up over the cores that hold different ones, and scale them."""
        options = self._options
        norm = new_view(self._buffers, (), "fp32")
        last = weights[-1]
        self._update.append(_node("aten.zeros", {"size": ()}, last, ("optimizer",), outputs=(norm,)))
        buckets = [([self._gradient_parts(weight)[0] for weight in bucket], bucket[-1]) for bucket in _buckets(weights)]
        for gradients, owner in buckets:
            arguments: dict[str, Argument] = {"self": norm, "tensors": tuple(gradients)}
            self._update.append(_node("neuronscope.gradient_norm", arguments, owner, ("optimizer",), mutates=("self",)))
        for axis, differs in (("tp", options.ranks > 1), ("pp", options.pp > 1), ("dp", self._is_sharded)):
            if differs:
                self._update.append(_in_place(f"neuronscope.sum_norms_{axis}", [norm], last, ("optimizer",)))
        for gradients, owner in buckets:
            arguments = {"tensors": tuple(gradients), "norm": norm}
            clip = _node("neuronscope.clip_gradients", arguments, owner, ("optimizer",), mutates=("tensors",))
            self._update.append(clip)

    def _optimize(self, weight: _Weight) -> None:
        parts = self._parts(weight.whole)
        if weight.stored_share:
            parts[0] = (weight.stored_share, ())
        dtype = self._update_dtype(weight)
        for (part, by), gradient in zip(parts, self._gradient_parts(weight), strict=True):
            traits: _Traits = ("optimizer", *by)
            master = part
            if dtype != part.dtype:
                master = self._new_state(weight, part, dtype, "optimizer state", initial=part)
            states = range(OPTIMIZER_STATES[weight.optimizer])
            arguments: dict[str, Argument] = {"self": master, "grad": gradient}
            if states:
                arguments["state"] = tuple(self._new_state(weight, part, dtype, "optimizer state") for _ in states)
            mutates = ("self", "state") if states else ("self",)
            self._update.append(_node(f"neuronscope.{weight.optimizer}", arguments, weight, traits, mutates=mutates))
            if master is not part:
                self._update.append(
                    _node("aten.copy_", {"self": part, "src": master}, weight, traits, mutates=("self",))
                )

    def _update_dtype(self, weight: _Weight) -> str:
        is_narrow = SIZE_BYTES[weight.whole.dtype] < SIZE_BYTES["fp32"]
        return "fp32" if self._options.master_weights and is_narrow else weight.whole.dtype

    def _parts(self, whole: View) -> list[tuple[View, _Traits]]:
        """Return the part of a vector that this replica updates, and then any rest, each with its nodes' traits."""
        if not self._is_sharded:
            return [(whole, ())]
        replicas = self._options.dp
        return [(own_share(whole, replicas), ()), (other_shares(whole, replicas), ("executor",))]

    def _gradient_parts(self, weight: _Weight) -> list[View]:
        return weight.sums if weight.stored_share else [part for part, _ in self._parts(weight.sums[0])]

    def _new_state(
        self,
        weight: _Weight,
        like: View,
        dtype: str,
        purpose: Literal["gradients", "optimizer state"],
        initial: View | None = None,
    ) -> View:
        """Add a buffer that lasts from step to step. It holds `initial`, or zeros, when the program is loaded."""
        name = self._buffers[weight.whole.buffer].name
        self._buffers.append(Buffer("state", like.elements, dtype, name, purpose=purpose))
        view = flat_view(self._buffers, len(self._buffers) - 1)
        if initial:
            self._prelude.append(Node("aten.clone", {"self": initial}, (view,)))
        else:
            self._prelude.append(Node("aten.zeros", {"size": view.shape}, (view,)))
        return view


def _buckets(weights: list[_Weight]) -> Iterator[list[_Weight]]:
    bucket = []
    size_bytes = 0
    for weight in weights:
        bucket.append(weight)
        size_bytes += weight.whole.elements * SIZE_BYTES[weight.sums[0].dtype]
        if size_bytes >= BUCKET_BYTES:
            yield bucket
            bucket = []
            size_bytes = 0
    if bucket:
        yield bucket


def _node(
    op: str,
    arguments: dict[str, Argument],
    owner: _Weight,
    traits: _Traits,
    *,
    outputs: tuple[View, ...] = (),
    mutates: tuple[str, ...] = (),
) -> Node:
    return Node(op, arguments, outputs, mutates=mutates, module=owner.module, traits=traits, stage=owner.stage)


def _in_place(op: str, tensors: list[View] | tuple[View, ...], owner: _Weight, traits: _Traits) -> Node:
    return _node(op, {"tensors": tuple(tensors)}, owner, traits, mutates=("tensors",))


def _add(weight: _Weight, total: View, part: View, traits: _Traits) -> Node:
    add = _node("aten.add_", {"self": total, "other": part}, weight, ("pointwise", *traits), mutates=("self",))
    return replace(add, overload="Tensor")


def _reset(weight: _Weight, total: View, traits: _Traits) -> Node:
    return _node("aten.zero_", {"self": total}, weight, ("optimizer", *traits), mutates=("self",))
