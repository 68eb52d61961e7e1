"""Have the backward pass compute some activations again, so that they need not be saved for it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from neuronscope.runtime.compiler.training.layers import layer_of
from neuronscope.runtime.ir.graph import Graph, Node
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.runtime.ops.work import ElementPass
from neuronscope.traces.notes import Note


def recompute(graph: Graph, policy: str | None) -> Graph:
    """Apply `--recompute` to a differentiated graph. Without a policy, the model's own checkpoints are followed."""
    forward = [node for node in graph.nodes if "backward" not in node.traits and not node.is_executor_only]
    unsaved: set[int] = set()
    if policy == "full":
        unsaved = _inside_regions(forward, [layer_of(node.module) for node in forward])
    elif policy == "selective":
        unsaved = _attention_scores(graph, forward) | _activation_results(forward)
    elif policy is None:
        unsaved = _inside_regions(forward, _checkpoints(forward))
    # With sequence parallelism a rank saves its own tokens, and gathers the others again.
    unsaved |= {node.output.buffer for node in forward if operator_of(node).gathers_tokens}

    replayed = _Replayer(graph, forward, unsaved).run() if unsaved else graph
    if policy in ("full", "selective") and not any(_is_recomputed_work(node) for node in replayed.nodes):
        wanted = "numbered layers" if policy == "full" else "attention scores or activation functions"
        return replayed.noting(Note.warning(f"--recompute {policy} has no effect: it found no {wanted} to recompute."))
    return replayed


def _is_recomputed_work(node: Node) -> bool:
    return "recomputed" in node.traits and not operator_of(node).collective


def _checkpoints(forward: Sequence[Node]) -> list[int | None]:
    """Return each node's checkpoint. A node that a pass inserted lies in that of the operator that it follows."""
    checkpoints = []
    current = None
    by_place = {(node.module, node.source): node.checkpoint for node in forward if node.checkpoint is not None}
    for node in forward:
        if node.checkpoint is not None:
            current = node.checkpoint
        elif (node.module, node.source) not in by_place:
            current = None
        checkpoints.append(current)
    return checkpoints


def _inside_regions(forward: Sequence[Node], regions: Sequence[Hashable | None]) -> set[int]:
    """Return the buffers that only one region writes and reads. What a region is given is saved."""
    users: dict[int, set[Hashable | None]] = defaultdict(set)
    for node, region in zip(forward, regions, strict=True):
        for view in (*node.operands, *node.written):
            users[view.buffer].add(region)
    return {buffer for buffer, found in users.items() if len(found) == 1 and None not in found}


def _attention_scores(graph: Graph, forward: Sequence[Node]) -> set[int]:
    """Return every tensor of a score matrix's size, from the product of queries and keys to the last before values."""
    scores: dict[int, int] = {}
    """This maps each such buffer to the result of the product that it comes from."""
    with_softmax = set()
    for node in forward:
        entry = operator_of(node)
        if entry.family == "matmul":
            if all(graph.buffers[node[name].buffer].kind == "activation" for name in entry.factors):
                scores[node.output.buffer] = node.output.buffer
            continue
        for view in node.operands:
            if view.buffer in scores and node.written and node.output.shape[-2:] == view.shape[-2:]:
                scores |= {result.buffer: scores[view.buffer] for result in node.written}
                if entry.gives_probabilities:
                    with_softmax.add(scores[view.buffer])
                break
    return {buffer for buffer, product in scores.items() if product in with_softmax}


def _activation_results(forward: Sequence[Node]) -> set[int]:
    """Return the results of activation functions, and those of the gates that they are multiplied into."""
    results: set[int] = set()
    for node in forward:
        entry = operator_of(node)
        if entry.family != "elementwise" or entry.sums_operands or "random" in node.traits:
            continue
        is_function = any(isinstance(step, ElementPass) and step.kind == "function" for step in work_of(node).steps)
        if is_function or any(view.buffer in results for view in node.operands):
            results.update(view.buffer for view in node.written)
    return results


class _Replayer:
    """Inserts copies of forward nodes just before the first backward node that needs their results."""

    def __init__(self, graph: Graph, forward: list[Node], unsaved: set[int]) -> None:
        self._graph = graph
        self._forward = forward
        self._buffers = list(graph.buffers)
        self._writers: dict[int, list[int]] = defaultdict(list)
        for position, node in enumerate(forward):
            for view in node.written:
                self._writers[view.buffer].append(position)
        self._unsaved = {buffer for buffer in unsaved if self._can_be_made_again(buffer)}
        self._copies: dict[int, int] = {}
        """This maps an unsaved buffer to the one that holds its value in the backward pass."""

    def _can_be_made_again(self, buffer: int) -> bool:
        if self._buffers[buffer].kind != "activation" or buffer not in self._writers:
            return False
        for position in self._writers[buffer]:
            node = self._forward[position]
            if node.mutates and len(node.written) > 1:  # A batch norm would update its statistics twice.
                return False
            others = {view.buffer for view in node.operands} - {buffer}
            if any(self._writers[other][-1] > position for other in others if other in self._writers):
                return False
        return True

    def run(self) -> Graph:
        nodes = []
        for node in self._graph.nodes:
            if "backward" in node.traits:
                nodes += self._replay_for(node)
                nodes.append(node.with_buffers(self._copies))
            else:
                nodes.append(node)
        return replace(self._graph, buffers=tuple(self._buffers), nodes=tuple(nodes))

    def _replay_for(self, reader: Node) -> list[Node]:
        positions: set[int] = set()
        wanted = [view.buffer for view in reader.operands]
        while wanted:
            buffer = wanted.pop()
            if buffer in self._unsaved and buffer not in self._copies:
                self._copies[buffer] = self._new_like(buffer)
                for position in self._writers[buffer]:
                    positions.add(position)
                    node = self._forward[position]
                    wanted += [view.buffer for view in (*node.operands, *node.written)]
        return [self._replayed(self._forward[position], reader.stage) for position in sorted(positions)]

    def _replayed(self, node: Node, stage: int) -> Node:
        saved_results = [view.buffer for view in node.written if view.buffer not in self._unsaved]
        discarded = {buffer: self._new_like(buffer) for buffer in saved_results}
        copy = node.with_buffers(self._copies).with_buffers(discarded)
        traits = tuple(trait for trait in node.traits if trait != "output")
        return replace(copy, traits=(*traits, "backward", "recomputed"), stage=stage)

    def _new_like(self, buffer: int) -> int:
        self._buffers.append(self._buffers[buffer])
        return len(self._buffers) - 1
