"""Both sides of a lower precision: what it saves, and how far it moves the outputs."""

from collections.abc import Sequence

import torch

from neuronscope.profiler.running.estimate import compile_program, record_of
from neuronscope.runtime.compiler.shard.axes import PRODUCTS
from neuronscope.runtime.executor.tensors import as_reals
from neuronscope.runtime.ir.graph import PERSISTENT_KINDS, Graph, View
from neuronscope.traces.debugging import OutputError
from neuronscope.traces.schema import Precision
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import NS_PER_S


def result_views(graph: Graph) -> list[View]:
    """Caches count as outputs only where the model returns nothing else."""
    return [view for view in graph.outputs if graph.buffers[view.buffer].kind not in PERSISTENT_KINDS] or [
        *graph.outputs
    ]


def _logits(graph: Graph) -> list[int]:
    """Outputs that are named so, or a lone unnamed one that a linear layer gives."""
    paths = list(graph.output_tree.tensor_paths())
    products = {node.output.buffer for node in graph.nodes if node.op in PRODUCTS}
    return [
        index
        for index, (path, view) in enumerate(zip(paths, graph.outputs, strict=True))
        if ("logits" in path or (paths == [""] and view.buffer in products))
        and view.elements
        and view.shape[-1:] > (1,)
    ]


def output_error(graph: Graph, outputs: Sequence[torch.Tensor], reference: Sequence[torch.Tensor]) -> OutputError:
    """That of the worst output."""
    error, cosine = 0.0, 1.0
    for index in map(graph.outputs.index, result_views(graph)):
        given, wanted = as_reals(outputs[index]), as_reals(reference[index])
        finite = wanted.isfinite()
        if not finite.all():
            given, wanted = given[finite], wanted[finite]
        if not given.isfinite().all():
            return OutputError(relative_error=None, cosine=None)
        if not given.equal(wanted):
            error = max(error, float((given - wanted).norm() / wanted.norm().clamp_min(1e-30)))
            cosine = min(cosine, float((given * wanted).sum() / (given.norm() * wanted.norm()).clamp_min(1e-60)))
    same = [(outputs[index].argmax(-1) == reference[index].argmax(-1)).flatten() for index in _logits(graph)]
    agreement = float(torch.cat(same).double().mean()) if same else None
    return OutputError(relative_error=error, cosine=cosine, top1_agreement=agreement)


def precision_of(graph: Graph, options: Options, error: OutputError | None) -> Precision | None:
    """None where nothing is rounded, and for a mere cast whose error is unknown."""
    full = options.at_full_precision
    if options.quantize == "none" and not options.kv_dtype and (options.auto_cast == "none" or error is None):
        return None
    program = compile_program(graph, full)
    return Precision(
        full_latency_s=record_of(program).latency_ns / NS_PER_S,
        full_weight_bytes=program.weight_bytes,
        full_peak_memory_bytes=program.peak_memory_bytes,
        error=error,
    )
