"""Under `--tp`, a norm or softmax between two layers keeps its rows split, and still gives PyTorch's results."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from training_steps import executed_gradients, step_of

import neuronscope
from helpers import Calls, op_names, profiled

WIDTH = 10
FUNCTIONS = {
    "rms_norm": lambda self, x: F.rms_norm(x, (WIDTH,), self.w),
    "layer_norm": lambda self, x: F.layer_norm(x, (WIDTH,), self.w, self.b, eps=0.1),
    "softmax": lambda self, x: x.softmax(-1),
    "masked softmax": lambda self, x: (x + self.mask).softmax(-1),
    "log_softmax": lambda self, x: x.log_softmax(-1),
    "logsumexp": lambda self, x: x - x.logsumexp(-1).unsqueeze(-1),
    "max": lambda self, x: x * (x - 9).max(-1).values.unsqueeze(-1),
    "normalize": lambda self, x: F.normalize(x, p=3, dim=-1),
    "std": lambda self, x: (x - x.mean(-1, keepdim=True)) / x.std(-1).unsqueeze(-1),
    "var_mean": lambda self, x: torch.addcmul(x, *torch.var_mean(x, -1, correction=0, keepdim=True)),
}


def block(name, outputs=6):
    torch.manual_seed(0)
    middle = Calls(FUNCTIONS[name], w=nn.Parameter(torch.randn(WIDTH)), b=nn.Parameter(torch.randn(WIDTH)))
    middle.register_buffer("mask", torch.tensor([-torch.inf] * 5 + [0.0] * 5))
    return nn.Sequential(nn.Linear(6, WIDTH), middle, nn.Linear(WIDTH, outputs))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("tp", [2, 8])  # Of 8 ranks, three hold only padding.
def test_outputs_are_those_of_pytorch(name, tp):
    model, x = block(name), torch.randn(2, 3, 6)

    assert op_names(profiled(model, x, instance="inf2.24xlarge", tp=tp))[-2] == "neuronscope.all_reduce"
    torch.testing.assert_close(neuronscope.trace(model, x, instance="inf2.24xlarge", tp=tp)(x), model(x))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("tp", [2, 3])
def test_gradients_are_those_of_pytorch(name, tp):
    model, x = Calls(lambda self, x: self.block(x).square().mean(), block=block(name)), torch.randn(4, 6)

    found = executed_gradients(step_of(model, x), tp=tp, keeps_slices=True)
    model(x).backward()

    first_rank = model.block[0].weight.grad[: -(-WIDTH // tp)]
    torch.testing.assert_close(found["block.0.weight"], first_rank.flatten())


def test_a_narrow_type_is_normalized_in_fp32():
    model, x = block("layer_norm").half(), torch.randn(4, 6).half() * 1000  # The squares overflow FP16.

    torch.testing.assert_close(neuronscope.trace(model, x, tp=2)(x), model(x), atol=0.01, rtol=0.01)


def test_a_norm_before_a_layer_that_widens_has_its_rows_gathered():
    names = op_names(profiled(block("layer_norm", outputs=100), torch.randn(4, 6), tp=2))

    assert names[1:3] == ["neuronscope.all_gather", "aten.layer_norm"]
