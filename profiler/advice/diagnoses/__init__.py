"""One function for each kind of problem. Each yields its evidence, with the changes that might help."""

from collections.abc import Callable, Iterator

from neuronscope.profiler.advice.diagnoses import host, kernels, memory, parallelism, precision, target, training
from neuronscope.profiler.advice.subject import Diagnosis, Subject

DIAGNOSES: tuple[Callable[[Subject], Iterator[Diagnosis]], ...] = (
    target.missed_target,
    host.host_fallback,
    precision.fp32_matmuls,
    precision.tf32_matmuls,
    precision.missing_bf16,
    memory.weight_streaming,
    memory.cache_streaming,
    precision.bf16_matmuls,
    parallelism.idle_cores,
    memory.spills,
    kernels.materialized_attention,
    kernels.tile_padding,
    parallelism.collectives,
    parallelism.expert_layout,
    training.weight_updates,
    training.replicated_optimizer,
    training.sharded_weights,
    training.recomputation,
    training.replicated_tokens,
    training.bubbles,
    parallelism.unbalanced_stages,
    parallelism.pipeline_bubbles,
    host.launch_overhead,
    host.logits_copy,
    host.host_copies,
    kernels.disabled_optimizations,
)
"""Findings with the same gain are listed in this order."""
