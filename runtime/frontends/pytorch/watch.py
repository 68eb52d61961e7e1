"""Record plain PyTorch code as it runs, without changing what it computes."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count
from typing import Any, Protocol

import torch
from msgspec.structs import replace
from torch.optim.optimizer import register_optimizer_step_post_hook

from neuronscope.runtime.fences.pytorch import in_autograd_function, storage_key
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.batches import batch_of, leading_lengths
from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder
from neuronscope.runtime.frontends.pytorch.call import name_of, positional_names
from neuronscope.runtime.frontends.pytorch.locations import is_under_checkpoint
from neuronscope.runtime.frontends.pytorch.recorder import (
    current_recording,
    not_recording,
    recording_to,
    top_level_handlers,
)
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.runtime.frontends.pytorch.steps import Forward, joined, optimizer_name, recordings_behind
from neuronscope.runtime.ir.graph import Graph, View
from neuronscope.runtime.ops import model_flops
from neuronscope.traces.errors import CaptureError, NeuronscopeError
from neuronscope.traces.settings.workload import Workload

LOOSE_NAME = "(outside modules)"


class Listener(Protocol):
    def on_graph(self, graph: Graph, outputs: list[torch.Tensor]) -> Callable[[], None]:
        """It returns the way to take the call back."""

    def on_backward(self, forward: Forward) -> None: ...

    def on_update(self, optimizer: str, storages: set[object]) -> None: ...


class Watcher:
    """Each top-level module call becomes a graph.

    Operators between module calls are taken for the host's own work, such as preparing inputs. A stretch of them
    becomes a graph too if it multiplies matrices, or if nothing else was recorded at all. A backward pass joins all
    that led to its loss into one graph.
    """

    def __init__(self, listener: Listener, emulating: AbstractContextManager[None]) -> None:
        """`emulating` is entered for as long as each call takes."""
        self._listener, self._emulating = listener, emulating
        self._in_functions: list[Recording] = []
        self._loose = self._new_loose()
        self._recorded_any = False
        self._numbers = count()

    def _new_loose(self) -> Recording:
        recording = Recording(GraphBuilder(keep_values=False, strangers="input"), watching=True)
        recording.on_backward, recording.companions = self._on_backward, self._in_functions
        return recording

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            top_level_handlers.append(self._on_call)
            stack.callback(top_level_handlers.remove, self._on_call)
            stack.enter_context(register_optimizer_step_post_hook(self._on_update))
            self._recorder = stack.enter_context(recording_to(self._loose))
            yield
            self.flush(always=not self._recorded_any)

    def flush(self, *, always: bool = False) -> None:
        """End the current stretch of operators outside modules."""
        self._recorded_any = True
        if current_recording() is not self._loose:  # Another thread, or a nested profile.
            return
        ended, self._loose = self._loose, self._new_loose()
        self._recorder.recording, ended.number = self._loose, next(self._numbers)
        if in_autograd_function():
            self._in_functions.append(ended)
        if ended.builder.nodes and not ended.failure:
            graph = ended.graph = _loose_graph(ended.builder)
            if graph.nodes and (always or model_flops(graph)):
                with self._emulating:
                    ended.retract = self._listener.on_graph(graph, [])

    def _on_backward(self, losses: list[torch.Tensor], retain: bool) -> None:
        self.flush()
        with self._emulating, not_recording():
            recordings = recordings_behind(losses, retain=retain)
            self._in_functions = self._loose.companions = []
            forward = None if any(item.failure for item in recordings) else joined(recordings, losses)
            try:
                if forward is None:
                    raise CaptureError("Its forward pass was not recorded. Put both inside the profile.")
                self._listener.on_backward(forward)
            except NeuronscopeError as error:
                warnings.warn(f"A backward pass is not in the profile. {error}", stacklevel=5)
                return
            for recording in recordings:
                recording.retract()
                recording.retract = lambda: None

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.flush()
        with self._emulating, not_recording():
            storages = {storage_key(weight) for group in optimizer.param_groups for weight in group["params"]}
            self._listener.on_update(optimizer_name(optimizer), storages)

    def _on_call(self, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        self.flush()
        with self._emulating:
            return self._record_call(call, module, args, kwargs)

    def _record_call(self, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        builder = GraphBuilder(keep_values=False)
        recording = Recording(builder, watching=True)
        recording.locations.boundary, recording.number = sys._getframe(), next(self._numbers)
        recording.is_checkpointed = is_under_checkpoint()
        if in_autograd_function():
            self._in_functions.append(recording)
        else:
            recording.companions, self._in_functions = self._in_functions, []
            self._loose.companions = self._in_functions
        try:
            with not_recording():
                named = dict(zip(positional_names(module, len(args)), args, strict=False)) | kwargs
                tensors, input_tree = trees.flatten(named, {})
                recording.locations.adopt(module, "")
                inputs = builder.declare_inputs(tensors, input_tree)
        except Exception as error:  # Such as for tensors that torch.func has wrapped.
            recording.fail(error)
        with recording_to(recording):
            result = call(module, *args, **kwargs)
        if recording.failure:
            warnings.warn(f"A call of {name_of(module)} is not in the profile. {recording.failure}", stacklevel=4)
            return result
        with not_recording():
            outputs, output_tree = trees.flatten(result, {})
            graph = builder.finish(name_of(module), inputs, outputs, output_tree)
            workload = Workload(batch=batch_of(leading_lengths(tensors, input_tree), graph))
            recording.graph = replace(graph, workload=workload)
            recording.retract = self._listener.on_graph(recording.graph, outputs)
        return result


def _loose_graph(builder: GraphBuilder) -> Graph:
    """Tensors made from nothing are its inputs, and results that nothing went on to read are its outputs."""
    buffers, nodes = list(builder.buffers), []
    unread: dict[int, View] = {}
    for node in builder.nodes:
        if not node.operands:
            for view in node.written:
                buffers[view.buffer] = replace(buffers[view.buffer], kind="input")
        elif not node.is_executor_only:
            nodes.append(node)
            for view in node.operands:
                unread.pop(view.buffer, None)
            unread |= {view.buffer: view for view in node.written}
    return Graph(LOOSE_NAME, tuple(buffers), tuple(nodes), (), tuple(unread.values()))
