"""Call the operator of one node on real tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from neuronscope.runtime.executor.arguments import decode_scalar
from neuronscope.runtime.executor.gradients import UPDATES, backward
from neuronscope.runtime.executor.kernels import OWN_OPERATORS, run_as_eager, widen
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.executor.ranks import COLLECTIVES, RANKED
from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.pytorch import find_operator, map_tensors
from neuronscope.runtime.ir.graph import Node, Scalar, View
from neuronscope.traces.errors import InputError, describe

Load = Callable[[View], torch.Tensor]
"""A function that gives the tensor for an operand."""


def function_for(node: Node) -> Callable[..., Any]:
    """Return the function that computes a node: one of the project's own, or an operator of PyTorch."""
    if node.gradient:
        return partial(backward, node.gradient, partial(_call_forward, node.gradient.forward))
    own = OWN_OPERATORS.get(node.op) or RANKED.get(node.op) or COLLECTIVES.get(node.op) or UPDATES.get(node.op)
    found = own or find_operator(node.op, node.overload)
    if found is None:
        raise InputError(
            f"The program uses the operator {node.op}, which is not registered in this process. "
            "Import the library that defines it first, or pass --shape-only."
        )
    return found


def arguments_of(node: Node, load: Load) -> dict[str, Any]:
    """Return a node's arguments by name, in PyTorch's types."""

    def decode(item: Scalar) -> Any:
        return load(item) if isinstance(item, View) else decode_scalar(item)

    arguments = {}
    for name, argument in node.arguments.items():
        arguments[name] = [decode(item) for item in argument] if isinstance(argument, tuple) else decode(argument)
    return arguments


def call_operator(
    function: Callable[..., Any], node: Node, arguments: dict[str, Any], run: Callable[..., Any] = run_as_eager
) -> Sequence[Any]:
    """Call `function` through `run`, in the node's precision and with its seed, and return all its results."""
    given = map_tensors(torch.Tensor, widen, arguments) if node.widen else arguments
    try:
        with nullcontext() if node.seed is None else _seeded(node.seed):
            result = run(function, node.op, given)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{node.op} failed {place_of(node)}: {describe(error)}. Check the inputs' values.") from error
    for name in node.mutates:
        # If the operator updated a widened copy, the update must still reach the operand itself.
        if isinstance(arguments[name], torch.Tensor) and given[name] is not arguments[name]:
            arguments[name].copy_(given[name])
    return result if isinstance(result, list | tuple) else (result,)


def place_of(node: Node) -> str:
    """Say where a node is in the model, as in "at model.py:12 in layers.0"."""
    parts = []
    if node.source:
        parts.append(f"at {node.source}")
    if node.module:
        parts.append(f"in {node.module}")
    return " ".join(parts)


def _call_forward(node: Node, operands: Tensors, settings: dict[str, Any]) -> Tensors:
    """Compute a forward node again for autograd, and return a tensor for each view that it writes."""
    remaining = iter(operands)
    arguments = arguments_of(node, lambda _: next(remaining)) | settings
    results = call_operator(function_for(node), node, arguments)
    created = [result for view, result in zip(node.outputs, results, strict=False) if view is not None]
    updated = tensors_in(arguments[name] for name in node.mutates)
    return created + updated


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
