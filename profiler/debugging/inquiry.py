"""The whole of `debug`: compare, look for faults, and try sparing the worst modules."""

import copy
import glob
import re
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from neuronscope.profiler.advice.trials import with_findings
from neuronscope.profiler.analysis.debugging import modules_to_spare
from neuronscope.profiler.debugging.drift import Comparison, compare
from neuronscope.profiler.debugging.dump import Dump
from neuronscope.profiler.debugging.execution import DebugExecution
from neuronscope.profiler.debugging.faults import find_faults
from neuronscope.profiler.running.estimate import compile_program, record_of
from neuronscope.profiler.running.fit import estimate_fitting
from neuronscope.profiler.running.loading import Job
from neuronscope.profiler.running.output_error import output_error
from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.executor.tensors import all_finite
from neuronscope.runtime.frontends.models.factory import in_dtype
from neuronscope.runtime.frontends.models.frameworks import as_pytorch
from neuronscope.runtime.frontends.models.loader import Progress, with_unrounded
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.pytorch.call import capture, split_example
from neuronscope.runtime.ir.graph import Graph, Node, Tree, flat_view, new_view
from neuronscope.runtime.ir.patterns import matcher
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.combine import combine
from neuronscope.traces.debugging import Debugging, KeepTrial, OutputError, Site
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Trace
from neuronscope.traces.settings.declaration import as_flags, split_patterns
from neuronscope.traces.settings.dtypes import LARGEST
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import NS_PER_S, plural

MOST_SPARED = 4
"""Each trial of `--keep` spares twice as many modules as the last, up to this many.

With a tolerance, the trials go on until it is met instead.
"""


def investigate(
    job: Job, progress: Progress, *, tolerance: float | None, dump: str | None, advice: bool, command: str | None = None
) -> tuple[Trace, dict[str, torch.Tensor]]:
    """Emulate a job and check its values. Return its trace, and the tensors that `dump` chose."""
    graph = job.captured.graph
    if graph.microbatches > 1:
        raise InputError(
            "debug checks a whole batch, whose values microbatches do not change. Leave out --microbatches."
        )
    progress("Compiling and emulating")
    program, trace = estimate_fitting(graph, job.options)
    tensors: dict[str, torch.Tensor] = {}
    if job.captured.values is None:
        found = _without_values(job, tolerance, dump)
    else:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            found, tensors = _examine_values(job, tolerance, dump, progress)
    if advice:
        progress("Trying changes that might help")
        trace = with_findings(graph, program, trace, job.recapture)
    trace = combine([trace], [0], command)
    return Trace(replace(trace.manifest, debugging=found), trace.tables), tensors


def job_for(model: Any, example_inputs: Any, dtype: str | None, options: Options) -> Job:
    """Capture a model that was given to the Python API. The caller's model is left in its own type."""
    request = Request(dtype=dtype)
    pytorch_model, example_inputs, _ = as_pytorch(model, example_inputs)
    if dtype and pytorch_model is model:
        pytorch_model = copy.deepcopy(model)
    narrowed, example, unrounded = in_dtype(pytorch_model, example_inputs, request.dtype)
    captured = capture(narrowed, *split_example(example))
    graph = replace(captured.graph, narrowed_to=request.narrow_dtype)
    return Job(graph, options, with_unrounded(replace(captured, graph=graph), unrounded, "*"))


def _without_values(job: Job, tolerance: float | None, dump: str | None) -> Debugging:
    reason = "This run is shape-only"
    if job.why_shape_only:
        reason += f", because {job.why_shape_only}"
    if tolerance is not None or dump:
        flag = "--dump" if dump else "--tolerance"
        raise InputError(f"{reason}, and {flag} needs values. Run it with weights.")
    return Debugging(notes=(Note(f"{reason}, so no value was checked."),))


def _examine_values(
    job: Job, tolerance: float | None, dump: str | None, progress: Progress
) -> tuple[Debugging, dict[str, torch.Tensor]]:
    captured = job.captured
    assert captured.values is not None
    graph = _graph_to_execute(captured.graph, job.options)
    if not graph.outputs or not (graph.nodes or graph.prelude):
        reason = f"{graph.name} computes no result"
        if tolerance is not None or dump:
            raise InputError(f"{reason}, so there is nothing to compare or to dump. Have it return a tensor.")
        return Debugging(notes=(Note(f"{reason}, so there was nothing to compare."),)), {}
    dumped = Dump(dump, graph)
    progress("Running beside the reference")
    unrounded = captured.unrounded_example or captured.example
    compared = compare(graph, captured.values, captured.example, unrounded, dumped.take)
    progress("Looking for NaN and Inf")
    faults = find_faults(graph, captured.values, captured.example, device_for(job.options))
    found = Debugging(
        error=_error(graph, compared.outputs, compared.reference),
        tolerance=tolerance,
        drift=tuple(compared.drift),
        notes=tuple(_notes(graph, job.options, compared, faults.cause)),
        **faults._asdict(),
    )
    trials = tuple(_keep_trials(job, found, compared.reference, progress))
    return replace(found, keep_trials=trials), dumped.tensors


