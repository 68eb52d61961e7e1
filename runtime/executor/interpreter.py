"""Run a graph's operators on real tensors, for every rank in step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from neuronscope.runtime.compiler.shard.ranks import needs_rank, varying_buffers
from neuronscope.runtime.executor.arguments import TORCH_DTYPES, decode_scalar
from neuronscope.runtime.executor.by_rows import run_by_rows
from neuronscope.runtime.executor.gradients import UPDATES, backward
from neuronscope.runtime.executor.kernels import OWN_OPERATORS, run_as_eager, widen
from neuronscope.runtime.executor.memory import Memory, Tensors, has_layout
from neuronscope.runtime.executor.ranks import COLLECTIVES, RANKED
from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.pytorch import find_operator, map_tensors, version_of
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph, Node, Scalar, View, mutated_buffers
from neuronscope.traces.errors import GuardError, InputError, describe
from neuronscope.traces.settings.dtypes import NARROW_FLOATS


def resolve(node: Node) -> Callable[..., Any]:
    if node.gradient:
        forward = node.gradient.forward
        return partial(backward, node.gradient, partial(_call_forward, forward))
    own = OWN_OPERATORS.get(node.op) or RANKED.get(node.op) or COLLECTIVES.get(node.op) or UPDATES.get(node.op)
    found = own or find_operator(node.op, node.overload)
    if found is None:
        raise InputError(
            f"The program uses the operator {node.op}, which is not registered in this process. "
            "Import the library that defines it first, or pass --shape-only."
        )
    return found


def loaded_values(graph: Graph, values: dict[int, torch.Tensor]) -> dict[int, dict[int, torch.Tensor]]:
    """Each in its buffer's type. They differ for the weights of a model that was cast, where it spares modules."""
    loaded = {}
    for buffer, tensor in values.items():
        entry, tensor = graph.buffers[buffer], tensor.detach()
        if tensor.dtype != TORCH_DTYPES[entry.dtype] or entry.is_trainable:  # Training leaves the model as it is.
            tensor = tensor.as_strided((entry.elements,), (1,)).to(TORCH_DTYPES[entry.dtype], copy=True)
        loaded[buffer] = {0: tensor}
    return loaded


def _where(node: Node) -> str:
    return " ".join(filter(None, (node.source and f"at {node.source}", node.module and f"in {node.module}")))


