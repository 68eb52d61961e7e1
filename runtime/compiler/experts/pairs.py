"""Follow a tensor that has a row for each pair of an expert and a token back to the operators that made it.

Such a tensor is handled as a view of shape [experts, tokens, width], however the model itself reshaped it.
"""

from collections import defaultdict
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Graph, Node, Shape, Symbol, View, dense_strides
from neuronscope.runtime.ops import operator_of

MAX_DEPTH = 32
"""At most this many nodes are followed back. A layer of experts needs about a dozen."""
_COPIES = ("aten.clone", "aten._to_copy", "aten.repeat")
_ZERO_AT_ZERO = ("aten.silu", "aten.gelu", "aten.relu", "aten.leaky_relu", "aten.tanh", "aten.mish", "aten.neg")
_ZERO_AT_MINUS_INFINITY = ("aten.sigmoid", "aten.exp")
_ZEROS = ("aten.zeros", "aten.zeros_like", "aten.new_zeros")


class Origin(NamedTuple):
    """The node that computes each pair's row from the same pair's rows of its operands."""

    position: int
    node: Node
    width: int
    operands: dict[str, View]
    """These arguments are given as pairs. A matmul's weight is not among them."""


class Unchosen(NamedTuple):
    """A tensor holds `value` for every pair but those in `choices`, which lists each token's experts."""

    value: float
    choices: View


def broadcast(view: View, shape: Shape) -> View:
    return replace(view, shape=shape, strides=(0,) * (len(shape) - len(view.shape)) + view.strides)


class PairFlow:
    """Answers questions about the pairs of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._buffers = graph.buffers
        self.nodes = (*graph.prelude, *graph.nodes)
        self.writers: dict[int, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for view in node.written:
                self.writers[view.buffer].append(position)
        self._unchosen: dict[View, Unchosen | None] = {}

    def origin(self, pairs: View) -> Origin | None:
        """Return the node that made a tensor, or None if that is not one which treats each pair on its own."""
        node = self._only_writer(pairs.buffer)
        whole = self._whole_rows(pairs)
        if node is None or whole is None or "random" in node.traits or len(node.written) != 1:
            return None
        entry = operator_of(node)
        output = node.output
        operands: dict[str, View | None]
        if entry.multiplies_batches:
            operands = {entry.factors[0]: self._left_factor(node, whole)}
        elif node.op == "aten.repeat":
            operands = {"self": _repeated(node, whole)}
        elif "pointwise" in node.traits or entry.has_elementwise_gradient or node.op in _COPIES:
            tensors = {name: value for name, value in node.arguments.items() if isinstance(value, View) and value.shape}
            operands = {name: _aligned(broadcast(view, output.shape), output, whole) for name, view in tensors.items()}
        else:
            return None
        found = {name: view for name, view in operands.items() if view is not None}
        if len(found) < len(operands):
            return None
        return Origin(self.writers[pairs.buffer][0], node, whole.shape[2], found)

    def unchosen(self, pairs: View, depth: int = 0) -> Unchosen | None:
        """Prove that a tensor has one value for all the pairs that a router did not choose, or return None."""
        if pairs not in self._unchosen and depth < MAX_DEPTH:
            self._unchosen[pairs] = self._scattered(pairs) or self._derived(pairs, depth)
        return self._unchosen.get(pairs)

    def _derived(self, pairs: View, depth: int) -> Unchosen | None:
        node = self._only_writer(pairs.buffer)
        if node is not None and operator_of(node).gives_probabilities:
            return self._after_softmax(node, pairs, depth)
        origin = self.origin(pairs)
        if origin is None:
            return None
        node = origin.node
        for name, view in origin.operands.items():
            known = self.unchosen(view, depth + 1)
            if known is None:
                continue
            if node.op in _COPIES:
                return known
            if known.value == 0 and _keeps_zero(node, name):
                return known
            if known.value == -inf and node.op in _ZERO_AT_MINUS_INFINITY:
                return Unchosen(0, known.choices)
        return None

    def _after_softmax(self, node: Node, pairs: View, depth: int) -> Unchosen | None:
        whole = self._whole_rows(pairs)
        logits = whole and _aligned(node["self"], node.output, whole)
        known = logits and self.unchosen(logits, depth + 1)
        if known and known.value == -inf and node.output.strides[node["dim"]] == pairs.strides[0]:
            return Unchosen(0, known.choices)
        return None

    def _scattered(self, pairs: View) -> Unchosen | None:
        """Recognise a table of one value, into which each token's top k scores were scattered."""
        writers = [self.nodes[position] for position in self.writers[pairs.buffer]]
        if not writers or writers[-1].op not in ("aten.scatter", "aten.scatter_"):
            return None
        scatter = writers[-1]
        if scatter.mutates:
            fill = writers[0] if len(writers) == 2 else None
        else:
            fill = self._only_writer(scatter["self"].buffer)
        choices: View = scatter["index"]
        chooser = self._only_writer(choices.buffer)
        value = _fill_value(fill) if fill else None
        # Only `topk` is known to choose no expert twice.
        if value is None or chooser is None or chooser.op != "aten.topk" or chooser.outputs[1] != choices:
            return None

        experts, tokens, _ = pairs.shape
        table = scatter.output
        last_axis = len(table.shape) - 1
        is_along_experts = scatter["dim"] % len(table.shape) == chooser.get("dim", -1) % len(table.shape) == last_axis
        is_dense = all(view.strides == dense_strides(view.shape) and not view.offset for view in (table, choices))
        is_same_table = (table.shape[-1], table.elements) == (experts, experts * tokens) and not pairs.offset
        is_read_in_order = pairs.strides == (*reversed(dense_strides((tokens, experts))), 0)
        if is_along_experts and is_dense and is_same_table and is_read_in_order:
            return Unchosen(value, choices) if choices.shape[:-1] == table.shape[:-1] else None
        return None

    def _only_writer(self, buffer: int) -> Node | None:
        positions = self.writers[buffer]
        if len(positions) != 1 or self.nodes[positions[0]].mutates:
            return None
        return self.nodes[positions[0]]

    def _whole_rows(self, pairs: View) -> View | None:
        """Return the view of all of a buffer, if that is one row for each pair and `pairs` reads within those rows."""
        experts, tokens, columns = pairs.shape
        buffer = self._buffers[pairs.buffer]
        width, left_over = divmod(buffer.elements, experts * tokens)
        if left_over or buffer.dtype != pairs.dtype or pairs.offset + (columns - 1) * pairs.strides[2] >= width:
            return None
        shape = experts, tokens, width
        for order in (2, 1, 0), (1, 2, 0):  # Either the experts or the tokens may be outermost.
            strides = dense_strides(shape, like=order)
            if strides[:2] == pairs.strides[:2]:
                return View(pairs.buffer, shape, strides, pairs.dtype)
        return None

    def _left_factor(self, node: Node, result: View) -> View | None:
        """Return a matmul's left factor as pairs, if it multiplies each expert's rows by that expert's weight."""
        entry = operator_of(node)
        left, weight = (node[name] for name in entry.factors)
        is_weight = self._buffers[weight.buffer].kind in FIXED_KINDS and len(weight.shape) == 3 and weight.strides[0]
        if not is_weight or node.output != result or len(node.arguments) > 2:
            return None
        return broadcast(left, (*result.shape[:2], left.shape[-1]))


