"""Run the passes that turn a captured graph into a program for one device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from neuronscope.runtime.compiler.attention import materialize_attention
from neuronscope.runtime.compiler.batch_norm import fold_batch_norms
from neuronscope.runtime.compiler.cast import cast, keep_in_fp32
from neuronscope.runtime.compiler.complex_pairs import as_real_pairs
from neuronscope.runtime.compiler.concatenation import join_filled_slices
from neuronscope.runtime.compiler.constants import fold_constants
from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.experts.routing import route_dense_experts
from neuronscope.runtime.compiler.experts.static_shapes import shape_experts
from neuronscope.runtime.compiler.fallback import place_on_host
from neuronscope.runtime.compiler.fuse import Kernel, count_work, fuse
from neuronscope.runtime.compiler.host_reads import place_host_reads
from neuronscope.runtime.compiler.latent_attention import absorb_projections
from neuronscope.runtime.compiler.memory import plan_memory
from neuronscope.runtime.compiler.partition import partition
from neuronscope.runtime.compiler.program import Program, Stage
from neuronscope.runtime.compiler.quantize import narrow_caches, quantize_activations, quantize_weights
from neuronscope.runtime.compiler.remembered import remembered
from neuronscope.runtime.compiler.repeats.copying import parameters_of_all_turns, with_all_turns
from neuronscope.runtime.compiler.repeats.finding import find_repeats
from neuronscope.runtime.compiler.sampling import place_sampling
from neuronscope.runtime.compiler.scans import roll_scans
from neuronscope.runtime.compiler.shard.rewrite import shard
from neuronscope.runtime.compiler.spelling.stand_ins import Recognised, recognise, spell_out
from neuronscope.runtime.compiler.target import Target
from neuronscope.runtime.compiler.training.dependence import backward_model_flops
from neuronscope.runtime.compiler.training.step import lay_out_forward, training_stages, training_step
from neuronscope.runtime.compiler.weights import StoredParameters, stored_parameters
from neuronscope.runtime.compiler.written_weights import settle_written_weights
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Copies, Graph, Node, one_copy
from neuronscope.runtime.ir.patterns import matcher
from neuronscope.runtime.ops import work_of
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.options import Options


class _Lowered(NamedTuple):
    """A program before it is divided into stages and given memory."""

    graph: Graph
    kernels: list[Kernel]
    model_flops: int
    parameters: StoredParameters
    derive_executed: Callable[[], Graph] | None


def compile_graph(graph: Graph, options: Options, core: Target, *, every_layer: bool = False) -> Program:
    """Compile a graph for `core`. Nothing is timed, except to balance the stages of a pipeline.

    `every_layer` compiles repeated layers one by one, which gives the same program more slowly.
    """
    _check_options(graph, options)
    lowered = None if every_layer or _is_training(graph) else _lower_repeats_once(graph, options, core)
    graph, kernels, flops, parameters, derive_executed = lowered or _lower(graph, options, core, one_copy)
    parameter_buffers = [graph.buffers[buffer] for buffer in parameters.size_bytes]
    return Program(
        graph=graph,
        options=options,
        device=core.device,
        stages=_stages(graph, kernels, options, core),
        model_flops=flops,
        parameters=sum(buffer.elements for buffer in parameter_buffers),
        trainable_parameters=sum(buffer.elements for buffer in parameter_buffers if buffer.is_trainable),
        weight_bytes=sum(parameters.size_bytes.values()),
        idle_weight_bytes=_idle_bytes_of_rank(parameters, graph, options),
        spell_out=derive_executed,
    )


def _lower(graph: Graph, options: Options, core: Target, copies: Copies) -> _Lowered:
    graph = _simplify(graph, options)
    flops = _whole_model_flops(graph, copies)
    graph = _apply_options(graph, options, core, copies)
    derive_executed_step = None
    if _is_training(graph):
        forward, tied = lay_out_forward(graph, options)
        timed_forward, spellings = _recognise(forward, place_on_host(forward, core), options)
        graph = timed = _placed_step(timed_forward, tied, options, core)
        if spellings:  # Stand-ins save less for the backward pass, but cannot be executed.
            derive_executed_step = partial(_placed_step, forward, tied, options, core)
    else:
        graph = place_on_host(graph, core)
        timed, spellings = _recognise(graph, graph, options)

    on_device = drop_dead_code(timed, on_device=True)
    kernels = fuse(count_work(on_device.nodes, graph.buffers), graph.buffers, enabled=options.fusion)
    kernels = spell_out(kernels, spellings, graph.buffers)
    return _Lowered(graph, kernels, flops, stored_parameters(on_device), derive_executed_step)


def _lower_repeats_once(graph: Graph, options: Options, core: Target) -> _Lowered | None:
    """Compile a few of the graph's like layers, and copy the rest. Return None if that would not give the same."""
    repeats = find_repeats(graph)
    if repeats is None or (options.keep and repeats.has_module(matcher(options.keep))):
        return None
    short = _lower(repeats.short, options, core, repeats.copies)
    whole = with_all_turns(repeats, short.graph, short.kernels)
    if whole is None:
        return None

    def derive_executed() -> Graph:
        return place_on_host(_apply_options(_simplify(graph, options), options, core, one_copy), core)

    return _Lowered(*whole, short.model_flops, parameters_of_all_turns(repeats, short.parameters), derive_executed)


