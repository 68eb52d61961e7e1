"""How far a program's outputs lie from the reference."""

from collections.abc import Sequence

import torch

from neuronscope.runtime.executor.tensors import as_reals
from neuronscope.runtime.ir.graph import PERSISTENT_KINDS, Graph, View
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.debugging import OutputError


def result_views(graph: Graph) -> list[View]:
    """Return the outputs to compare. Caches count only where the model returns nothing else."""
    results = [view for view in graph.outputs if graph.buffers[view.buffer].kind not in PERSISTENT_KINDS]
    return results or list(graph.outputs)


def _logit_positions(graph: Graph) -> list[int]:
    """Return the positions of the outputs that are named logits, or of a lone unnamed one that a matmul gives."""
    paths = list(graph.output_tree.tensor_paths())
    matmul_results = {node.output.buffer for node in graph.nodes if operator_of(node).takes_weight}
    positions = []
    for position, (path, view) in enumerate(zip(paths, graph.outputs, strict=True)):
        is_logits = "logits" in path or (paths == [""] and view.buffer in matmul_results)
        has_classes = len(view.shape) > 0 and view.shape[-1] > 1
        if is_logits and has_classes and view.elements:
            positions.append(position)
    return positions


def _top1_agreement(graph: Graph, outputs: Sequence[torch.Tensor], reference: Sequence[torch.Tensor]) -> float | None:
    """Return the share of predictions whose most likely class is unchanged, or None where there are no logits."""
    same = [(outputs[at].argmax(-1) == reference[at].argmax(-1)).flatten() for at in _logit_positions(graph)]
    return float(torch.cat(same).double().mean()) if same else None


def output_error(graph: Graph, outputs: Sequence[torch.Tensor], reference: Sequence[torch.Tensor]) -> OutputError:
    """Return the error of the output that differs most from the reference."""
    largest_error = 0.0
    least_cosine = 1.0
    for view in result_views(graph):
        position = graph.outputs.index(view)
        given = as_reals(outputs[position])
        wanted = as_reals(reference[position])
        finite = wanted.isfinite()
        if not finite.all():
            given, wanted = given[finite], wanted[finite]
        if not given.isfinite().all():
            return OutputError(relative_error=None, cosine=None)
        if not given.equal(wanted):
            error = (given - wanted).norm() / wanted.norm().clamp_min(1e-30)
            cosine = (given * wanted).sum() / (given.norm() * wanted.norm()).clamp_min(1e-60)
            largest_error = max(largest_error, float(error))
            least_cosine = min(least_cosine, float(cosine))
    agreement = _top1_agreement(graph, outputs, reference)
    return OutputError(relative_error=largest_error, cosine=least_cosine, top1_agreement=agreement)
