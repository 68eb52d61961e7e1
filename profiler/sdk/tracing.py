"""`trace`, `bucket_model_trace` and `analyze`, with the signatures of AWS's `torch_neuronx`."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from msgspec.structs import replace

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.live.publisher import publisher
from neuronscope.profiler.running.estimate import estimate
from neuronscope.profiler.running.fit import estimate_fitting
from neuronscope.profiler.sdk.capturing import Aliases, capture_for_any_values
from neuronscope.profiler.sdk.compiler_flags import read_compiler_flags, skipped_settings
from neuronscope.profiler.sdk.process import sdk_process
from neuronscope.profiler.sdk.stored import Bucket, Description
from neuronscope.profiler.sdk.traced_module import make_traced_module
from neuronscope.profiler.sdk.weights import WeightCopies
from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.frontends.pytorch.call import Captured, Model
from neuronscope.runtime.frontends.pytorch.recorder import not_recording
from neuronscope.runtime.ir.graph import Graph, Tree, plain_name
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Trace
from neuronscope.traces.units import NS_PER_S, format_seconds

CompilerArgs = str | Sequence[str] | None


class PartitionerConfig:
    """Lets the operators that AWS's compiler refuses fall back to the host, with those of `ops_to_partition`."""

    def __init__(self, *, ops_to_partition: Iterable[str] | None = None, **choices: Any) -> None:
        self.ops_to_partition = set(ops_to_partition or ())
        self.choices = choices


@dataclass
class BucketModelConfig:
    """How a module with several shapes chooses one for a call."""

    bucket_kernel: Callable[..., Any] | None = None
    bucket_kernel_constant_args: Sequence[Any] | None = None
    shared_state_buffer: Any = None
    shared_state_buffer_preprocessor: Any = None
    func_kwargs: Sequence[dict[str, Any]] | None = None


def trace(
    func: Model,
    example_inputs: Any,
    *,
    input_output_aliases: Aliases | None = None,
    compiler_workdir: Any = None,
    compiler_args: CompilerArgs = None,
    partitioner_config: PartitionerConfig | None = None,
    inline_weights_to_neff: bool = True,
    cpu_backend: bool = False,
    **others: Any,
) -> Any:
    """Compile a model for the shapes of its example."""
    _make_workdir(compiler_workdir)
    compilation = _Compilation(compiler_args, partitioner_config, others)
    compilation.add(func, example_inputs, input_output_aliases or {})
    return compilation.module(has_inlined_weights=inline_weights_to_neff)


def bucket_model_trace(
    func: Callable[..., Any],
    example_inputs: Sequence[Any],
    bucket_config: BucketModelConfig | None = None,
    compiler_workdir: Any = None,
    compiler_args: CompilerArgs = None,
    *,
    partitioner_config: PartitionerConfig | None = None,
    inline_weights_to_neff: bool = False,
    **others: Any,
) -> Any:
    """Compile a model for each of several examples. `func` is the model, or returns it with its aliases."""
    _make_workdir(compiler_workdir)
    config = bucket_config or BucketModelConfig()
    if config.shared_state_buffer is not None or config.shared_state_buffer_preprocessor is not None:
        raise InputError(
            "A shared_state_buffer is not emulated. Buckets share the state that their aliases name, where it has one "
            "shape. To time decoding in buckets, use `neuron-profile plan`."
        )
    if not isinstance(example_inputs, list | tuple) or not example_inputs:
        raise InputError("bucket_model_trace takes a list with the example inputs of each bucket.")
    if config.func_kwargs and len(config.func_kwargs) != len(example_inputs):
        raise InputError(f"func_kwargs must have an entry for each of the {len(example_inputs)} buckets.")
    compilation = _Compilation(compiler_args, partitioner_config, others)
    model: Model | None = None
    aliases: Aliases = {}
    for number, example in enumerate(example_inputs):
        if model is None or config.func_kwargs:
            model, aliases = _model_from(func, config.func_kwargs[number] if config.func_kwargs else {})
        compilation.add(model, example, aliases)
    return compilation.module(has_inlined_weights=inline_weights_to_neff, config=config)


