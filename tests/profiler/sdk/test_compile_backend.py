import copy
import tomllib
from importlib.metadata import EntryPoint

import pytest
import torch
from torch import nn

import neuronscope
from helpers import ROOT


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout())

    def forward(self, x):
        return self.layers(x)


@pytest.fixture
def backend():
    """This is what PyTorch loads for the name `neuronscope`."""
    torch.compiler.reset()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    return EntryPoint("neuronscope", declared["torch_dynamo_backends"]["neuronscope"], "").load()


def test_a_profile_gets_the_program_that_trace_gives_for_each_shape(backend):
    model, x = Net().eval(), torch.randn(4, 6)
    compiled = torch.compile(model, backend=backend, options={"auto_cast": "all"})
    traced = neuronscope.trace(model, x, auto_cast="all")
    with neuronscope.profile(advice=False) as expected:
        result = traced(x)
    with neuronscope.profile(advice=False) as run:
        assert torch.equal(compiled(x), result)
        compiled(x)
        compiled(x[:3])

    assert list(run.executions["program"].str[:3]) == ["Net"] * 3
    assert len(run.programs) == 2
    assert run.summary == expected.summary
    assert set(run.ops["module"]) == set(expected.ops["module"])


def test_training_computes_as_pytorch_does_and_says_what_is_not_timed(backend):
    model, x = Net(), torch.randn(4, 6)
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend)
    torch.manual_seed(1)
    reference(x).square().sum().backward()
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="backward pass .* is not in the profile"):
        compiled(x).square().sum().backward()
    with torch.no_grad():
        reference(x), compiled(x)

    torch.testing.assert_close(model.layers[0].weight.grad, reference.layers[0].weight.grad)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_layer_that_dynamo_skips_is_compiled_and_a_call_without_a_graph_is_told(backend):
    layer = nn.Linear(6, 5)
    layer.compile(backend=backend)
    with neuronscope.profile(advice=False) as run, torch.no_grad():
        layer(torch.randn(4, 6))
        with pytest.warns(UserWarning, match="found no graph"):
            torch.compile(lambda x: x, backend=backend)(1)

    assert [program.summary.model_flops for program in run.programs] == [2 * 4 * 6 * 5]


@pytest.mark.usefixtures("backend")
def test_under_inspect_aws_names_its_backend_neuron(inspecting):
    def function(x):
        x = x @ x
        torch._dynamo.graph_break()
        return x.relu()

    script, x = inspecting(instance="trn1.2xlarge"), torch.randn(4, 4)
    compiled = torch.compile(function, backend="neuron", options={"compiler_args": "--fast"})

    torch.testing.assert_close(compiled(x), function(x))
    assert [(item.hardware.instance, item.model_flops) for item in script.executions()] == [
        ("trn1.2xlarge", 2 * 4**3),
        ("trn1.2xlarge", 0),
    ]
    assert script.said == ["Compiler flags that are not emulated, and were skipped: --fast."]
