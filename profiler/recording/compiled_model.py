"""A compiled model that can be called like the original."""

import threading
import warnings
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
from neuronscope.runtime.compiler.sampling import logits_position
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
"""This many value-dependent paths through a model stay compiled at once."""


class CompiledPath(Advised):
    """One path through the model's Python code."""

    def __init__(self, captured: Captured, options: Options, *, by_rows: bool = False) -> None:
        self.captured = replace(captured, eager_outputs=None)
        program, trace = estimate_fitting(captured.graph, options)
        super().__init__(captured.graph, program, trace)
        self._interpreter: Interpreter | None = None
        if captured.values is not None:
            self._interpreter = Interpreter(program.executable(), captured.values, options.ranks, by_rows=by_rows)

    @property
    def chooses_tokens(self) -> bool:
        """Whether the program returns token ids where the model returns logits."""
        return self.program.options.sampling == "device"

    def with_tokens_chosen(self, eager_outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return eager PyTorch's outputs in the form that the program gives its own."""
        outputs = list(eager_outputs)
        if self.chooses_tokens:
            position = logits_position(self.graph)
            outputs[position] = outputs[position].argmax(-1)
        return outputs

    def run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Execute one call. Without weights, the outputs are meta tensors."""
        graph = self.program.graph if self.chooses_tokens else self.graph
        if self._interpreter is None:
            outputs = [torch.empty(view.shape, dtype=TORCH_DTYPES[view.dtype], device="meta") for view in graph.outputs]
            return run_in_microbatches(graph, lambda _: outputs, inputs)
        with without_modes():
            return run_in_microbatches(graph, self._interpreter.run, inputs)


def _can_start_over(graph: Graph) -> bool:
    """A call can be tried again only if it has changed nothing by the time a guard fails."""
    return all(graph.buffers[buffer].kind == "activation" for buffer in mutated_buffers(graph.nodes))


class CompiledModel:
    """What `trace` and `load_program` return. Call it with inputs of the example's shapes."""

    def __init__(self, captured: Captured, options: Options, model: Callable[..., Any] | None = None) -> None:
        self._options = options
        self._model = model
        self._first = CompiledPath(captured, options)
        self._paths = [self._first]
        self._identity = next(_identities)
        self._capturing = threading.Lock()

    def __repr__(self) -> str:
        graph = self._first.graph
        inputs = ", ".join(str(view) for view in graph.inputs)
        return f"<CompiledModel {graph.name}({inputs}) for {self._first.program.device.name}>"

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
        live = publisher()
        path = self._first
        # Before each stage, `outcome` is set to how the call counts if that stage fails.
        outcome = "incorrect_input"
        with live.ledger, not_recording():
            try:
                inputs = self._checked_inputs(args, kwargs)
                outcome = "completed_with_err"
                path, outputs = self._run(inputs, args, kwargs)
                outcome = outcome_of(outputs)
            finally:
                live.note(path, self._identity, outcome)
        recorded = self._recorded_as(path)
        for session in active_sessions:
            session.record(recorded, lambda: recorded)
        graph = path.program.graph if path.chooses_tokens else path.graph
        return trees.rebuild(graph.output_tree, iter(outputs), path.captured.live)

    def _recorded_as(self, path: CompiledPath) -> Advised:
        """Return the program that a call along this path is an execution of."""
        return path

    def _checked_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """Return a call's tensors in the graph's order, once they are known to match the example's."""
        graph = self._first.graph
        tensors, tree = trees.flatten(_arguments_by_name(graph, args, kwargs), {})
        if difference := trees.first_difference(graph.input_tree, tree):
            raise InputError(f"{graph.name} was compiled with {difference}. Trace it again for this call.")
        names = tree.tensor_paths()
        for name, view, shape, tensor in zip(names, graph.inputs, graph.call_shapes, tensors, strict=True):
            if tensor.shape != shape or tensor.dtype != TORCH_DTYPES[view.dtype]:
                raise InputError(
                    f"{graph.name} was compiled for '{name}' of shape {list(shape)} in {view.dtype}, "
                    f"but this call has shape {list(tensor.shape)} in {dtype_name(tensor.dtype)}. "
                    "Pad or cast the input, or trace again with it."
                )
        return tensors

    def _run(
        self, inputs: list[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[CompiledPath, list[torch.Tensor]]:
        """Execute the first path whose guards hold. If none does, compile the path that this call takes."""
        for path in self._paths:
            try:
                return path, path.run(inputs)
            except GuardError as error:
                if self._model is None or not _can_start_over(path.graph):
                    raise GuardError(f"{error} Compile the model again with inputs like these.") from None
        path, eager_outputs = self._add_path(args, kwargs)
        try:
            return path, path.run(inputs)
        except GuardError as error:
            if eager_outputs is None or path.graph.microbatches > 1 or not _can_start_over(path.graph):
                raise
            # The path was captured from these very inputs, so only the program's own arithmetic can have differed.
            message = f"{error} Rounding or randomness has changed it, so the result is eager PyTorch's."
            warnings.warn(message, stacklevel=3)
            return path, path.with_tokens_chosen(eager_outputs)

    def _add_path(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[CompiledPath, list[torch.Tensor] | None]:
        """Compile the path that a call takes. Return it, with the outputs that eager PyTorch gave."""
        assert self._model is not None
        first = self._first.graph
        # Every path must list its inputs as the first one does, however this call ordered them.
        ordered = {str(name): kwargs[str(name)] for name in first.input_tree.keys if name in kwargs}
        with self._capturing:
            captured = capture(self._model, args, ordered, microbatches=self._options.microbatches)
            graph = replace(captured.graph, workload=first.workload)
            path = CompiledPath(replace(captured, graph=graph), self._options)
            self._paths = [path, *self._paths[: MAX_PATHS - 1]]
        return path, captured.eager_outputs


def _arguments_by_name(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name a call's arguments, and put them in the graph's order. Any that the graph lacks come last."""
    surplus_names = [f"input{index}" for index in range(len(graph.positional), len(args))]
    given = dict(zip([*graph.positional, *surplus_names], args, strict=False)) | kwargs
    expected = {str(name): given[str(name)] for name in graph.input_tree.keys if name in given}
    return expected | given
