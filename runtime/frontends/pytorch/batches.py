"""How many samples a call has, and whether it can be divided into microbatches."""

import torch

from neuronscope.runtime.frontends.pytorch.builder import is_cache_path
from neuronscope.runtime.ir.graph import Graph, Node, Tree
from neuronscope.runtime.ops.attention import ATTENTION_OPS
from neuronscope.runtime.ops.recurrent import RECURRENT_OPS
from neuronscope.traces.errors import InputError

MAX_ROUNDING_ERROR = 0.02
"""Relative. Even in BF16, a smaller batch changes a result by less."""


def leading_lengths(tensors: list[torch.Tensor], tree: Tree) -> tuple[int, ...]:
    """Of the first input that has a batch axis. A lone vector is one sample."""
    named = zip(tensors, tree.tensor_paths(), strict=True)
    return next(
        (tuple(tensor.shape[:2]) for tensor, path in named if tensor.dim() > 1 and not is_cache_path(path)), (1, 1)
    )


def _steps_and_samples(node: Node) -> tuple[int, ...] | None:
    if node.op in ATTENTION_OPS and len(node["query"].shape) == 4:
        return node["query"].shape[2], node["query"].shape[0]
    if node.op in (*RECURRENT_OPS, "aten.mkldnn_rnn_layer") and node.get("input"):
        is_batch_first = node.op in RECURRENT_OPS and node["batch_first"]
        return tuple(node["input"].shape[1::-1] if is_batch_first else node["input"].shape[:2])
    return None


def batch_of(lengths: tuple[int, ...], graph: Graph) -> int:
    """The leading length, unless the model's first sequence layer shows that its input has time first."""
    layer = next(filter(None, map(_steps_and_samples, graph.nodes)), None)
    return lengths[1] if layer == lengths else lengths[0]


def check_divisible(graph: Graph, last: list[torch.Tensor], whole: list[torch.Tensor], size: int) -> None:
    """The last microbatch alone must give what it gave as part of the whole batch."""
    is_random = any("random" in node.traits for node in graph.nodes)
    for path, part, full in zip(graph.output_tree.tensor_paths(), last, whole, strict=True):
        expected = full[-size:] if full.dim() and not (is_cache_path(path) and full.shape == part.shape) else full
        if expected.shape == part.shape:
            given, wanted = (tensor.to(torch.complex64).nan_to_num(0, 0, 0) for tensor in (part, expected))
            if is_random or (given - wanted).norm() <= MAX_ROUNDING_ERROR * wanted.norm():
                continue
        raise InputError(
            f"{graph.name} mixes values along its inputs' first axis, so microbatches would change its outputs. "
            "Make that axis the batch, or use one microbatch."
        )
