"""Record plain PyTorch code as it runs, without changing what it computes.

The program is cut into recordings. Each top-level module call is one, and becomes a graph. So is each stretch of
operators between such calls, but a stretch is taken for the host's own work, such as preparing inputs. It is reported
only if it multiplies matrices, or if nothing else was recorded at all.

A backward pass joins all the recordings that led to its loss into one graph, and retracts those already reported.
"""

import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import count
from typing import Any, Protocol

import torch
from msgspec.structs import replace
from torch.optim.optimizer import register_optimizer_step_post_hook

from neuronscope.runtime.fences.pytorch import in_autograd_function, storage_key
from neuronscope.runtime.fences.torchscript import running_as_written
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.batches import batch_of, leading_lengths
from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder
from neuronscope.runtime.frontends.pytorch.call import name_of, positional_names
from neuronscope.runtime.frontends.pytorch.checkpoints import CheckpointCalls
from neuronscope.runtime.frontends.pytorch.function_mode import mark_for_backward
from neuronscope.runtime.frontends.pytorch.recorder import (
    current_recording,
    not_recording,
    recording_to,
    top_level_handlers,
)
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.runtime.frontends.pytorch.results import finish_call
from neuronscope.runtime.frontends.pytorch.steps import Forward, join_recordings, optimizer_name, recordings_behind
from neuronscope.runtime.frontends.pytorch.stretches import stretch_graph
from neuronscope.runtime.frontends.pytorch.token_passes import PassReader, TokenPass
from neuronscope.runtime.frontends.pytorch.warning_lines import warnings_at_the_caller
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ops import model_flops
from neuronscope.traces.errors import CaptureError, NeuronscopeError
from neuronscope.traces.settings.workload import Workload


class Listener(Protocol):
    """What a watcher reports to."""

    def on_graph(
        self,
        graph: Graph,
        outputs: list[torch.Tensor],
        weight_bytes: dict[Hashable, int],
        token_pass: TokenPass | None = None,
    ) -> Callable[[], None]:
        """Take a call or a stretch that has ended, and return a function that removes it from the profile again."""

    def on_backward(self, forward: Forward) -> None:
        """Take the forward pass whose backward pass is about to run."""

    def on_update(self, optimizer: str, storages: set[object], *, is_clipped: bool) -> None:
        """Note that an optimizer has updated the weights that have these storage keys, perhaps after clipping."""


