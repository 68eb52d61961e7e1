"""TorchScript behaves in a profile as it does alone."""

import pytest
import torch
from torch import nn

import neuronscope
from helpers import Calls

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


def test_a_traced_layer_is_profiled_as_the_eager_one():
    model, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 6, 32)

    with neuronscope.profile(advice=False) as run:
        traced = torch.jit.trace(model, x, check_trace=False)
        outputs = [traced(x) for _ in range(3)]
    with neuronscope.profile(advice=False) as eager:
        expected = model(x)

    assert torch.equal(outputs[-1], expected)
    assert [(program.name, program.calls) for program in run.programs] == [("TransformerEncoderLayer", 3)]
    assert run.summary.model_flops == eager.summary.model_flops


def test_a_convolution_that_is_traced_in_a_profile_reads_its_input():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval(), torch.randn(1, 3, 5, 5)

    with neuronscope.profile(advice=False):
        traced = torch.jit.trace(model, x)

    assert torch.equal(traced(x + 1), model(x + 1))


def test_a_scripted_function_may_compute_with_sizes():
    x = torch.randn(2, 3)
    traced = torch.jit.trace(
        lambda x: x @ x.mT / x.size(1) ** 0.5 + 3 * x.size(0) + 3 * x.size(1), x, check_trace=False
    )

    with neuronscope.profile(advice=False):
        output = traced(x)

    assert torch.equal(output, traced(x))


def test_a_scripted_model_trains():
    model = torch.jit.script(nn.Linear(8, 4))

    with neuronscope.profile(advice=False) as run:
        model(torch.randn(3, 8)).sum().backward()

    assert run.summary.model_flops == 2 * (2 * 3 * 8 * 4)  # The forward product, and the weight's gradient.


def test_a_module_may_compare_whole_tensors():
    with neuronscope.profile(advice=False) as run:
        Calls(lambda _, x: x if torch.equal(x, x + 1) else x @ x.mT)(torch.randn(2, 3))

    assert run.summary.model_flops == 2 * 2 * 3 * 2
