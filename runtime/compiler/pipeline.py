"""From a captured graph to a program for one device."""

from msgspec.structs import replace

from neuronscope.runtime.compiler.attention import materialize_attention
from neuronscope.runtime.compiler.batch_norm import fold_batch_norms
from neuronscope.runtime.compiler.cast import cast, spare
from neuronscope.runtime.compiler.constants import fold_constants
from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.fallback import place_on_host
from neuronscope.runtime.compiler.fuse import Kernel, count_work, fuse
from neuronscope.runtime.compiler.memory import plan_memory
from neuronscope.runtime.compiler.partition import partition
from neuronscope.runtime.compiler.program import Program, Stage
from neuronscope.runtime.compiler.quantize import narrow_caches, quantize_activations, quantize_weights
from neuronscope.runtime.compiler.shard.rewrite import shard
from neuronscope.runtime.compiler.target import Target
from neuronscope.runtime.compiler.training.backward import differentiate
from neuronscope.runtime.compiler.training.update import with_update
from neuronscope.runtime.compiler.weights import stored_parameters
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ops import model_flops, operator_of
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.options import Options


def compile_graph(graph: Graph, options: Options, core: Target) -> Program:
    device = core.device
    if options.microbatches != graph.microbatches:
        raise InputError(
            f"{graph.name} was compiled with --microbatches {graph.microbatches}. Compile it again to change that."
        )
    is_training = graph.workload.phase == "train"
    _check_training(options, is_training=is_training)
    if graph.narrowed_to and options.keep and not options.rounds:
        graph = spare(graph, options.keep)
    graph = fold_constants(fold_batch_norms(fold_constants(drop_dead_code(graph))))
    whole = with_update(*differentiate(graph), Options(optimizer="none")) if is_training else graph
    flops = model_flops(drop_dead_code(whole, on_device=True))
    graph = shard(quantize_weights(graph, options.quantize, options.keep, device), options.tp)
    if options.kv_dtype:
        graph = narrow_caches(graph, options.kv_dtype, device)
    if options.attention == "materialized":
        graph = materialize_attention(graph)
    graph = drop_dead_code(fold_constants(_cast(fold_constants(graph), options, core)))

    if options.quantize_activations and options.quantize != "none":
        graph = quantize_activations(graph, options.quantize, device)
    elif options.quantize_activations:
        graph = graph.noting(Note.warning("--quantize-activations has no effect without --quantize."))
    if is_training:
        graph = drop_dead_code(with_update(*differentiate(graph), options))
    graph = place_on_host(graph, core)
    on_device = drop_dead_code(graph, on_device=True)
    kernels = fuse(count_work(on_device.nodes, graph.buffers), enabled=options.fusion)
    sizes, idle = stored_parameters(on_device)
    return Program(
        graph=graph,
        options=options,
        device=device,
        stages=_stages(graph, kernels, options, core),
        model_flops=flops,
        parameters=sum(graph.buffers[buffer].elements for buffer in sizes),
        weight_bytes=sum(sizes.values()),
        idle_weight_bytes=sum(sizes[buffer] for buffer in idle),
    )


def _check_training(options: Options, *, is_training: bool) -> None:
    if not is_training:
        if options.optimizer or options.grad_accum > 1:
            raise InputError("--optimizer and --grad-accum are for a training step. Add --phase train.")
        return
    refused = {
        "--pp": options.pp > 1,
        "--microbatches": options.microbatches > 1,
        "--quantize": options.quantize != "none",
        "--auto-cast-type fp8_e4m3": options.auto_cast != "none" and options.auto_cast_type == "fp8_e4m3",
    }
    for flag in filter(refused.get, refused):
        raise InputError(f"{flag} is not modelled in training. Leave it out; --tp, --dp and --grad-accum are.")


def _cast(graph: Graph, options: Options, core: Target) -> Graph:
    device = core.device
    dtype, mode = options.auto_cast_type, options.auto_cast
    if mode != "none":
        core.check_cast_type(dtype)
    elif device.fallback_dtype and "fp32" not in device.matmul_flops_per_s:
        narrowed = cast(graph, "all", device.fallback_dtype, None)
        note = Note(
            f"{device.chip} has no FP32 matmul, so FP32 operators run in BF16, as its compiler does by default."
        )
        return narrowed if narrowed.buffers == graph.buffers else narrowed.noting(note)
    return cast(graph, mode, dtype, device.fp8_e4m3_largest, options.keep)


def _stages(graph: Graph, kernels: list[Kernel], options: Options, core: Target) -> tuple[Stage, ...]:
    device = core.device
    pins = device.pins_pipeline_weights and options.pp > 1

    def planned(part: list[Kernel], *, pin_weights: bool) -> Stage:
        leaving = {view.buffer for view in graph.outputs}
        return Stage(part, plan_memory(graph, part, device.sbuf_bytes, leaving=leaving, pin_weights=pin_weights))

    if options.pp == 1:
        once = (index for index, kernel in enumerate(kernels) if operator_of(kernel[0].node).is_update)
        return (replace(planned(kernels, pin_weights=False), looped_kernels=next(once, len(kernels))),)
    parts = partition(graph, planned(kernels, pin_weights=False), options, core)
    return tuple(planned(part, pin_weights=pins) for part in parts)
