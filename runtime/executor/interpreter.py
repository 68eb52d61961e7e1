"""Execute a compiled graph on real tensors, and check that each call takes the path that was captured."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from neuronscope.runtime.compiler.shard.ranks import needs_rank, varying_buffers
from neuronscope.runtime.executor.by_rows import run_by_rows
from neuronscope.runtime.executor.calls import arguments_of, call_operator, place_of
from neuronscope.runtime.executor.kernels import run_as_eager
from neuronscope.runtime.executor.loop import Instruction, execute, instructions_for
from neuronscope.runtime.executor.memory import Memory, Tensors, has_layout
from neuronscope.runtime.executor.ranks import COLLECTIVES
from neuronscope.runtime.fences.pytorch import version_of
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph, Node, View, mutated_buffers
from neuronscope.traces.errors import GuardError
from neuronscope.traces.settings.dtypes import NARROW_FLOATS

_PROGRAM_KINDS = (*FIXED_KINDS, "state")
"""Buffers of these kinds belong to the program, and outlast a call."""


def is_rounded(graph: Graph) -> bool:
    """Return whether any of a graph's buffers is quantized, or has a floating-point type narrower than FP32."""
    return any(buffer.stored_as or buffer.dtype in NARROW_FLOATS for buffer in graph.buffers)


class Interpreter:
    """A graph and its weights, ready to be called many times."""

    def __init__(self, graph: Graph, values: dict[int, torch.Tensor], ranks: int = 1, *, by_rows: bool = False) -> None:
        """With `by_rows`, a token's result does not depend on how many others are in its pass."""
        self._graph = graph
        self._values = values
        self._ranks = ranks
        # In FP32 the order of a sum moves a logit too little to matter. A narrower type's rounding magnifies it.
        self._run_operator = run_by_rows if by_rows and is_rounded(graph) else run_as_eager
        self._mutated = mutated_buffers(graph.nodes)
        self._varying = varying_buffers(graph)

        outputs = {view.buffer for view in graph.outputs}
        inputs = {view.buffer for view in graph.inputs}
        operands = {view.buffer for node in graph.nodes for view in node.operands}
        self._prelude = instructions_for(graph.prelude, outputs | operands, self._varying, ranks)
        self._instructions = instructions_for(graph.nodes, outputs | inputs, self._varying, ranks)

        self._weights = [tensor for buffer, tensor in values.items() if graph.buffers[buffer].kind in FIXED_KINDS]
        self._loaded: tuple[list[int], Memory] | None = None
        """This holds the versions of the weights, and the memory that the prelude made from those versions."""

    def run(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        """Execute one call, and return its outputs."""
        graph = self._graph
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            memory = self._memory_after_prelude().copy()
            for view, tensor in zip(graph.inputs, inputs, strict=True):
                memory.store(view, tensor.detach())
            memory.copy_to_ranks((view.buffer for view in graph.inputs), self._ranks)
            execute(self._instructions, memory, partial(self._compute, memory))
            for view, tensor in zip(graph.inputs, inputs, strict=True):
                # An input in another layout was copied when it was stored, so its update must be copied back.
                if view.buffer in self._mutated and not has_layout(tensor, view):
                    tensor.copy_(memory.load(view))
            return [self._output(memory, view) for view in graph.outputs]

    def _output(self, memory: Memory, view: View) -> torch.Tensor:
        tensor = memory.load(view)
        # The caller may change what it is given, so it never gets the program's own memory.
        return tensor.clone() if self._graph.buffers[view.buffer].kind in _PROGRAM_KINDS else tensor

    def _memory_after_prelude(self) -> Memory:
        """Weights are shared with the model, so what was folded from them is folded again when they change."""
        versions = [version_of(tensor) for tensor in self._weights]
        if self._loaded is None or self._loaded[0] != versions:
            memory = Memory(self._graph.buffers, self._varying)
            memory.store_values(self._values)
            memory.copy_to_ranks(self._values, self._ranks)
            execute(self._prelude, memory, partial(self._compute, memory))
            self._loaded = versions, memory
        return self._loaded[1]

    def _compute(self, memory: Memory, instruction: Instruction, rank: int) -> Tensors:
        node = instruction.node
        arguments = arguments_of(node, lambda view: memory.load(view, rank))
        if needs_rank(node):
            arguments["rank"] = rank
        if node.op in COLLECTIVES:
            arguments["self"] = [memory.load(node["self"], member) for member in range(self._ranks)]
        results = call_operator(instruction.function, node, arguments, self._run_operator)
        if node.result is not None:
            _check_values_read(node, results)
        tensors = []
        for view, tensor in zip(node.outputs, results, strict=False):
            if view is not None:
                _check_shape(node, view, tensor)
                tensors.append(tensor)
        return tensors


def _check_values_read(node: Node, results: Sequence[Any]) -> None:
    python_values = [result for result in results if not torch.is_tensor(result)]
    if repr(python_values) != node.result:
        raise GuardError(
            f"The model read a tensor's value {place_of(node)} while it was captured, and this call gives another "
            "value."
        )


def _check_shape(node: Node, view: View, tensor: torch.Tensor) -> None:
    if tensor.shape != view.shape:
        raise GuardError(
            f"The shape of {node.op} {place_of(node)} depends on values: it was {list(view.shape)} when "
            f"the model was captured, and is {list(tensor.shape)} in this call."
        )
