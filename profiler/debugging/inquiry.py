"""The whole of `debug`: compare, look for faults, and try sparing the worst modules."""

import copy
import glob
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from neuronscope.profiler.advice.trials import with_findings
from neuronscope.profiler.analysis.debugging import modules_to_spare
from neuronscope.profiler.debugging.drift import compare
from neuronscope.profiler.debugging.faults import find_faults
from neuronscope.profiler.debugging.walk import ROUNDING_OPS, Walk
from neuronscope.profiler.running.estimate import compile_program, record_of
from neuronscope.profiler.running.fit import estimate_fitting
from neuronscope.profiler.running.loading import Job
from neuronscope.profiler.running.precision import output_error
from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.executor.tensors import is_finite
from neuronscope.runtime.frontends.models.factory import in_dtype
from neuronscope.runtime.frontends.models.frameworks import as_pytorch
from neuronscope.runtime.frontends.models.loader import Progress, with_unrounded
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.pytorch.call import capture, split_example
from neuronscope.runtime.ir.graph import Graph, Node, Tree, flat_view, new_view
from neuronscope.runtime.ir.patterns import check_patterns, matcher
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.combine import combine
from neuronscope.traces.debugging import Debugging, KeepTrial, OutputError
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Trace
from neuronscope.traces.settings.declaration import as_flags, split_patterns
from neuronscope.traces.settings.dtypes import LARGEST
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import NS_PER_S, plural

MOST_SPARED = 4
"""The trials double their modules up to this, or with a tolerance, until that is met."""


class Dump:
    """Collects the results of the operators that a pattern chooses, by module and operator."""

    def __init__(self, patterns: str | None, graph: Graph) -> None:
        self._is_chosen = matcher(patterns)
        self._counts: Counter[str] = Counter()
        self.tensors: dict[str, torch.Tensor] = {}
        self._norms = {
            node.output.buffer: node.module for node in graph.prelude if node.op == "neuronscope.fold_norm_bias"
        }
        for node in graph.prelude:
            if node.op in ROUNDING_OPS and node["self"].buffer in self._norms:
                self._norms[node.output.buffer] = self._norms[node["self"].buffer]
        check_patterns(
            "--dump",
            patterns,
            {name for node in graph.nodes if node.op not in ROUNDING_OPS for name in self._names(node)},
        )

    def _names(self, node: Node) -> list[str]:
        """A layer into which a batch norm was folded gives the norm's result, and has both names."""
        norms = [f"{self._norms[view.buffer]}.batch_norm" for view in node.operands if view.buffer in self._norms]
        return [f"{node.module}.{node.op.partition('.')[2]}".lstrip("."), *norms]

    def take(self, node: Node, results: Tensors) -> None:
        names = self._names(node)
        for tensor in results if any(map(self._is_chosen, names)) else ():
            name = "+".join(names)
            self._counts[name] += 1
            key = name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"
            self.tensors[key] = tensor.clone(memory_format=torch.contiguous_format)


def _numeric_graph(graph: Graph, options: Options) -> Graph:
    """Unsharded, and on the path that was captured whatever the guards say."""
    is_training = graph.workload.phase == "train"
    whole = replace(options, tp=1, pp=1, dp=1, grad_accum=1, optimizer="none" if is_training else None)
    graph = drop_dead_code(compile_program(graph, whole).graph, on_device=True)
    return _returning_gradients(graph) if is_training else graph


def _returning_gradients(graph: Graph) -> Graph:
    """As one vector, since a gradient that is nearly zero has no meaningful relative error of its own."""
    buffers = list(graph.buffers)
    named = sorted((item.name, at) for at, item in enumerate(buffers) if item.purpose == "gradients")
    parts = tuple(flat_view(buffers, at) for _, at in named)
    joined = new_view(buffers, (sum(part.elements for part in parts),), "fp32")
    node = Node("aten.cat", {"tensors": parts}, (joined,), module="(gradients)")
    tree = Tree("tuple", (Tree("tensor"),) * (len(graph.outputs) + 1))
    return replace(
        graph, buffers=tuple(buffers), nodes=(*graph.nodes, node), outputs=(*graph.outputs, joined), output_tree=tree
    )


def _error(graph: Graph, outputs: Tensors, reference: Tensors) -> OutputError:
    return (
        output_error(graph, outputs, reference)
        if all(map(is_finite, outputs))
        else OutputError(relative_error=None, cosine=None)
    )