def _idle_bytes_of_rank(parameters: StoredParameters, graph: Graph, options: Options) -> int:
    """In prefill and decode, idle weights are an encoder's, and its own program has them split among the ranks."""
    idle_bytes = sum(parameters.size_bytes[buffer] for buffer in parameters.idle)
    return idle_bytes // options.ranks if graph.workload.phase in ("prefill", "decode") else idle_bytes


def _is_training(graph: Graph) -> bool:
    return graph.workload.phase == "train"


def _check_options(graph: Graph, options: Options) -> None:
    if options.microbatches != graph.microbatches:
        raise InputError(
            f"{graph.name} was compiled with --microbatches {graph.microbatches}. Compile it again to change that."
        )
    if not _is_training(graph):
        for_training = {
            "--optimizer": options.optimizer is not None,
            "--grad-accum": options.grad_accum > 1,
            "--zero": options.zero > 0,
            "--sequence-parallel": options.sequence_parallel,
            "--recompute": options.recompute is not None,
            "--master-weights": options.master_weights,
        }
        given = [flag for flag, is_given in for_training.items() if is_given]
        if given:
            raise InputError(f"Only a training step takes {' and '.join(given)}. Add --phase train.")
        return
    inference_only = {
        "--sampling": options.sampling is not None,
        "--microbatches": options.microbatches > 1,
        "--quantize": options.quantize != "none",
        "--auto-cast-type fp8_e4m3": options.auto_cast != "none" and options.auto_cast_type == "fp8_e4m3",
    }
    given = [flag for flag, is_given in inference_only.items() if is_given]
    if given:
        hint = " A training pipeline runs over the batches of --grad-accum." if "--microbatches" in given else ""
        raise InputError(f"{' and '.join(given)} is not modelled in training. Leave it out.{hint}")


def _simplify(graph: Graph, options: Options) -> Graph:
    """Run the passes that leave the model's own work as it is."""
    if graph.narrowed_to and options.keep and not options.rounds:
        graph = keep_in_fp32(graph, options.keep)
    return _simplify_as_captured(graph)


@remembered
def _simplify_as_captured(graph: Graph) -> Graph:
    graph = settle_written_weights(join_filled_slices(drop_dead_code(graph)))
    graph = fold_constants(place_host_reads(graph))
    graph = roll_scans(route_dense_experts(as_real_pairs(graph)))
    return fold_constants(fold_batch_norms(graph))


def _whole_model_flops(graph: Graph, copies: Copies) -> int:
    """Count the model's FLOPs before sharding pads or repeats any of them."""
    forward_flops, backward_flops = _model_flops_by_node(graph)
    return sum(flops * copies(node) for node, flops in forward_flops) + backward_flops


