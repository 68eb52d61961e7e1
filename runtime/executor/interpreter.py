"""Run a graph's operators on real tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from neuronscope.runtime.capture.arguments import TORCH_DTYPES, decode_scalar
from neuronscope.runtime.capture.torch_private import map_tensors, version_of
from neuronscope.runtime.executor.kernels import OWN_OPERATORS, run_as_eager, widen
from neuronscope.runtime.graph import FIXED_KINDS, Argument, Graph, Node, View, mutated_buffers
from neuronscope.traces.errors import GuardError, InputError, describe

Memory = dict[int, torch.Tensor]
"""For each buffer, a tensor that starts at its first element."""


def resolve(node: Node) -> Callable[..., Any]:
    if node.op in OWN_OPERATORS:
        return OWN_OPERATORS[node.op]
    namespace, _, name = node.op.partition(".")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), name), node.overload)  # type: ignore[no-any-return]
    except AttributeError as error:
        raise InputError(
            f"The program uses the operator {node.op}, which is not registered in this process. "
            "Import the library that defines it first, or pass --shape-only."
        ) from error


def _has_layout(tensor: torch.Tensor, view: View) -> bool:
    return tensor.dtype == TORCH_DTYPES[view.dtype] and all(
        length == 1 or given == wanted
        for length, given, wanted in zip(view.shape, tensor.stride(), view.strides, strict=True)
    )


def _where(node: Node) -> str:
    return " ".join(filter(None, (node.source and f"at {node.source}", node.module and f"in {node.module}")))


class Interpreter:
    def __init__(self, graph: Graph, values: Memory) -> None:
        self._graph = graph
        self._values = values
        self._functions = {(node.op, node.overload): resolve(node) for node in (*graph.prelude, *graph.nodes)}
        self._weights = [tensor for buffer, tensor in values.items() if graph.buffers[buffer].kind in FIXED_KINDS]
        self._loaded: tuple[list[int], Memory] | None = None
        self._mutated = mutated_buffers(graph.nodes)
        self._dying = _dying_buffers(graph.nodes, {view.buffer for view in (*graph.inputs, *graph.outputs)})

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        graph = self._graph
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            memory = dict(self._constants())
            for view, tensor in zip(graph.inputs, inputs, strict=True):
                self._store(memory, view, tensor.detach())
            for node, dying in zip(graph.nodes, self._dying, strict=True):
                self._step(memory, node)
                for buffer in dying:
                    del memory[buffer]
            for view, tensor in zip(graph.inputs, inputs, strict=True):
                if view.buffer in self._mutated and not _has_layout(tensor, view):
                    tensor.copy_(self._load(memory, view))
            # The caller may change what it is given, so it never gets the program's own memory.
            own = {view.buffer for view in graph.outputs if graph.buffers[view.buffer].kind in (*FIXED_KINDS, "state")}
            return [
                self._load(memory, view).clone() if view.buffer in own else self._load(memory, view)
                for view in graph.outputs
            ]

    def _constants(self) -> Memory:
        """Weights are shared with the model, so what was folded from them is folded again when they change."""
        versions = [version_of(tensor) for tensor in self._weights]
        if self._loaded is None or self._loaded[0] != versions:
            graph = self._graph
            memory = {buffer: tensor.detach() for buffer, tensor in self._values.items()}
            needed = {view.buffer for node in graph.nodes for view in node.operands} | {
                view.buffer for view in graph.outputs
            }
            for node, dying in zip(graph.prelude, _dying_buffers(graph.prelude, needed), strict=True):
                self._step(memory, node)
                for buffer in dying:
                    del memory[buffer]
            self._loaded = versions, memory
        return self._loaded[1]

    def _load(self, memory: Memory, view: View) -> torch.Tensor:
        base = memory[view.buffer]
        if base.dtype != TORCH_DTYPES[view.dtype]:
            base = _reinterpret(base, TORCH_DTYPES[view.dtype])
        # An axis of length 1 may have any stride. Some kernels insist on the one that a dense tensor would have.
        strides, step = list(view.strides), 1
        for axis in reversed(range(len(strides))):
            if view.shape[axis] == 1:
                strides[axis] = step
            step = max(strides[axis] * view.shape[axis], 1)
        return base.as_strided(view.shape, strides, base.storage_offset() + view.offset)

    def _store(self, memory: Memory, view: View, tensor: torch.Tensor) -> None:
        if _has_layout(tensor, view) and not (tensor.is_conj() or tensor.is_neg()):
            memory[view.buffer] = tensor
        else:
            memory[view.buffer] = torch.empty(self._graph.buffers[view.buffer].elements, dtype=TORCH_DTYPES[view.dtype])
            self._load(memory, view).copy_(tensor)

    def _argument(self, memory: Memory, argument: Argument) -> Any:
        if isinstance(argument, View):
            return self._load(memory, argument)
        if isinstance(argument, tuple):
            return [self._argument(memory, item) for item in argument]
        return decode_scalar(argument)

    def _step(self, memory: Memory, node: Node) -> None:
        function = self._functions[node.op, node.overload]
        named = {name: self._argument(memory, argument) for name, argument in node.arguments.items()}
        try:
            if node.widen:
                wide = map_tensors(torch.Tensor, widen, named)
                result = function(**wide)
                for name in node.mutates:
                    if isinstance(named[name], torch.Tensor) and wide[name] is not named[name]:
                        named[name].copy_(wide[name])
            else:
                result = run_as_eager(function, node.op, named)
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"{node.op} failed {_where(node)}: {describe(error)}. Check the inputs' values."
            ) from error
        results = result if isinstance(result, list | tuple) else (result,)
        if (
            node.result is not None
            and repr([item for item in results if isinstance(item, int | float | complex | str)]) != node.result
        ):
            raise GuardError(
                f"The model read a tensor's value {_where(node)} while it was captured, and this call gives another "
                "value."
            )
        for view, tensor in zip(node.outputs, results, strict=False):
            if view is not None:
                if tensor.shape != view.shape:
                    raise GuardError(
                        f"The shape of {node.op} {_where(node)} depends on values: it was {list(view.shape)} when "
                        f"the model was captured, and is {list(tensor.shape)} in this call."
                    )
                self._store(memory, view, tensor)


def _reinterpret(base: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    offset = int(base.storage_offset()) * base.itemsize // dtype.itemsize
    return torch.empty(0, dtype=dtype).set_(base.untyped_storage(), offset, (0,), (1,))


def _dying_buffers(nodes: Sequence[Node], kept: set[int]) -> list[list[int]]:
    """For each node, the buffers that nothing needs after it."""
    last_use = {view.buffer: index for index, node in enumerate(nodes) for view in (*node.operands, *node.written)}
    dying: list[list[int]] = [[] for _ in nodes]
    for buffer, index in last_use.items():
        if buffer not in kept:
            dying[index].append(buffer)
    return dying