def _keeps_zero(node: Node, argument: str) -> bool:
    """Whether an operator gives zero wherever this argument is zero."""
    if argument in operator_of(node).factors or node.op in _ZERO_AT_ZERO:
        return True
    exponent = node.get("exponent")
    is_positive_power = node.op == "aten.pow" and isinstance(exponent, int | float) and exponent > 0
    return argument == "self" and (node.op == "aten.div" or is_positive_power)


def _fill_value(node: Node) -> float | None:
    if node.op in _ZEROS:
        return 0
    value: Argument = node.get("fill_value")
    if isinstance(value, Symbol) and value.kind == "float":
        return float(value.name)
    return value if isinstance(value, int | float) else None


def _repeated(node: Node, result: View) -> View | None:
    """Return the source of a `repeat` along the first axis as pairs. That is a broadcast, followed by a copy."""
    source: View = node["self"]
    copies, *others = node["repeats"]
    shape = (copies, *source.shape)
    if any(count != 1 for count in others) or node.output.strides != dense_strides(node.output.shape):
        return None
    return _aligned(broadcast(source, shape), replace(node.output, shape=shape, strides=dense_strides(shape)), result)


def _aligned(operand: View, output: View, result: View) -> View | None:
    """Reshape an element-wise operand in the way that turns the operator's `output` into `result`, if strides can."""

    def distance(position: int) -> int:
        """Return how far into the operand lies the element that gives this position of the output's buffer."""
        axes = zip(output.shape, output.strides, operand.strides, strict=True)
        return sum(position // step % length * stride for length, step, stride in axes if step)

    strides = tuple(distance(step) for step in result.strides)
    for length, step in zip(result.shape, result.strides, strict=True):
        if not _is_even(distance, step, length, output.strides):
            return None
    return replace(operand, shape=result.shape, strides=strides)


def _is_even(distance: Callable[[int], int], step: int, length: int, boundaries: Shape) -> bool:
    """Whether an axis keeps one stride in the operand, across each of the output's axes that it spans."""
    crossed = [boundary for boundary in boundaries if step < boundary < step * length]
    return all(boundary % step == 0 and distance(boundary) == boundary // step * distance(step) for boundary in crossed)
