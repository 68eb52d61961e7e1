"""Find how many samples a call has, and check that it can be divided into microbatches."""

import torch

from neuronscope.runtime.frontends.pytorch.builder import is_cache_path
from neuronscope.runtime.ir.graph import Graph, Tree
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.errors import InputError

MAX_ROUNDING_ERROR = 0.02
"""Even in BF16, a smaller batch changes a result by less than this relative error."""


def leading_lengths(tensors: list[torch.Tensor], tree: Tree) -> tuple[int, ...]:
    """Return the lengths of the first two axes of the first input that has a batch axis.

    A lone vector counts as one sample.
    """
    for tensor, path in zip(tensors, tree.tensor_paths(), strict=True):
        if tensor.dim() > 1 and not is_cache_path(path):
            return tuple(tensor.shape[:2])
    return (1, 1)


def batch_of(lengths: tuple[int, ...], graph: Graph) -> int:
    """Return the first of the leading lengths, unless the model's first sequence layer shows that time comes first."""
    for node in graph.nodes:
        rule = operator_of(node).steps_and_samples
        steps_and_samples = rule(node) if rule else None
        if steps_and_samples:
            is_time_first = steps_and_samples == lengths
            return lengths[1] if is_time_first else lengths[0]
    return lengths[0]


def check_divisible(
    graph: Graph, last_outputs: list[torch.Tensor], whole_outputs: list[torch.Tensor], microbatch_size: int
) -> None:
    """Check that the last microbatch gives the same outputs alone as it gave as part of the whole batch."""
    is_random = any("random" in node.traits for node in graph.nodes)
    for path, alone, whole in zip(graph.output_tree.tensor_paths(), last_outputs, whole_outputs, strict=True):
        is_shared_cache = is_cache_path(path) and whole.shape == alone.shape
        expected = whole if whole.dim() == 0 or is_shared_cache else whole[-microbatch_size:]
        if expected.shape != alone.shape or not (is_random or _is_close(alone, expected)):
            raise InputError(
                f"{graph.name} mixes values along its inputs' first axis, so microbatches would change its outputs. "
                "Make that axis the batch, or use one microbatch."
            )


def _is_close(given: torch.Tensor, expected: torch.Tensor) -> bool:
    # Every type converts to a complex one, so one comparison serves them all.
    given = given.to(torch.complex64).nan_to_num(0, 0, 0)
    expected = expected.to(torch.complex64).nan_to_num(0, 0, 0)
    return bool((given - expected).norm() <= MAX_ROUNDING_ERROR * expected.norm())
