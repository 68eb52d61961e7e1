"""Cut a call's batch into pieces of the traced size, and join their results."""

import torch

from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import InputError

Tensors = list[torch.Tensor]


def _traced_length(graph: Graph, dim: int) -> int:
    for view in graph.inputs:
        if -len(view.shape) <= dim < len(view.shape):
            return view.shape[dim]
    raise InputError(f"No input of {graph.name} has an axis {dim} to cut along. Name another axis.")


def _has_batch(shape: tuple[int, ...], dim: int, traced_length: int) -> bool:
    return -len(shape) <= dim < len(shape) and shape[dim] == traced_length


def cut(graph: Graph, inputs: Tensors, dim: int, *, pads: bool) -> tuple[list[Tensors], int]:
    """Return the inputs of each piece, and the batch's length. An input without the batch axis goes to every piece.

    A call that cannot be cut is returned whole, for the program to refuse.
    """
    size = _traced_length(graph, dim)
    batched = [position for position, view in enumerate(graph.inputs) if _has_batch(view.shape, dim, size)]
    if any(inputs[position].dim() != len(graph.inputs[position].shape) for position in batched):
        return [inputs], size
    lengths = {inputs[position].shape[dim] for position in batched}
    if len(lengths) > 1:
        raise InputError(
            f"The inputs of {graph.name} have batches of {sorted(lengths)} along axis {dim}. Give them all one length."
        )
    (length,) = lengths
    if length in (0, size) or (length % size and not pads):
        return [inputs], size
    pieces = []
    for start in range(0, length, size):
        # Repeats of the last sample fill the last piece. Zeros could make NaN, as an empty attention mask does.
        rows = torch.arange(start, start + size).clamp(max=length - 1)
        pieces.append([tensor.index_select(dim, rows) if at in batched else tensor for at, tensor in enumerate(inputs)])
    return pieces, length


def check_joinable(graph: Graph, dim: int) -> None:
    size = _traced_length(graph, dim)
    for path, view in zip(graph.output_tree.tensor_paths(), graph.outputs, strict=True):
        if not _has_batch(view.shape, dim, size):
            raise InputError(
                f"The output {path or view} of {graph.name} lacks the batch of {size} along axis {dim}, so the results "
                "of several pieces cannot be joined. Call it with the traced batch."
            )


def join(results: list[Tensors], dim: int, length: int) -> Tensors:
    """Join the outputs of the pieces, without those of the padding."""
    return [torch.cat(parts, dim).narrow(dim, 0, length) for parts in zip(*results, strict=True)]
