"""The mathematics of measured Trn1 kernels, in FP32. Second operands of products are weights; the rest are inputs."""

import torch
from torch import nn
from torch.nn import functional as F


class Kernel(nn.Module):
    def __init__(self, function, *weight_shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.empty(shape) for shape in weight_shapes)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def kernel(function, inputs, weights=()):
    return Kernel(function, *weights), tuple(torch.empty(shape) for shape in inputs)


def rms(x):
    return F.rms_norm(x, x.shape[-1:])


def swiglu():
    return kernel(
        lambda x, gate, up, down: (F.silu(x @ gate) * (x @ up)) @ down,
        [(4096, 1024)],
        [(1024, 3072), (1024, 3072), (3072, 1024)],
    )


def rmsnorm_matmul():
    return kernel(lambda x, w: rms(x) @ w, [(4096, 1024)], [(1024, 2048)])


def transpose_matmul():
    return kernel(lambda a, b: a.T @ b, [(2048, 4096)], [(2048, 10944)])


def bmm_softmax():
    return kernel(lambda a, b: (a @ b).softmax(-1), [(16, 4096, 64), (16, 64, 4096)])


def adamw():
    def step(p, g, m, v):
        return p * (1 - 1e-5) - 0.01 * (0.9 * m + 0.1 * g) / ((1000 * (0.999 * v + 0.001 * g * g)).sqrt() + 1e-8)

    return kernel(step, [(10944, 2048)] * 4)


def silu():
    return kernel(F.silu, [(4096, 7168)])
