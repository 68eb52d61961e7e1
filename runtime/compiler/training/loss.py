"""Give a model that returns no loss one of the usual cost."""

from typing import Any

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Argument, Graph, Node, Shape, Symbol, Tree, View, dense_strides, new_view
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import FLOATS


def with_loss(graph: Graph) -> Graph:
    """Cross-entropy for logits, and otherwise the mean square. The graph then returns its losses alone."""
    named = [
        pair
        for pair in zip(graph.output_tree.tensor_paths(), graph.outputs, strict=True)
        if pair[1].dtype in FLOATS and pair[1].elements
    ]
    own = [view for path, view in named if path == "loss"] or [view for _, view in named if not view.shape]
    logits = [
        view for path, view in named if "logits" in path and view.shape and view.strides == dense_strides(view.shape)
    ]
    buffers, nodes, losses = list(graph.buffers), list(graph.nodes), own

    def add(op: str, arguments: dict[str, Argument], *shapes: Shape, dtype: str, **fields: Any) -> View:
        outputs = tuple(new_view(buffers, shape, dtype) for shape in shapes)
        nodes.append(Node(f"aten.{op}", arguments, outputs, module="(loss)", **fields))
        return outputs[0]

    for view in [] if own else logits or [view for _, view in named]:
        if logits:
            shape = view.elements // view.shape[-1], view.shape[-1]
            rows = replace(view, shape=shape, strides=dense_strides(shape))
            scores = add("_log_softmax", {"self": rows, "dim": 1, "half_to_float": False}, shape, dtype=view.dtype)
            target = add("zeros", {"size": shape[:1], "dtype": Symbol("dtype", "int64")}, shape[:1], dtype="int64")
            settings: dict[str, Argument] = {"weight": None, "reduction": 1, "ignore_index": -100}
            losses = [
                *losses,
                add("nll_loss_forward", {"self": scores, "target": target} | settings, (), (), dtype=view.dtype),
            ]
        else:
            arguments: dict[str, Argument] = {"self": view, "exponent": 2}
            squares = add(
                "pow", arguments, view.shape, dtype=view.dtype, overload="Tensor_Scalar", traits=("pointwise",)
            )
            losses = [*losses, add("mean", {"self": squares}, (), dtype=view.dtype)]
    if not losses:
        raise InputError(f"{graph.name} returns no floating-point tensor, so it has no loss. Have it return one.")
    tree = Tree("tuple", (Tree("tensor"),) * len(losses))
    graph = replace(graph, buffers=tuple(buffers), nodes=tuple(nodes), outputs=tuple(losses), output_tree=tree)
    kind = "cross-entropy on its logits" if logits else "the mean square of its outputs"
    return graph if own else graph.noting(Note(f"The model returns no loss, so {kind} stands in for one."))
