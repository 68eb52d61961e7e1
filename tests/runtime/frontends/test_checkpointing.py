"""A model's own activation checkpoints, and a loop's own clipping, reach its graph."""

from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts
from training_steps import step_of

import neuronscope
from helpers import Calls
from neuronscope.profiler.recording import eager_code
from neuronscope.runtime.frontends.models.loader import capture_source, find_source
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.pytorch.checkpoints import POLICY_NOTE
from neuronscope.runtime.frontends.stored.program_file import read_program, save_program
from neuronscope.traces.settings.options import Options
from zoo import write_config, write_model

MATMULS = ("aten.linear", "aten.addmm")


def checkpoints_of(graph):
    """Return the checkpoint of each linear layer, numbered from 0 in the order of the layers."""
    found = [node.checkpoint for node in graph.nodes if node.op in MATMULS]
    numbers = [number for number in dict.fromkeys(found) if number is not None]
    return [None if number is None else numbers.index(number) for number in found]


def five_layers(use_reentrant):
    """The second and third layers share a checkpoint, with another inside it. The fourth has its own."""
    call = partial(checkpoint, use_reentrant=use_reentrant)
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(x):
        x = call(lambda y: call(layers[2], layers[1](y).relu()), layers[0](x))
        return layers[4](call(layers[3], x)).sum()

    return forward, layers


@pytest.fixture
def recorded_steps(monkeypatch):
    steps = []
    estimate = eager_code.estimate

    def keep(graph, options):
        if graph.workload.phase == "train":
            steps.append(graph)
        return estimate(graph, options)

    monkeypatch.setattr(eager_code, "estimate", keep)
    return steps


@pytest.mark.filterwarnings("error:None of the inputs")
@pytest.mark.parametrize("shape_only", [False, True])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_each_outermost_checkpoint_has_a_number_that_a_stored_program_keeps(use_reentrant, shape_only):
    forward, layers = five_layers(use_reentrant)
    captured = step_of(Calls(lambda _, x: forward(x), layers=layers), torch.randn(4, 8), shape_only=shape_only)
    save_program(captured, Options(), "step.nsprog")
    graph = read_program("step.nsprog")[0].graph

    assert checkpoints_of(graph) == [None, 0, 0, 1, None]
    assert not any(node.frozen for node in graph.nodes if node.op in MATMULS)
    assert graph.clips_gradients


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_loops_checkpoints_span_its_module_calls_and_its_steps_stay_one_program(recorded_steps, use_reentrant):
    forward, layers = five_layers(use_reentrant)
    optimizer = torch.optim.SGD(layers.parameters())
    with neuronscope.profile(advice=False) as run:
        for _ in range(3):
            forward(torch.randn(4, 8)).backward()
            optimizer.step()

    assert [checkpoints_of(graph) for graph in recorded_steps] == [[None, 0, 0, 1, None]]
    assert [(item.calls, item.summary.model_flops) for item in run.programs] == [(3, (2 + 4 * 3) * 2 * 4 * 8 * 8)]


def test_segments_of_a_sequence_are_checkpoints_but_for_the_last():
    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
    model = Calls(lambda self, x: checkpoint_sequential(self.layers, 3, x, use_reentrant=False), layers=layers)

    assert checkpoints_of(step_of(model, torch.randn(4, 8)).graph) == [0, 0, 1, 1, None, None]


def test_a_policy_that_is_not_followed_is_told():
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    model = Calls(
        lambda self, x: checkpoint(self.layer, x, use_reentrant=False, context_fn=policy), layer=nn.Linear(8, 8)
    )

    assert POLICY_NOTE in step_of(model, torch.randn(4, 8), shape_only=True).graph.notes


def test_a_configs_key_checkpoints_each_layer_with_and_without_weights():
    write_config(write_model(Path("tiny"), "llama"), "llama", gradient_checkpointing=True)
    source = find_source(Request(model="tiny", phase="train", seq=8))

    for shape_only in True, False:
        assert checkpoints_of(capture_source(source, shape_only=shape_only).graph) == [0] * 7 + [1] * 7 + [None]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(("use_reentrant", "shape_only"), [(False, True), (True, False)])
def test_transformers_checkpointing_is_followed(use_reentrant, shape_only):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(write_config(Path("tiny"), "llama")))
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})

    graph = step_of(model, torch.ones(1, 8, dtype=torch.long), shape_only=shape_only).graph

    assert checkpoints_of(graph) == [0] * 7 + [1] * 7 + [None]


def test_only_the_steps_that_clip_say_so(recorded_steps):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    with neuronscope.profile(advice=False) as run:
        for clips in True, False, True:
            model(torch.randn(4, 8)).sum().backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    assert [graph.clips_gradients for graph in recorded_steps] == [True, False]
    assert [item.calls for item in run.programs] == [2, 1]
