"""Write out built-in norms, softmax and variances as reductions that ranks can share, and arithmetic on the results.

A rank can then keep its own slice of each row, as it does where the model writes the function out itself.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.axes import argument_axes
from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.ir.graph import Argument, Graph, Node, Symbol, View, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.settings.dtypes import FLOATS

_EPSILONS = {"fp32": 2.0**-23, "fp64": 2.0**-52}
"""An `rms_norm` that is given no `eps` uses that of the type in which it computes."""


class _Writer:
    """Collects the nodes that take one operator's place. Like the operator, they compute in FP32 at least."""

    def __init__(self, original: Node, flow: Flow, means: dict[View, View]) -> None:
        self._original = original
        self._buffers = flow.buffers
        self._means = means
        self.frozen = {original.operands[at] for at in original.frozen}
        """No gradient flows into these views."""
        self.dtype = "fp64" if original.operands[0].dtype == "fp64" else "fp32"
        self.nodes: list[Node] = []

    def _emit(self, op: str, overload: str, arguments: dict[str, Argument], output: View) -> View:
        node = Node(op, arguments, (output,), overload, module=self._original.module, source=self._original.source)
        frozen = tuple(at for at, view in enumerate(node.operands) if view in self.frozen)
        self.nodes.append(replace(node, frozen=frozen))
        return output

    def apply(self, op: str, view: View, other: View | float | None = None) -> View:
        """Apply an element-wise operator, whose result has the shape of `view`."""
        output = new_view(self._buffers, view.shape, self.dtype, like=view.strides)
        if other is None:
            self._emit(op, "default", {"self": view}, output)
        elif op == "aten.pow":
            self._emit(op, "Tensor_Scalar", {"self": view, "exponent": other}, output)
        else:
            self._emit(op, "Tensor", {"self": view, "other": other}, output)
        self.nodes[-1] = replace(self.nodes[-1], traits=("pointwise",))
        return output

    def reduce(self, op: str, view: View, overload: str = "default") -> View:
        output = new_view(self._buffers, (*view.shape[:-1], 1), view.dtype)
        return self._emit(op, overload, {"self": view, "dim": (-1,), "keepdim": True}, output)

    def mean(self, view: View) -> View:
        """Return the mean of each row. One that the model has already taken saves a collective."""
        return self._means.get(view) or self.reduce("aten.mean", view, "dim")

    def widened(self, view: View) -> View:
        if view.dtype == self.dtype:
            return view
        output = new_view(self._buffers, view.shape, self.dtype, like=view.strides)
        return self._emit("aten._to_copy", "default", {"self": view, "dtype": Symbol("dtype", self.dtype)}, output)

    def deliver(self, view: View, output: View) -> None:
        """Make `view` one of the original operator's results."""
        if view.shape != output.shape:  # The reduction does not keep its axis.
            view = replace(view, shape=view.shape[:-1], strides=view.strides[:-1])
        last = self.nodes[-1]
        if last.output == view and view.dtype == output.dtype:
            self.nodes[-1] = replace(last, outputs=(output,))
        else:
            self._emit("aten._to_copy", "default", {"self": view, "dtype": Symbol("dtype", output.dtype)}, output)


def _rms_norm(node: Node, writer: _Writer) -> None:
    _normalize(node, writer, writer.widened(node["input"]), node.get("eps", _EPSILONS[writer.dtype]))


def _layer_norm(node: Node, writer: _Writer) -> None:
    rows = writer.widened(node["input"])
    _normalize(node, writer, writer.apply("aten.sub", rows, writer.mean(rows)), node.get("eps", 1e-5))


def _normalize(node: Node, writer: _Writer, rows: View, eps: float) -> None:
    mean_square = writer.mean(writer.apply("aten.pow", rows, 2))
    result = writer.apply("aten.mul", rows, writer.apply("aten.rsqrt", writer.apply("aten.add", mean_square, eps)))
    for op, name in (("aten.mul", "weight"), ("aten.add", "bias")):
        if node.get(name) is not None:
            result = writer.apply(op, result, node[name])
    writer.deliver(result, node.output)


def _shifted(node: Node, writer: _Writer) -> View:
    """Subtract each row's maximum, on which the result of a softmax does not depend."""
    rows = writer.widened(node["self"])
    maximum = writer.reduce("aten.amax", rows)
    writer.frozen.add(maximum)
    return writer.apply("aten.sub", rows, maximum)


def _softmax(node: Node, writer: _Writer) -> None:
    exponentials = writer.apply("aten.exp", _shifted(node, writer))
    total = writer.reduce("aten.sum", exponentials, "dim_IntList")
    writer.deliver(writer.apply("aten.div", exponentials, total), node.output)


