"""Make a graph return its loss. A model that returns none is given a stand-in of the usual cost."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Argument, Buffer, Graph, Node, Symbol, Tree, View, dense_strides, new_view
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import FLOATS

_MODULE = "(loss)"


def with_loss(graph: Graph) -> Graph:
    """Return a graph whose only outputs are losses.

    They are the model's own if it has any. Otherwise they are the cross-entropy of its logits or, without logits, the
    mean square of each output.
    """
    paths_and_views = zip(graph.output_tree.tensor_paths(), graph.outputs, strict=True)
    outputs = [(path, view) for path, view in paths_and_views if view.dtype in FLOATS and view.elements]
    if not outputs:
        raise InputError(f"{graph.name} returns no floating-point tensor, so it has no loss. Have it return one.")
    named_losses = [view for path, view in outputs if path == "loss"]
    scalars = [view for _, view in outputs if not view.shape]
    if named_losses or scalars:
        return _returning(graph, named_losses or scalars)

    buffers = list(graph.buffers)
    logits = [view for path, view in outputs if "logits" in path and view.strides == dense_strides(view.shape)]
    if logits:
        stand_ins = [_cross_entropy(view, buffers) for view in logits]
        kind = "cross-entropy on its logits"
    else:
        stand_ins = [_mean_square(view, buffers) for _, view in outputs]
        kind = "the mean square of its outputs"
    added = tuple(node for nodes in stand_ins for node in nodes)
    graph = replace(graph, buffers=tuple(buffers), nodes=graph.nodes + added)
    graph = _returning(graph, [nodes[-1].output for nodes in stand_ins])
    return graph.noting(Note(f"The model returns no loss, so {kind} stands in for one."))


def _returning(graph: Graph, losses: list[View]) -> Graph:
    return replace(graph, outputs=tuple(losses), output_tree=Tree("tuple", (Tree("tensor"),) * len(losses)))


def _cross_entropy(logits: View, buffers: list[Buffer]) -> list[Node]:
    """Return the nodes that compute the mean cross-entropy, taking every target to be class 0."""
    classes = logits.shape[-1]
    samples = logits.elements // classes
    rows = replace(logits, shape=(samples, classes), strides=dense_strides((samples, classes)))
    scores = new_view(buffers, rows.shape, logits.dtype)
    targets = new_view(buffers, (samples,), "int64")
    loss = new_view(buffers, (), logits.dtype)
    total_weight = new_view(buffers, (), logits.dtype)
    loss_arguments: dict[str, Argument] = {
        "self": scores,
        "target": targets,
        "weight": None,
        "reduction": 1,  # This is ATen's code for the mean.
        "ignore_index": -100,
    }
    return [
        Node("aten._log_softmax", {"self": rows, "dim": 1, "half_to_float": False}, (scores,), module=_MODULE),
        Node("aten.zeros", {"size": (samples,), "dtype": Symbol("dtype", "int64")}, (targets,), module=_MODULE),
        Node("aten.nll_loss_forward", loss_arguments, (loss, total_weight), module=_MODULE),
    ]


def _mean_square(output: View, buffers: list[Buffer]) -> list[Node]:
    squares = new_view(buffers, output.shape, output.dtype)
    loss = new_view(buffers, (), output.dtype)
    arguments: dict[str, Argument] = {"self": output, "exponent": 2}
    return [
        Node("aten.pow", arguments, (squares,), overload="Tensor_Scalar", module=_MODULE, traits=("pointwise",)),
        Node("aten.mean", {"self": squares}, (loss,), module=_MODULE),
    ]
