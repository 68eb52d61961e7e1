"""Capture a training step, and execute it for its gradients."""

from collections import defaultdict

import torch
from msgspec.structs import replace

from neuronscope.profiler.running.estimate import compile_program
from neuronscope.runtime.compiler.training.loss import with_loss
from neuronscope.runtime.executor.interpreter import Interpreter
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.ir.graph import flat_view
from neuronscope.runtime.options import parse_options
from neuronscope.traces.settings.options import Options
from neuronscope.traces.settings.workload import Workload


def step_of(model, *inputs, shape_only=False, **kwargs):
    captured = capture(model, inputs, kwargs, trains=True, shape_only=shape_only)
    workload = Workload("train", captured.graph.workload.batch)
    return replace(captured, graph=with_loss(replace(captured.graph, workload=workload)))


def executed(captured, steps=1, **options):
    """Return the loss of each of some steps, and the first rank's gradients of the last by name.

    With --zero 3, a gradient is the replicas' shares joined. A tied weight has the gradient of its first copy.
    """
    parsed = parse_options(options, Options(instance="inf2.24xlarge", optimizer="none"))
    graph = compile_program(captured.graph, parsed).executable()
    gradients = [at for at, item in enumerate(graph.buffers) if item.purpose == "gradients"]
    outputs = (graph.outputs[0], *(flat_view(graph.buffers, at) for at in gradients))
    interpreter = Interpreter(replace(graph, outputs=outputs), captured.values, parsed.ranks)
    losses = []
    for _ in range(steps):
        loss, *results = interpreter.run([item.clone() for item in captured.example])
        losses.append(float(loss))
    parts = defaultdict(list)
    for at, result in zip(gradients, results, strict=True):
        parts[graph.buffers[at].name].append(result)
    sizes = {item.name: item.elements for item in captured.graph.buffers}
    return losses, {name: torch.cat(found)[: sizes[name]] for name, found in parts.items()}


def executed_gradients(captured, keeps_slices=False, **options):
    """Return, by name, the gradients that every rank holds whole, and on request the first rank's slices too."""
    sizes = {item.name: item.elements for item in captured.graph.buffers}
    _, gradients = executed(captured, **options)
    return {name: found for name, found in gradients.items() if keeps_slices or len(found) == sizes[name]}