def _log_softmax(node: Node, writer: _Writer) -> None:
    shifted = _shifted(node, writer)
    total = writer.reduce("aten.sum", writer.apply("aten.exp", shifted), "dim_IntList")
    writer.deliver(writer.apply("aten.sub", shifted, writer.apply("aten.log", total)), node.output)


def _spread(node: Node, writer: _Writer) -> None:
    """Write out a variance or a standard deviation, and the mean if the operator returns that too."""
    rows = writer.widened(node["self"])
    length = rows.shape[-1]
    mean = writer.mean(rows)
    squares = writer.apply("aten.pow", writer.apply("aten.sub", rows, mean), 2)
    correction = node.get("correction", int(node.get("unbiased", True)))
    spread = writer.mean(squares)
    if correction:
        spread = writer.apply("aten.div", spread, max(length - correction, 0) / length)
    if node.op in ("aten.std", "aten.std_mean"):
        spread = writer.apply("aten.sqrt", spread)
    for view, output in zip((spread, mean), node.written, strict=False):
        writer.deliver(view, output)


def _maximum(node: Node, writer: _Writer) -> None:
    writer.deliver(writer.reduce("aten.amax", node["self"]), node.output)


_RULES: dict[str, Callable[[Node, _Writer], None]] = {
    **dict.fromkeys(("aten.rms_norm", "aten._fused_rms_norm"), _rms_norm),
    **dict.fromkeys(("aten.layer_norm", "aten.native_layer_norm"), _layer_norm),
    **dict.fromkeys(("aten.var", "aten.std", "aten.var_mean", "aten.std_mean"), _spread),
    "aten._softmax": _softmax,
    "aten._log_softmax": _log_softmax,
    "aten.max": _maximum,
}


def _can_write_out(node: Node, flow: Flow) -> bool:
    """Whether a node has a rule, works along the last axis alone, and has no result in use that the rule lacks."""
    if node.op not in _RULES or node.mutates or node.operands[0].dtype not in FLOATS:
        return False
    last = len(node.operands[0].shape) - 1
    is_along_rows = len(node.get("normalized_shape", ())) == 1 or node.get("dim") in (-1, last, (-1,), (last,))
    lacking = [] if _RULES[node.op] is _spread else [view.buffer for view in node.written[1:]]
    return is_along_rows and not any(flow.readers[buffer] or buffer in flow.whole for buffer in lacking)


def statistics_after(flow: Flow, gathered: Collection[int]) -> set[int]:
    """Return the positions of the operators that could be written out, and whose rows are in a gathered buffer.

    Rows count as gathered also after element-wise operators, until those mix them with what an all-reduce gave.
    """
    reached = set(gathered)
    found = set()
    for position, node in enumerate(flow.nodes):
        if position in flow.rewritten or not node.written or reached.isdisjoint(view.buffer for view in node.operands):
            continue
        if _can_write_out(node, flow):
            found.add(position)
        elif operator_of(node).takes_weight or not node.output.shape or argument_axes(node, -1) is None:
            continue
        if not any(at in flow.rewritten for view in node.operands for at in flow.writers[view.buffer]):
            reached.add(node.output.buffer)
    return found


class WrittenOut(NamedTuple):
    graph: Graph
    reductions: dict[int, list[int]]
    """This maps the position of each operator that was written out to those of its reductions in the new graph."""


def write_out(graph: Graph, positions: Collection[int]) -> WrittenOut:
    """Write out the operators at these positions."""
    flow = Flow(graph)
    nodes: list[Node] = []
    reductions = {}
    means: dict[View, View] = {}
    for position, node in enumerate(graph.nodes):
        if position not in positions:
            nodes.append(node)
            if _is_lasting_row_mean(node, flow):
                means[node["self"]] = node.output
            continue
        writer = _Writer(node, flow, {} if node.frozen else means)
        _RULES[node.op](node, writer)
        reductions[position] = [len(nodes) + at for at, new in enumerate(writer.nodes) if operator_of(new).reduces_by]
        nodes += writer.nodes
    return WrittenOut(replace(graph, buffers=tuple(flow.buffers), nodes=tuple(nodes)), reductions)


def _is_lasting_row_mean(node: Node, flow: Flow) -> bool:
    """Whether a node takes the mean of each row, with its gradient, and neither rows nor means change later."""
    if operator_of(node).reduces_by != "mean" or node.frozen or node.output.dtype != node["self"].dtype:
        return False
    is_unchanged = all(len(flow.writers[view.buffer]) == 1 for view in (node["self"], node.output))
    return is_unchanged and node.output.shape == (*node["self"].shape[:-1], 1)