def _make_workdir(folder: Any) -> None:
    """There are no compiler's files to put in it, but scripts save their models there."""
    if folder:
        Path(folder).mkdir(parents=True, exist_ok=True)


def _can_call(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    if isinstance(function, torch.nn.Module | torch.jit.ScriptFunction):
        return False
    try:
        inspect.signature(function).bind(**kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _model_from(func: Callable[..., Any], kwargs: dict[str, Any]) -> tuple[Model, Any]:
    made = func(**kwargs) if _can_call(func, kwargs) else func
    model, aliases = made if isinstance(made, tuple) else (made, None)
    return model, aliases or {}


def _scripted_kernel(given: Callable[..., Any]) -> Any:
    """AWS takes a function that returns the kernel. The kernel itself will do too."""
    kernel = given() if _can_call(given, {}) else given
    return kernel if isinstance(kernel, torch.jit.ScriptFunction) else torch.jit.script(kernel)


class _Compilation:
    """The buckets of one traced module, as they are captured and checked."""

    def __init__(self, flags: CompilerArgs, partitioner: PartitionerConfig | None, others: dict[str, Any]) -> None:
        self._process = sdk_process()
        self._partitioner = partitioner
        self._asked, self._notes = read_compiler_flags(flags)
        self.options, _ = self._process.options_over(self._process.options, self._asked)
        self._notes += skipped_settings([*others, *(partitioner.choices if partitioner else ())])
        for note in self._notes:
            self._process.say_once(note)
        self._weights = WeightCopies()
        self._buckets: list[Bucket] = []
        self._trees: list[tuple[Tree, Tree]] = []

    def add(self, model: Model, example: Any, aliases: Aliases) -> None:
        with publisher().ledger, not_recording():
            captured = capture_for_any_values(model, example, aliases)
            graph = drop_dead_code(captured.graph)
            if self._partitioner is not None:
                graph = self._on_host(graph, self._partitioner.ops_to_partition)
            _, emulated = estimate_fitting(graph, self.options)
            if self._partitioner is None:
                _check_nothing_is_refused(emulated)
            self._trees.append((graph.input_tree, graph.output_tree))
            if self._trees[-1] != self._trees[0]:
                raise InputError(
                    f"The buckets of {graph.name} differ in more than their shapes. Give them the same arguments."
                )
            self._buckets.append(Bucket(_taking_tensors(graph).noting(*self._notes), self._weights.add(captured)))
            self._add_states(self._buckets[-1], aliases)
        self._report(captured, emulated)

    def _add_states(self, bucket: Bucket, aliases: Aliases) -> None:
        for output in aliases.values():
            view = bucket.graph.outputs[output]
            position = (bucket.weights or {}).get(view.buffer)
            if position is not None and view.elements == bucket.graph.buffers[view.buffer].elements:
                self._weights.make_state(position, view.shape, view.strides)

    def _on_host(self, graph: Graph, ops: set[str]) -> Graph:
        """Leave the operators with these TorchScript names to the host."""
        if absent := sorted(ops - {_torchscript_name(node.op) for node in graph.nodes}):
            names = ", ".join(absent)
            self._process.say_once(
                Note(f"ops_to_partition names {names}, which {graph.name} lacks. `analyze` lists its operators.")
            )
        nodes = [
            replace(node, host_reason="in ops_to_partition") if _torchscript_name(node.op) in ops else node
            for node in graph.nodes
        ]
        return replace(graph, nodes=tuple(nodes))

    def _report(self, captured: Captured, emulated: Trace) -> None:
        (record,) = emulated.manifest.programs
        inputs = ", ".join(str(view) for view in captured.graph.inputs)
        latency = format_seconds(record.latency_ns / NS_PER_S)
        self._process.say(
            f"Compiled {record.name}({inputs}) for {self.options.instance}: an estimated {latency} a call."
        )
        for note in record.notes:
            if note.is_warning:
                self._process.say_once(note)

    def module(self, *, has_inlined_weights: bool, config: BucketModelConfig | None = None) -> Any:
        description = Description(
            buckets=tuple(self._buckets),
            options=self.options,
            asked=self._asked,
            has_inlined_weights=bool(has_inlined_weights),
            compilation=uuid4().hex,
        )
        kernel = None
        constants: Sequence[Any] = ()
        with not_recording():
            if config is not None and config.bucket_kernel is not None:
                kernel, constants = _scripted_kernel(config.bucket_kernel), config.bucket_kernel_constant_args or ()
            return make_traced_module(
                description, self._weights.tensors, self._weights.states, *self._trees[0], kernel, constants
            )


def _taking_tensors(graph: Graph) -> Graph:
    """Return the graph with each input tensor as an argument of its own. The module takes a call's structure apart."""
    paths = tuple(graph.input_tree.tensor_paths())
    return replace(graph, input_tree=Tree("dict", (Tree("tensor"),) * len(paths), paths), positional=paths)


def _check_nothing_is_refused(emulated: Trace) -> None:
    """Fail where AWS documents that its compiler does. A refusal that is only assumed stays a warning."""
    (record,) = emulated.manifest.programs
    if not record.refusal_codes:
        return
    rows = ProgramTables(emulated, 0, 1).support.unsupported.dropna(subset="code").to_dict("records")
    if rows:
        causes = ", ".join(f"{row['op']} at {row['source']} ({row['code']}: {row['reason']})" for row in rows[:5])
        raise InputError(
            f"AWS's compiler refuses {causes}, so {record.name} would not compile. Rewrite that, or pass "
            "partitioner_config=torch_neuronx.PartitionerConfig() to run it on the host."
        )


def analyze(
    func: Model,
    example_inputs: Any,
    compiler_workdir: Any = None,
    additional_ignored_ops: Iterable[str] = (),
    *_: Any,
    compiler_args: CompilerArgs = None,
    **_others: Any,
) -> dict[str, Any]:
    """Count the operators that the device runs, and list those that it cannot."""
    _make_workdir(compiler_workdir)
    options = _Compilation(compiler_args, None, {}).options
    with publisher().ledger, not_recording():
        graph = capture_for_any_values(func, example_inputs, {}).graph
        _program, emulated = estimate(graph, options)
    support = ProgramTables(emulated, 0, 1).support
    ignored = set(additional_ignored_ops)
    supported: Counter[str] = Counter()
    for op, count in support.supported.items():
        if _torchscript_name(op) not in ignored:
            supported[_torchscript_name(op)] += count
    unsupported = []
    for row in support.unsupported.to_dict("records"):
        code = f"{row['code']}: " if row["code"] else ""
        entry = {
            "kind": _torchscript_name(row["op"]),
            "failureAt": "neuronx-cc",
            "call": f"{row['op']} at {row['source']} ({code}{row['reason']})",
        }
        if entry["kind"] not in ignored:
            unsupported += [dict(entry) for _ in range(row["count"])]
    total = supported.total() + len(unsupported)
    # Scripts often call this only for what it prints.
    say = sdk_process().say
    say(f"Analyzed {graph.name} for {options.instance}: {supported.total():,} of {total:,} operators are supported.")
    for call in dict.fromkeys(entry["call"] for entry in unsupported):
        say(f"Not supported: {call}")
    return {
        "torch_neuronx_version": "emulated",
        "neuronx_cc_version": "emulated",
        "support_percentage": f"{supported.total() / total if total else 1:.2%}",
        "supported_operators": dict(supported),
        "unsupported_operators": unsupported,
    }


def _torchscript_name(op: str) -> str:
    return plain_name(op).replace(".", "::", 1)
