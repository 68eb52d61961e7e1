"""Capture a training step, and execute it for its gradients."""

from msgspec.structs import replace

from neuronscope.profiler.running.estimate import compile_program
from neuronscope.runtime.compiler.training.loss import with_loss
from neuronscope.runtime.executor.interpreter import Interpreter
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.ir.graph import View, dense_strides
from neuronscope.runtime.options import parse_options
from neuronscope.traces.settings.options import Options
from neuronscope.traces.settings.workload import Workload


def step_of(model, *inputs, shape_only=False, **kwargs):
    captured = capture(model, inputs, kwargs, trains=True, shape_only=shape_only)
    workload = Workload("train", captured.graph.workload.batch)
    return replace(captured, graph=with_loss(replace(captured.graph, workload=workload)))


def executed_gradients(captured, keeps_slices=False, **options):
    """Return, by name, the gradients that every rank holds whole, and on request the first rank's slices too."""
    parsed = parse_options(options, Options(instance="inf2.24xlarge", optimizer="none"))
    graph = compile_program(captured.graph, parsed).graph
    sizes = {item.name: item.elements for item in captured.graph.buffers}
    chosen = {
        item.name: (at, item)
        for at, item in enumerate(graph.buffers)
        if item.purpose == "gradients" and (keeps_slices or item.elements == sizes[item.name])
    }
    outputs = tuple(
        View(at, (item.elements,), dense_strides((item.elements,)), item.dtype) for at, item in chosen.values()
    )
    results = Interpreter(replace(graph, outputs=outputs), captured.values, parsed.tp).run(
        [item.clone() for item in captured.example]
    )
    return dict(zip(chosen, results, strict=True))