class Interpreter:
    def __init__(self, graph: Graph, values: dict[int, torch.Tensor], ranks: int = 1, *, by_rows: bool = False) -> None:
        """With `by_rows`, a token's result does not depend on how many others are in its pass."""
        self._graph, self._values, self._ranks = graph, values, ranks
        self._functions = {id(node): resolve(node) for node in (*graph.prelude, *graph.nodes)}
        # In FP32 the order of a sum moves a logit too little to matter. A narrower type's rounding magnifies it.
        is_rounded = any(buffer.stored_as or buffer.dtype in NARROW_FLOATS for buffer in graph.buffers)
        self._run = run_by_rows if by_rows and is_rounded else run_as_eager
        self._weights = [tensor for buffer, tensor in values.items() if graph.buffers[buffer].kind in FIXED_KINDS]
        self._loaded: tuple[list[int], Memory] | None = None
        self._mutated, self._varying = mutated_buffers(graph.nodes), varying_buffers(graph)
        self._dying = dying_buffers(graph.nodes, {view.buffer for view in (*graph.inputs, *graph.outputs)})

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        graph = self._graph
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            memory = self._constants().copy()
            for view, tensor in zip(graph.inputs, inputs, strict=True):
                memory.store(view, tensor.detach())
            memory.copy_to_ranks((view.buffer for view in graph.inputs), self._ranks)
            self._run_nodes(memory, graph.nodes, self._dying)
            for view, tensor in zip(graph.inputs, inputs, strict=True):
                if view.buffer in self._mutated and not has_layout(tensor, view):
                    tensor.copy_(memory.load(view))
            # The caller may change what it is given, so it never gets the program's own memory.
            own = (*FIXED_KINDS, "state")
            outputs = [(memory.load(view), graph.buffers[view.buffer].kind) for view in graph.outputs]
            return [tensor.clone() if kind in own else tensor for tensor, kind in outputs]

    def _constants(self) -> Memory:
        """Weights are shared with the model, so what was folded from them is folded again when they change."""
        versions = [version_of(tensor) for tensor in self._weights]
        if self._loaded is None or self._loaded[0] != versions:
            graph = self._graph
            memory = Memory(graph.buffers, self._varying, loaded_values(graph, self._values))
            memory.copy_to_ranks(self._values, self._ranks)
            needed = {
                view.buffer for views in (graph.outputs, *(node.operands for node in graph.nodes)) for view in views
            }
            self._run_nodes(memory, graph.prelude, dying_buffers(graph.prelude, needed))
            self._loaded = versions, memory
        return self._loaded[1]

    def _run_nodes(self, memory: Memory, nodes: Sequence[Node], dying: Sequence[list[int]]) -> None:
        for node, buffers in zip(nodes, dying, strict=True):
            varies = bool(self._varying) and any(view.buffer in self._varying for view in node.written)
            for rank in range(self._ranks if varies else 1):
                self._step(memory, node, rank)
            memory.free(buffers)

    def _step(self, memory: Memory, node: Node, rank: int) -> None:
        named = arguments_of(node, lambda view: memory.load(view, rank))
        if needs_rank(node):
            named["rank"] = rank
        elif node.op in COLLECTIVES:
            named["self"] = [memory.load(node["self"], member) for member in range(self._ranks)]
        results = call_operator(self._run, self._functions[id(node)], node, named)
        if node.result is not None and node.result != repr([item for item in results if not torch.is_tensor(item)]):
            raise GuardError(
                f"The model read a tensor's value {_where(node)} while it was captured, and this call gives another "
                "value."
            )
        for view, tensor in zip(node.outputs, results, strict=False):
            if view is None:
                continue
            if tensor.shape != view.shape:
                raise GuardError(
                    f"The shape of {node.op} {_where(node)} depends on values: it was {list(view.shape)} when "
                    f"the model was captured, and is {list(tensor.shape)} in this call."
                )
            memory.store(view, tensor, rank)


def arguments_of(node: Node, load: Callable[[View], torch.Tensor]) -> dict[str, Any]:
    def decode(item: Scalar) -> Any:
        return load(item) if isinstance(item, View) else decode_scalar(item)

    return {
        name: [*map(decode, item)] if isinstance(item, tuple) else decode(item) for name, item in node.arguments.items()
    }


def _call_forward(node: Node, operands: Tensors, settings: dict[str, Any]) -> Tensors:
    """A value for each view that it writes, with autograd looking on."""
    remaining = iter(operands)
    named = arguments_of(node, lambda _: next(remaining)) | settings
    results = call_operator(run_as_eager, resolve(node), node, named)
    made = [item for view, item in zip(node.outputs, results, strict=False) if view]
    return [*made, *tensors_in(named[name] for name in node.mutates)]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def call_operator(
    run: Callable[..., Any], function: Callable[..., Any], node: Node, named: dict[str, Any]
) -> Sequence[Any]:
    given = map_tensors(torch.Tensor, widen, named) if node.widen else named
    try:
        with nullcontext() if node.seed is None else _seeded(node.seed):
            result = run(function, node.op, given)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{node.op} failed {_where(node)}: {describe(error)}. Check the inputs' values.") from error
    for name in node.mutates:
        if isinstance(named[name], torch.Tensor) and given[name] is not named[name]:
            named[name].copy_(given[name])
    return result if isinstance(result, list | tuple) else (result,)


def dying_buffers(nodes: Sequence[Node], kept: set[int]) -> list[list[int]]:
    """For each node, the buffers that nothing needs after it."""
    last_use = {view.buffer: index for index, node in enumerate(nodes) for view in (*node.operands, *node.written)}
    dying: list[list[int]] = [[] for _ in nodes]
    for buffer, index in last_use.items():
        if buffer not in kept:
            dying[index].append(buffer)
    return dying