@remembered
def _model_flops_by_node(graph: Graph) -> tuple[list[tuple[Node, int]], int]:
    """Return each node with its FLOPs, and the FLOPs of the whole backward pass."""
    on_device = drop_dead_code(absorb_projections(graph), on_device=True)
    forward_flops = [(node, work_of(node).model_flops) for node in on_device.nodes]
    return forward_flops, backward_model_flops(on_device) if _is_training(graph) else 0


def _recognise(graph: Graph, placed: Graph, options: Options) -> Recognised:
    if not options.fusion:
        return Recognised(graph, {})
    return recognise(graph, on_host={position for position, node in enumerate(placed.nodes) if node.host_reason})


def _placed_step(forward: Graph, tied: list[list[int]], options: Options, core: Target) -> Graph:
    """A step is placed as a whole, so that it gets one note of all that falls back."""
    return place_on_host(training_step(forward, tied, options), core)


def _apply_options(graph: Graph, options: Options, core: Target, copies: Copies) -> Graph:
    """Quantize, shard, cast and pad the forward graph."""
    device = core.device
    graph = quantize_weights(graph, options.quantize, options.keep, device)
    graph = absorb_projections(graph)  # It follows quantizing, so that prefill and decode round a weight alike.
    graph = shard(graph, options.ranks, options.ep, copies)
    if not device.supports_tp(options.ranks):
        graph = graph.noting(_unsupported_tp_warning(options, device))
    graph = place_sampling(graph, options.sampling)
    graph = narrow_caches(graph, options.kv_dtype, device)
    if options.attention == "materialized":
        graph = materialize_attention(graph)
    graph = _cast(fold_constants(graph), options, core)
    graph = drop_dead_code(fold_constants(graph))
    if options.quantize_activations:
        graph = quantize_activations(graph, options.quantize, device)
    return shape_experts(graph, copies, is_static=core.needs_static_shapes)


def _unsupported_tp_warning(options: Options, device: Device) -> Note:
    split = f"--tp {options.tp}"
    if options.ep > 1:
        split = f"a layer over the {options.ranks} cores of --tp {options.tp} --ep {options.ep}"
    degrees = ", ".join(str(degree) for degree in device.recommended_tp())
    return Note.warning(
        f"AWS's runtime does not support {split} on {device.name}, so this set-up may not load. It supports {degrees}."
    )


def _cast(graph: Graph, options: Options, core: Target) -> Graph:
    """Apply `--auto-cast`, or without it the cast that a chip with no FP32 matmul needs."""
    device = core.device
    if options.auto_cast != "none":
        core.check_cast_type(options.auto_cast_type)
        return cast(graph, options.auto_cast, options.auto_cast_type, device.fp8_e4m3_largest, options.keep)
    if not device.fallback_dtype or "fp32" in device.matmul_flops_per_s:
        return graph
    narrowed = cast(graph, "all", device.fallback_dtype, None)
    if narrowed.buffers == graph.buffers:
        return narrowed
    return narrowed.noting(
        Note(f"{device.chip} has no FP32 matmul, so FP32 operators run in BF16, as its compiler does by default.")
    )


def _stages(graph: Graph, kernels: list[Kernel], options: Options, core: Target) -> tuple[Stage, ...]:
    device = core.device
    if _is_training(graph):
        return training_stages(graph, kernels, options, device.sbuf_bytes)
    outputs = {view.buffer for view in graph.delivered}

    def planned(part: list[Kernel], *, pin_weights: bool) -> Stage:
        return Stage(part, plan_memory(graph, part, device.sbuf_bytes, leaving=outputs, pin_weights=pin_weights))

    whole = planned(kernels, pin_weights=False)
    if options.pp == 1:
        return (whole,)
    parts = partition(graph, whole, options, core)
    return tuple(planned(part, pin_weights=device.pins_pipeline_weights) for part in parts)