def _graph_to_execute(graph: Graph, options: Options) -> Graph:
    """Compile a graph unsharded and without guards, so that it always takes the path that was captured."""
    is_training = graph.workload.phase == "train"
    unsharded = replace(options, tp=1, ep=1, pp=1, dp=1, nodes=1, grad_accum=1, zero=0, sequence_parallel=False)
    unsharded = replace(unsharded, optimizer="none" if is_training else None)
    # Logits show an error that the ids chosen from them would hide.
    graph = compile_program(graph, replace(unsharded, sampling=None)).executable()
    if is_training:
        return _returning_gradients(drop_dead_code(graph, on_device=True))
    return drop_dead_code(_returning_reads(graph), on_device=True)


def _returning_reads(graph: Graph) -> Graph:
    """Add what Python reads to a graph's outputs, so that it is compared like any other result."""
    reads = graph.delivered[len(graph.outputs) :]
    if not reads:
        return graph
    tree = Tree("tuple", (graph.output_tree, *(Tree("tensor"),) * len(reads)))
    return replace(graph, outputs=graph.delivered, output_tree=tree)


def _returning_gradients(graph: Graph) -> Graph:
    """Add the gradients to a graph's outputs.

    They are joined into one vector, since a gradient that is nearly zero has no meaningful relative error of its own.
    """
    buffers = list(graph.buffers)
    written = {view.buffer for node in graph.nodes for view in node.written}
    gradients = [index for index in sorted(written) if buffers[index].purpose == "gradients"]
    gradients.sort(key=lambda index: buffers[index].name)
    parts = tuple(flat_view(buffers, index) for index in gradients)
    joined = new_view(buffers, (sum(part.elements for part in parts),), "fp32")
    node = Node("aten.cat", {"tensors": parts}, (joined,), module="(gradients)")
    outputs = (*graph.outputs, joined)
    tree = Tree("tuple", (Tree("tensor"),) * len(outputs))
    return replace(graph, buffers=tuple(buffers), nodes=(*graph.nodes, node), outputs=outputs, output_tree=tree)


def _error(graph: Graph, outputs: Tensors, reference: Tensors) -> OutputError:
    if not all_finite(outputs):
        return OutputError(relative_error=None, cosine=None)
    return output_error(graph, outputs, reference)


def _notes(graph: Graph, options: Options, compared: Comparison, cause: Site | None) -> Iterator[Note]:
    if options.ranks > 1:
        yield Note("Values were checked unsharded, so the order of the sums differs from the ranks'.")
    if graph.workload.phase == "train":
        yield Note(
            "The outputs are the loss and the gradients. The optimizer, which FP16 can break too, is not checked."
        )
    if any(operator_of(node).is_clone and node.host_reason for node in graph.nodes):
        yield Note(
            "What Python or NumPy computes in mid-model keeps its captured values, so no error passes through it."
        )
    # An operator is resized in each attempt, but is reported once.
    for place in dict.fromkeys(f"{node.op} at {node.source}" for node in compared.resized):
        yield Note.warning(f"rounding changes the shape of {place}. It was cut or padded to the captured one.")
    if cause and not all_finite(compared.reference):
        yield Note("The FP32 reference fails too, so a wider type will not help.")
    elif cause and cause.limit < LARGEST["bf16"]:
        flag = "--auto-cast-type" if options.auto_cast != "none" else "--dtype"
        yield Note(f"The FP32 reference is finite. BF16 has its range: try {flag} bf16.")
    is_rounded_by_options = options.rounds or graph.narrowed_to or options.kv_dtype
    if compared.drift and not is_rounded_by_options and not cause:
        yield Note("The model is in 16 bits itself. Name its type with --dtype to let --keep run modules in FP32.")


def _keep_trials(job: Job, found: Debugging, reference: Tensors, progress: Progress) -> Iterator[KeepTrial]:
    """Try `--keep` on more and more of the worst modules."""
    ranked = _modules_worth_keeping(job, found)
    if not ranked:
        return
    count = 1
    while True:
        modules = ranked[:count]
        progress(f"Trying --keep with {plural(len(modules), 'module')}")
        trial = _try_keeping(job, modules, reference)
        yield trial
        is_enough = count >= MOST_SPARED if found.tolerance is None else found.accepts(trial.error)
        if is_enough or count >= len(ranked):
            return
        count *= 2


def _modules_worth_keeping(job: Job, found: Debugging) -> list[str]:
    """Return the modules that sparing from rounding could help, worst first."""
    if not (job.options.rounds or job.captured.graph.narrowed_to):
        return []
    if found.cause is None:
        modules = list(modules_to_spare(found.drift)["module"])
    elif found.cause.kind in ("overflow", "weight"):
        modules = [found.cause.module]
    else:
        return []
    is_kept = matcher(job.options.keep)
    return [module for module in modules if module and not is_kept(module)]


def _try_keeping(job: Job, modules: list[str], reference: Tensors) -> KeepTrial:
    captured = job.captured
    assert captured.values is not None
    # Spaces and commas would split a pattern, so a wildcard stands in for each.
    patterns = [re.sub(r"[\s,]", "?", glob.escape(module)) for module in modules]
    options = parse_options({"keep": [*split_patterns(job.options.keep), *patterns]}, job.options)
    graph = _graph_to_execute(captured.graph, options)
    outputs = DebugExecution(graph, captured.values, captured.example).run()
    return KeepTrial(
        modules=tuple(modules),
        change=" ".join(as_flags({"keep": pattern}) for pattern in patterns),
        error=_error(graph, outputs, reference),
        latency_s=record_of(compile_program(captured.graph, options)).latency_ns / NS_PER_S,
    )
