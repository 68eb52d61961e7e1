"""Record plain PyTorch code as it runs, without changing what it computes."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from neuronscope.runtime.capture import trees
from neuronscope.runtime.capture.batches import batch_of, leading_lengths
from neuronscope.runtime.capture.builder import GraphBuilder
from neuronscope.runtime.capture.call import name_of, positional_names
from neuronscope.runtime.capture.recorder import (
    Recording,
    current_recording,
    not_recording,
    recording_to,
    top_level_handlers,
)
from neuronscope.runtime.costs import model_flops
from neuronscope.runtime.graph import Graph, View, Workload

LOOSE_NAME = "(outside modules)"


class Watcher:
    """Each top-level module call becomes a graph.

    Operators between module calls are taken for the host's own work, such as preparing inputs. A stretch of them
    becomes a graph too if it multiplies matrices, or if nothing else was recorded at all.
    """

    def __init__(
        self, on_graph: Callable[[Graph, list[torch.Tensor]], None], emulating: AbstractContextManager[None]
    ) -> None:
        """`on_graph` also gets a call's outputs. `emulating` is entered for as long as each call takes."""
        self._on_graph, self._emulating = on_graph, emulating
        self._loose = self._new_loose()
        self._recorded_any = False

    @staticmethod
    def _new_loose() -> Recording:
        return Recording(GraphBuilder(keep_values=False, strangers="input"), watching=True)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            top_level_handlers.append(self._on_call)
            stack.callback(top_level_handlers.remove, self._on_call)
            self._recorder = stack.enter_context(recording_to(self._loose))
            yield
            self.flush(always=not self._recorded_any)

    def flush(self, *, always: bool = False) -> None:
        """End the current stretch of operators outside modules."""
        self._recorded_any = True
        if current_recording() is not self._loose:  # Another thread, or a nested profile.
            return
        ended, self._loose = self._loose, self._new_loose()
        self._recorder.recording = self._loose
        if ended.builder.nodes and not ended.failure:
            graph = _loose_graph(ended.builder)
            if graph.nodes and (always or model_flops(graph)):
                with self._emulating:
                    self._on_graph(graph, [])

    def _on_call(self, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        self.flush()
        with self._emulating:
            return self._record_call(call, module, args, kwargs)

    def _record_call(self, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        builder = GraphBuilder(keep_values=False)
        recording = Recording(builder, watching=True)
        recording.locations.boundary = sys._getframe()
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
            self._on_graph(
                replace(graph, workload=Workload(batch=batch_of(leading_lengths(tensors, input_tree), graph))), outputs
            )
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
