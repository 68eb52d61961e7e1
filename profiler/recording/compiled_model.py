"""A compiled model that can be called like the original."""

import threading
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from msgspec.structs import replace

from neuronscope.profiler.advice.trials import Advised
from neuronscope.profiler.live.outcomes import outcome_of
from neuronscope.profiler.live.publisher import publisher
from neuronscope.profiler.recording.session import active_sessions
from neuronscope.profiler.running.fit import estimate_fitting
from neuronscope.runtime.executor.arguments import TORCH_DTYPES, dtype_name
from neuronscope.runtime.executor.interpreter import Interpreter
from neuronscope.runtime.executor.microbatches import run_in_microbatches
from neuronscope.runtime.fences.pytorch import without_modes
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.call import Captured, capture
from neuronscope.runtime.frontends.pytorch.recorder import current_recording, not_recording
from neuronscope.runtime.frontends.stored.program_file import save_program
from neuronscope.runtime.ir.graph import Graph, mutated_buffers
from neuronscope.traces.errors import GuardError, InputError
from neuronscope.traces.files import PathLike
from neuronscope.traces.settings.options import Options

_identities = count()
MAX_PATHS = 8
"""How many value-dependent paths through a model stay compiled at once."""


class CompiledPath(Advised):
    """One path through the model's Python code."""

    def __init__(self, captured: Captured, options: Options, *, by_rows: bool = False) -> None:
        self.captured = replace(captured, eager_outputs=None)
        super().__init__(captured.graph, *estimate_fitting(captured.graph, options))
        values = captured.values
        self._interpreter = (
            None if values is None else Interpreter(self.program.graph, values, options.tp, by_rows=by_rows)
        )

    def run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        graph = self.graph
        if self._interpreter is None:
            outputs = [torch.empty(view.shape, dtype=TORCH_DTYPES[view.dtype], device="meta") for view in graph.outputs]
            return run_in_microbatches(graph, lambda _: outputs, inputs)
        with without_modes():
            return run_in_microbatches(graph, self._interpreter.run, inputs)


def _can_start_over(graph: Graph) -> bool:
    """A call can be tried again only if it has changed nothing by the time a guard fails."""
    lasting = {graph.buffers[buffer].kind for buffer in mutated_buffers(graph.nodes)} - {"activation"}
    return not lasting


class CompiledModel:
    """What `trace` and `load_program` return. Call it with inputs of the example's shapes."""

    def __init__(self, captured: Captured, options: Options, model: Callable[..., Any] | None = None) -> None:
        self._options, self._model = options, model
        self._first = CompiledPath(captured, options)
        self._paths = [self._first]
        self._identity = next(_identities)
        self._capturing = threading.Lock()

    def __repr__(self) -> str:
        graph = self._first.graph
        return (
            f"<CompiledModel {graph.name}({', '.join(map(str, graph.inputs))}) for {self._first.program.device.name}>"
        )

    def save(self, path: PathLike) -> None:
        """Write a `.nsprog`, which runs without the model's Python code."""
        with not_recording():
            save_program(self._first.captured, self._options, path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = current_recording()
        if outer is not None and not outer.watching:
            raise InputError(
                "A compiled model cannot be part of another that is being traced. Trace the original instead."
            )
        for session in active_sessions:
            session.before_record()
        live, outcome, path = publisher(), "incorrect_input", self._first
        with live.ledger, not_recording():
            try:
                inputs = self._checked_inputs(args, kwargs)
                outcome = "completed_with_err"
                path, outputs = self._run(inputs, args, kwargs)
                outcome = outcome_of(outputs)
            finally:
                live.note(path, self._identity, outcome)
        for session in active_sessions:
            session.record(path, lambda: path)
        return trees.rebuild(path.graph.output_tree, iter(outputs), path.captured.live)

    def _checked_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        graph = self._first.graph
        expected = graph.input_tree.keys
        names = (*graph.positional, *(f"input{index}" for index in range(len(graph.positional), len(args))))
        named = dict(zip(names, args, strict=False)) | kwargs
        ordered = {str(name): named.pop(name) for name in expected if name in named} | named
        tensors, tree = trees.flatten(ordered, {})
        if difference := trees.first_difference(graph.input_tree, tree):
            raise InputError(f"{graph.name} was compiled with {difference}. Trace it again for this call.")
        for name, view, shape, tensor in zip(
            tree.tensor_paths(), graph.inputs, graph.call_shapes, tensors, strict=True
        ):
            if tensor.shape != shape or tensor.dtype != TORCH_DTYPES[view.dtype]:
                raise InputError(
                    f"{graph.name} was compiled for '{name}' of shape {list(shape)} in {view.dtype}, but this "
                    "call has "
                    f"shape {list(tensor.shape)} in {dtype_name(tensor.dtype)}. Pad or cast the input, or trace again "
                    "with it."
                )
        return tensors

    def _run(
        self, inputs: list[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[CompiledPath, list[torch.Tensor]]:
        for path in self._paths:
            try:
                return path, path.run(inputs)
            except GuardError as error:
                if self._model is None or not _can_start_over(path.graph):
                    raise GuardError(f"{error} Compile the model again with inputs like these.") from None
        assert self._model is not None
        with self._capturing:
            captured = capture(
                self._model, *self._in_first_order(args, kwargs), microbatches=self._options.microbatches
            )
            workload = self._first.graph.workload
            path = CompiledPath(replace(captured, graph=replace(captured.graph, workload=workload)), self._options)
            self._paths = [path, *self._paths[: MAX_PATHS - 1]]
        return path, path.run(inputs)

    def _in_first_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Every path must list its inputs as the first one does, however this call named them."""
        order = self._first.graph.input_tree.keys
        return args, {str(name): kwargs[str(name)] for name in order if name in kwargs}
