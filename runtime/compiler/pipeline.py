"""From a captured graph to a program for one device."""

from neuronscope.runtime.compiler.attention import materialize_attention
from neuronscope.runtime.compiler.batch_norm import fold_batch_norms
from neuronscope.runtime.compiler.cast import cast
from neuronscope.runtime.compiler.constants import fold_constants
from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.fuse import count_work, fuse
from neuronscope.runtime.compiler.memory import plan_memory
from neuronscope.runtime.compiler.weights import stored_parameters
from neuronscope.runtime.costs import model_flops
from neuronscope.runtime.graph import Graph
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.options import Options
from neuronscope.runtime.program import Program, Stage


def compile_graph(graph: Graph, options: Options, device: Device) -> Program:
    graph = fold_constants(fold_batch_norms(fold_constants(drop_dead_code(graph))))
    flops = model_flops(drop_dead_code(graph, keep_checks=False))
    if options.attention == "materialized":
        graph = materialize_attention(graph)
    graph = cast(graph, options.auto_cast, options.auto_cast_type, device.fp8_e4m3_largest)
    graph = drop_dead_code(fold_constants(graph))

    on_device = drop_dead_code(graph, keep_checks=False)
    kernels = fuse(count_work(on_device.nodes, graph.buffers), enabled=options.fusion)
    plan = plan_memory(graph, kernels, device.sbuf_bytes, leaving={view.buffer for view in graph.outputs})
    sizes, idle = stored_parameters(on_device)
    return Program(
        graph=graph,
        options=options,
        device=device,
        stages=(Stage(kernels, plan),),
        model_flops=flops,
        parameters=sum(graph.buffers[buffer].elements for buffer in sizes),
        weight_bytes=sum(sizes.values()),
        idle_weight_bytes=sum(sizes[buffer] for buffer in idle),
    )