def _keep_trials(job: Job, found: Debugging, reference: Tensors, progress: Progress) -> Iterator[KeepTrial]:
    graph, values, options = job.captured.graph, job.captured.values, job.options
    assert values is not None
    if not (options.rounds or graph.narrowed_to):
        return
    ranked = [found.cause.module] if found.cause else list(modules_to_spare(found.drift)["module"])
    if found.cause and found.cause.kind not in ("overflow", "weight"):
        return
    is_kept = matcher(options.keep)
    ranked, count = [module for module in ranked if module and not is_kept(module)], 1
    while ranked:
        modules = ranked[:count]
        progress(f"Trying --keep with {plural(len(modules), 'module')}")
        patterns = [re.sub(r"[\s,]", "?", glob.escape(module)) for module in modules]
        kept = parse_options({"keep": [*split_patterns(options.keep), *patterns]}, options)
        trial = _numeric_graph(graph, kept)
        error = _error(trial, Walk(trial, values, job.captured.example).finish(), reference)
        latency_s = record_of(compile_program(graph, kept)).latency_ns / NS_PER_S
        change = " ".join(as_flags({"keep": pattern}) for pattern in patterns)
        yield KeepTrial(modules=tuple(modules), change=change, error=error, latency_s=latency_s)
        is_enough = count >= MOST_SPARED if found.tolerance is None else found.accepts(error)
        if is_enough or count >= len(ranked):
            return
        count *= 2


def _numerics(
    job: Job, tolerance: float | None, dump: str | None, progress: Progress
) -> tuple[Debugging, dict[str, torch.Tensor]]:
    captured, options = job.captured, job.options
    assert captured.values is not None
    graph = _numeric_graph(captured.graph, options)
    dumped = Dump(dump, graph)
    progress("Running beside the reference")
    unrounded = captured.unrounded_example or captured.example
    compared = compare(graph, captured.values, captured.example, unrounded, dumped.take)
    progress("Looking for NaN and Inf")
    faults = find_faults(graph, captured.values, captured.example, device_for(options))
    notes = [Note("Values were checked unsharded, so the order of the sums differs from the ranks'.")] * (
        options.tp > 1
    )
    if graph.workload.phase == "train":
        notes.append(
            Note("The outputs are the loss and the gradients. The optimizer, which FP16 can break too, is not checked.")
        )
    notes += dict.fromkeys(
        Note.warning(
            f"rounding changes the shape of {node.op} at {node.source}. It was cut or padded to the captured one."
        )
        for node in compared.resized
    )
    if faults.cause and not all(map(is_finite, compared.reference)):
        notes.append(Note("The FP32 reference fails too, so a wider type will not help."))
    elif faults.cause and faults.cause.limit < LARGEST["bf16"]:
        flag = "--auto-cast-type" if options.auto_cast != "none" else "--dtype"
        notes.append(Note(f"The FP32 reference is finite. BF16 has its range: try {flag} bf16."))
    if compared.drift and not (options.rounds or graph.narrowed_to or options.kv_dtype or faults.cause):
        notes.append(
            Note("The model is in 16 bits itself. Name its type with --dtype to let --keep run modules in FP32.")
        )
    error = _error(graph, compared.outputs, compared.reference)
    found = Debugging(
        error=error, tolerance=tolerance, drift=tuple(compared.drift), notes=tuple(notes), **faults._asdict()
    )
    return replace(found, keep_trials=tuple(_keep_trials(job, found, compared.reference, progress))), dumped.tensors


def investigate(
    job: Job, progress: Progress, *, tolerance: float | None, dump: str | None, advice: bool, command: str | None = None
) -> tuple[Trace, dict[str, torch.Tensor]]:
    """Also gives the tensors that `dump` chose."""
    graph = job.captured.graph
    if graph.microbatches > 1:
        raise InputError(
            "debug checks a whole batch, whose values microbatches do not change. Leave out --microbatches."
        )
    progress("Compiling and emulating")
    program, trace = estimate_fitting(graph, job.options)
    tensors: dict[str, torch.Tensor] = {}
    if job.captured.values is None:
        reason = f"This run is shape-only{f', because {job.why_shape_only}' * bool(job.why_shape_only)}"
        if tolerance is not None or dump:
            raise InputError(f"{reason}, and {'--dump' if dump else '--tolerance'} needs values. Run it with weights.")
        found = Debugging(notes=(Note(f"{reason}, so no value was checked."),))
    else:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            found, tensors = _numerics(job, tolerance, dump, progress)
    if advice:
        progress("Trying changes that might help")
        trace = with_findings(graph, program, trace, job.recapture)
    trace = combine([trace], [0], command)
    return Trace(replace(trace.manifest, debugging=found), trace.tables), tensors


def job_for(model: Any, example_inputs: Any, dtype: str | None, options: Options) -> Job:
    """For the Python API. The caller's model is left in its own type."""
    original = model
    request, (model, example_inputs, _) = Request(dtype=dtype), as_pytorch(model, example_inputs)
    narrowed, example, unrounded = in_dtype(
        copy.deepcopy(model) if dtype and model is original else model, example_inputs, request.dtype
    )
    captured = capture(narrowed, *split_example(example))
    graph = replace(captured.graph, narrowed_to=request.narrow_dtype)
    return Job(with_unrounded(replace(captured, graph=graph), unrounded, "*"), options)
