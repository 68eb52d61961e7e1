"""How backward operators and optimizers compute on the host."""

from collections.abc import Callable
from typing import Any

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.executor.kernels import widen
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.ir.graph import Gradient, Node, compact

# PyTorch's defaults. They change no cost.
LEARNING_RATE, WEIGHT_DECAY, MOMENTUM, SQUARE_MOMENTUM, EPSILON = 1e-3, 1e-2, 0.9, 0.999, 1e-8

_FROM_RESULT: dict[str, Callable[[torch.Tensor, torch.Tensor, Node], torch.Tensor]] = {
    "aten.relu": lambda grad, result, _: grad * (result > 0),
    "aten.tanh": lambda grad, result, _: grad * (1 - result**2),
    "aten.sigmoid": lambda grad, result, _: grad * result * (1 - result),
    "aten.exp": lambda grad, result, _: grad * result,
    "aten._log_softmax": lambda grad, result, node: grad - result.exp() * grad.sum(node["dim"], keepdim=True),
    "aten.native_dropout": lambda grad, mask, node: grad * mask / (1 - node["p"] or 1),
    **dict.fromkeys(
        ("aten._softmax", "aten._safe_softmax"),
        lambda grad, result, node: result * (grad - (grad * result).sum(node["dim"], keepdim=True)),
    ),
}


def backward(
    gradient: Gradient,
    call_forward: Callable[[Tensors, dict[str, Any]], Tensors],
    grad: list[Any],
    saved: Tensors,
    result: torch.Tensor | None = None,
    **settings: Any,
) -> Tensors:
    """Autograd runs the forward operator again. The gradient does not depend on an operand that was not saved."""
    forward, known = gradient.forward, dict(zip(gradient.saved, saved, strict=True))
    shapes = {position: compact(forward.operands[position]).shape for position in gradient.wanted}
    if result is not None:
        whole = _FROM_RESULT[forward.op.removesuffix("_")](widen(grad[0]), widen(result), forward)
        return [whole.sum_to_size(shape) for shape in shapes.values()]
    with torch.enable_grad():
        operands = [
            widen(known[position] if position in known else torch.zeros(view.shape, dtype=TORCH_DTYPES[view.dtype]))
            for position, view in enumerate(forward.operands)
        ]
        leaves = {position: operands[position].detach().requires_grad_() for position in gradient.wanted}
        made = call_forward([leaves.get(position, item).clone() for position, item in enumerate(operands)], settings)
        pairs = [
            (item, given.to(item.dtype))
            for item, given in zip(made, grad, strict=True)
            if given is not None and item.requires_grad
        ]
        if not pairs:
            return [torch.zeros(shape) for shape in shapes.values()]
        outputs, givens = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, list(leaves.values()), givens, materialize_grads=True)
    return [item.sum_to_size(shape) for item, shape in zip(found, shapes.values(), strict=True)]


def sgd(self: torch.Tensor, grad: torch.Tensor) -> None:
    self.sub_(grad, alpha=LEARNING_RATE)


def momentum(self: torch.Tensor, grad: torch.Tensor, state: Tensors) -> None:
    sgd(self, state[0].mul_(MOMENTUM).add_(grad))


def adamw(self: torch.Tensor, grad: torch.Tensor, state: Tensors) -> None:
    """In the steady state, where the corrections for bias have reached 1."""
    mean, square = state[0].lerp_(grad, 1 - MOMENTUM), state[1].lerp_(grad**2, 1 - SQUARE_MOMENTUM)
    sgd(self, widen(mean) / (widen(square).sqrt() + EPSILON) + WEIGHT_DECAY * self)


def average_gradients(tensors: Tensors) -> None:
    """Every replica has the same example, so their mean is each one's own."""


UPDATES: dict[str, Callable[..., None]] = {
    f"neuronscope.{function.__name__}": function for function in (sgd, momentum, adamw, average_gradients)
}
