"""The mathematics of measured Trn1 kernels, in FP32. The right operands of layers are weights, and the rest inputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = tuple[int, ...]
Example = tuple[nn.Module, tuple[Tensor, ...]]


class Kernel(nn.Module):
    """A function of some inputs, and then some weights."""

    def __init__(self, function: Callable[..., Tensor], weight_shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.empty(shape) for shape in weight_shapes)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *self.weights)


def _example(function: Callable[..., Tensor], inputs: Sequence[Shape], weights: Sequence[Shape] = ()) -> Example:
    return Kernel(function, weights), tuple(torch.empty(shape) for shape in inputs)


def swiglu() -> Example:
    weights = [(1024, 3072), (1024, 3072), (3072, 1024)]
    return _example(lambda x, gate, up, down: (functional.silu(x @ gate) * (x @ up)) @ down, [(4096, 1024)], weights)


def rmsnorm_matmul() -> Example:
    return _example(lambda x, weight: functional.rms_norm(x, x.shape[-1:]) @ weight, [(4096, 1024)], [(1024, 2048)])


def transpose_matmul() -> Example:
    return _example(lambda left, right: left.T @ right, [(2048, 4096)], [(2048, 10944)])


def bmm_softmax() -> Example:
    return _example(lambda left, right: (left @ right).softmax(-1), [(16, 4096, 64), (16, 64, 4096)])


def adamw() -> Example:
    def step(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> Tensor:
        decayed = weight * (1 - 1e-5)
        change = 0.01 * (0.9 * mean + 0.1 * gradient)
        return decayed - change / ((1000 * (0.999 * square + 0.001 * gradient * gradient)).sqrt() + 1e-8)

    return _example(step, [(10944, 2048)] * 4)


def silu() -> Example:
    return _example(functional.silu, [(4096, 7168)])
