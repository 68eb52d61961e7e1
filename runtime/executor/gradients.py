"""How backward operators and optimizers compute on the host."""

from collections.abc import Callable
from typing import Any

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.executor.kernels import widen
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.ir.graph import Gradient, Node, compact

# These are PyTorch's defaults. They change no cost.
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 1e-2
MOMENTUM = 0.9
SQUARE_MOMENTUM = 0.999
EPSILON = 1e-8


def _softmax_gradient(grad: torch.Tensor, result: torch.Tensor, dim: int) -> torch.Tensor:
    return result * (grad - (grad * result).sum(dim, keepdim=True))


# The gradients of these operators follow from their results, so their operands are not saved.
_FROM_RESULT: dict[str, Callable[[torch.Tensor, torch.Tensor, Node], torch.Tensor]] = {
    "aten.relu": lambda grad, result, _: grad * (result > 0),
    "aten.tanh": lambda grad, result, _: grad * (1 - result**2),
    "aten.sigmoid": lambda grad, result, _: grad * result * (1 - result),
    "aten.exp": lambda grad, result, _: grad * result,
    "aten._log_softmax": lambda grad, result, node: grad - result.exp() * grad.sum(node["dim"], keepdim=True),
    "aten.native_dropout": lambda grad, mask, node: grad * mask / (1 - node["p"] or 1),
    "neuronscope.attention_weights": lambda grad, result, node: node["scale"] * _softmax_gradient(grad, result, -1),
    **dict.fromkeys(
        ("aten._softmax", "aten._safe_softmax"),
        lambda grad, result, node: _softmax_gradient(grad, result, node["dim"]),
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
    """Return the gradient of each wanted operand of a forward operator.

    `grad` holds the gradient of each view that the operator wrote, or None where the loss does not depend on it.
    """
    forward = gradient.forward
    shapes = [compact(forward.operands[position]).shape for position in gradient.wanted]
    if result is not None:
        formula = _FROM_RESULT[forward.op.removesuffix("_")]
        whole = formula(widen(grad[0]), widen(result), forward)
        # A learned mask is added after the scores are scaled.
        names = [forward.operand_names[position] for position in gradient.wanted]
        wholes = [whole / forward["scale"] if name == "attn_mask" else whole for name in names]
        return [whole.sum_to_size(shape) for whole, shape in zip(wholes, shapes, strict=True)]

    # Any other operator is computed again, and autograd differentiates it.
    with torch.enable_grad():
        operands = _forward_operands(gradient, saved)
        for position in gradient.wanted:
            operands[position] = operands[position].detach().requires_grad_()
        # The operator gets copies, because it may update its operands in place.
        written = call_forward([operand.clone() for operand in operands], settings)
        outputs = []
        output_grads = []
        for output, output_grad in zip(written, grad, strict=True):
            if output_grad is not None and output.requires_grad:
                outputs.append(output)
                output_grads.append(output_grad.to(output.dtype))
        if not outputs:
            return [torch.zeros(shape) for shape in shapes]
        leaves = [operands[position] for position in gradient.wanted]
        leaf_grads = torch.autograd.grad(outputs, leaves, output_grads, materialize_grads=True)
    return [leaf_grad.sum_to_size(shape) for leaf_grad, shape in zip(leaf_grads, shapes, strict=True)]


def _forward_operands(gradient: Gradient, saved: Tensors) -> Tensors:
    """Zeros stand in for each operand that was not saved, since the gradient does not depend on it."""
    saved_by_position = dict(zip(gradient.saved, saved, strict=True))
    operands = []
    for position, view in enumerate(gradient.forward.operands):
        operand = saved_by_position.get(position)
        if operand is None:
            operand = torch.zeros(view.shape, dtype=TORCH_DTYPES[view.dtype])
        operands.append(widen(operand))
    return operands


def sgd(self: torch.Tensor, grad: torch.Tensor) -> None:
    """Update a weight by plain stochastic gradient descent."""
    self.sub_(grad, alpha=LEARNING_RATE)


def momentum(self: torch.Tensor, grad: torch.Tensor, state: Tensors) -> None:
    """Update a weight by stochastic gradient descent with momentum."""
    (velocity,) = state
    velocity.mul_(MOMENTUM).add_(grad)
    sgd(self, velocity)


def adamw(self: torch.Tensor, grad: torch.Tensor, state: Tensors) -> None:
    """Update a weight as AdamW does in the steady state, where the corrections for bias have reached 1."""
    mean, mean_square = state
    mean.lerp_(grad, 1 - MOMENTUM)
    mean_square.lerp_(grad**2, 1 - SQUARE_MOMENTUM)
    sgd(self, widen(mean) / (widen(mean_square).sqrt() + EPSILON) + WEIGHT_DECAY * self)


def sum_copies(tensors: Tensors) -> None:
    """Give every copy of a tied weight the sum of their gradients."""
    total = torch.stack([widen(tensor) for tensor in tensors]).sum(0)
    for tensor in tensors:
        tensor.copy_(total)


def gather_weights(tensors: Tensors, elsewhere: Tensors) -> Tensors:
    """Join this replica's share of each weight to the other replicas' shares, which follow it."""
    return [torch.cat([share, whole[len(share) :]]) for share, whole in zip(tensors, elsewhere, strict=True)]


UPDATES: dict[str, Callable[..., Any]] = {
    f"neuronscope.{function.__name__}": function for function in (sgd, momentum, adamw, sum_copies, gather_weights)
}