class Watcher:
    """Cuts a running program into recordings, and reports their graphs to a listener."""

    def __init__(self, listener: Listener, emulating: AbstractContextManager[None]) -> None:
        """The watcher enters `emulating` for as long as it handles a call, a backward pass or an update."""
        self._listener = listener
        self._emulating = emulating
        self._unclaimed: list[Recording] = []
        """These recordings ran inside an `autograd.Function`. They become companions of the ones that follow."""
        self._checkpoints = CheckpointCalls()
        self._is_clipped = False
        """The program has clipped gradients since its last update."""
        self._stretch = self._new_stretch()
        self._recorded_any = False
        self._numbers = count()
        self._passes = PassReader()
        self._compiled_calls = 0
        self._is_stopped = False

    def _new_stretch(self) -> Recording:
        recording = Recording(GraphBuilder(keep_values=False, undeclared_kind="input"), watching=True)
        recording.checkpoints = self._checkpoints
        recording.on_backward = self._on_backward
        recording.companions = self._unclaimed
        return recording

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings_at_the_caller())
            top_level_handlers.append(self._on_call)
            stack.callback(top_level_handlers.remove, self._on_call)
            stack.enter_context(register_optimizer_step_post_hook(self._on_update))
            self._operator_mode = stack.enter_context(recording_to(self._stretch))
            yield
            self.flush(always=not self._recorded_any)

    def stop(self) -> None:
        """Record nothing more. The hooks stay, since this may be called from within any of them."""
        self._is_stopped = True
        self.flush()

    def before_compiled_call(self) -> None:
        self._compiled_calls += 1
        self.flush()

    def flush(self, *, always: bool = False) -> None:
        """End the current stretch and start another. With `always`, it is reported even without a matmul."""
        self._recorded_any = True
        if current_recording() is not self._stretch:  # This is another thread, or a nested profile.
            return
        if self._is_stopped:
            self._operator_mode.recording = None
            return
        ended = self._stretch
        ended.number = next(self._numbers)
        self._is_clipped = self._is_clipped or ended.clips_gradients
        self._stretch = self._new_stretch()
        self._operator_mode.recording = self._stretch
        if in_autograd_function():
            self._unclaimed.append(ended)
        if not ended.builder.nodes or ended.failure:
            return
        ended.graph = stretch_graph(ended.builder)
        if ended.graph.nodes and (always or model_flops(ended.graph)):
            with self._emulating:
                ended.retract = self._listener.on_graph(ended.graph, [], {})

    def _reset_unclaimed(self) -> None:
        """Start a new list, which the current stretch shares so that it sees what is added later."""
        self._unclaimed = []
        self._stretch.companions = self._unclaimed

    def _on_backward(self, losses: list[torch.Tensor], retains_graph: bool) -> None:
        self.flush()
        with self._emulating, not_recording():
            recordings = recordings_behind(losses, retains_graph=retains_graph)
            self._reset_unclaimed()
            forward = join_recordings(recordings, losses)
            try:
                if forward is None:
                    raise CaptureError("Its forward pass was not recorded. Put both inside the profile.")
                self._listener.on_backward(forward)
            except NeuronscopeError as error:
                # The function mode and two frames of PyTorch lie between here and the user's `backward()`.
                warnings.warn(f"A backward pass is not in the profile. {error}", stacklevel=5)
                return
            for recording in recordings:
                if recording.retract is not None:
                    recording.retract()
                    recording.retract = None

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.flush()
        with self._emulating, not_recording():
            storages = {storage_key(weight) for group in optimizer.param_groups for weight in group["params"]}
            self._listener.on_update(optimizer_name(optimizer), storages, is_clipped=self._is_clipped)
        self._is_clipped = False

    def _on_call(self, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        self.flush()
        if self._is_stopped:
            return call(module, *args, **kwargs)
        with self._emulating:
            return self._record_call(call, module, args, kwargs)

    def _new_call_recording(self) -> Recording:
        recording = Recording(GraphBuilder(keep_values=False), watching=True)
        recording.checkpoints = self._checkpoints
        recording.number = next(self._numbers)
        if in_autograd_function():
            self._unclaimed.append(recording)
        else:
            recording.companions = self._unclaimed
            self._reset_unclaimed()
        return recording

    def _record_call(self, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        recording = self._new_call_recording()
        recording.locations.boundary = sys._getframe()
        try:
            with not_recording():
                named = dict(zip(positional_names(module, len(args)), args, strict=False)) | kwargs
                tensors, input_tree = trees.flatten(named, {})
                recording.locations.adopt(module, "")
                inputs = recording.builder.declare_inputs(tensors, input_tree)
                given = self._passes.read_inputs(module, dict(zip(input_tree.tensor_paths(), tensors, strict=True)))
        except Exception as error:  # Tensors that torch.func has wrapped, for example, have no storage to look at.
            recording.fail(error)

        earlier_compiled_calls = self._compiled_calls
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        with recording_to(recording), running_as_written() if is_scripted else nullcontext():
            result = call(module, *args, **kwargs)
        if self._is_stopped:
            return result
        if recording.failure:
            warnings.warn(f"A call of {name_of(module)} is not in the profile. {recording.failure}", stacklevel=4)
            return result

        with not_recording():
            graph, outputs, _ = finish_call(recording, name_of(module), inputs, result, module, {})
            if is_scripted:  # The function mode sees none of TorchScript's operators.
                mark_for_backward(outputs, recording)
            if self._compiled_calls > earlier_compiled_calls and not model_flops(graph):
                return result  # The module only wraps a compiled one, so what it adds is the host's work.
            batch = batch_of(leading_lengths(tensors, input_tree), graph)
            recording.graph = replace(graph, workload=Workload(batch=batch))
            token_pass = self._passes.read_call(module, given, graph, outputs) if given else None
            weight_bytes = recording.builder.weight_bytes()
            recording.retract = self._listener.on_graph(recording.graph, outputs, weight_bytes, token_pass)
        return result
