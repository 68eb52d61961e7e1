"""Repeated layers are compiled and emulated once, and the trace is that of the plain way to the last digit."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn

import neuronscope
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.runtime.compiler.pipeline import compile_graph
from neuronscope.runtime.emulator.cores.kinds import core_of
from neuronscope.runtime.emulator.record import emulate
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.options import device_for, parse_options
from zoo import write_config

LAYERS = 7


def copied_nodes(graph, **options):
    """Check a graph's trace against the plain one, and count the nodes that were copied and not compiled."""
    options = parse_options({"instance": "trn1.32xlarge"} | options)
    core = core_of(device_for(options))
    program = compile_graph(graph, options, core)
    trace, plain = emulate(program), emulate(compile_graph(graph, options, core, every_layer=True))
    assert trace.manifest == plain.manifest
    for name, table in plain.tables.items():
        assert trace.tables[name].equals(table), name
    return sum(bool(counted.original) for stage in program.stages for kernel in stage.kernels for counted in kernel)


@pytest.mark.parametrize(
    ("name", "changes", "phase", "options"),
    [
        ("llama", {}, "decode", {"tp": 3, "quantize": "int8", "kv_dtype": "fp8", "sampling": "device"}),
        ("llama", {}, "prefill", {"tp": 2, "pp": 3, "auto_cast": "all", "keep": "lm_head"}),
        ("mixtral", {}, "prefill", {"tp": 2, "ep": 2}),
        ("gemma2", {"num_hidden_layers": 12}, "decode", {"instance": "p4d.24xlarge", "tp": 2}),
        ("bert", {}, "forward", {"instance": "inf1.6xlarge", "pp": 2, "fusion": False}),
        ("whisper", {"decoder_layers": LAYERS}, "decode", {"quantize": "int4"}),
        ("mamba", {}, "forward", {"tp": 2}),
        ("resnet", {"depths": [1, 8]}, "forward", {"auto_cast": "matmult", "quantize": "int8"}),
    ],
)
def test_real_architectures_give_the_plain_trace(name, changes, phase, options):
    folder = write_config(Path(name), name, **(changes or {"num_hidden_layers": LAYERS}))
    seq = None if name in ("resnet", "whisper") or phase == "decode" else 6
    graph, _ = GraphLoader().load(Request(model=str(folder), phase=phase, seq=seq), 1)

    assert copied_nodes(graph, **options) > 0


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Stack(nn.Module):
    """Each step takes the model, a layer's number and its input. `finish` takes all the layers' results."""

    def __init__(self, step=lambda self, at, x: self.layers[at](x), finish=lambda results: results[-1], width=8):
        super().__init__()
        self.layers = nn.ModuleList(Block(width, 3 * width) for _ in range(LAYERS))
        self.shared = nn.Linear(width, width)
        self.step, self.finish = step, finish

    def forward(self, x):
        self.results = [x]
        for at in range(LAYERS):
            self.results.append(self.step(self, at, self.results[-1]))
        return self.finish(self.results)


def graph_of(model, *shape):
    return capture(model.eval(), (torch.randn(*shape),), {}, shape_only=True).graph


def test_only_three_layers_and_the_last_are_compiled():
    # The first layer is one of its own, as it reads an input. Each has two products, a ReLU and a sum.
    assert copied_nodes(graph_of(Stack(), 2, 8)) == (LAYERS - 1 - 3 - 1) * 4


@pytest.mark.parametrize(
    ("stack", "options"),
    [
        ({"step": lambda self, at, x: self.layers[at](x) / (at + 2)}, {}),
        ({"step": lambda self, at, x: self.shared(self.layers[at](x))}, {}),
        ({"step": lambda self, at, x: self.layers[at](x) + self.results[max(at - 2, 0)]}, {}),
        ({"step": lambda self, at, x: self.layers[at](x) + self.results[at // 2]}, {}),
        ({"finish": lambda results: results[-1] + results[4]}, {}),
        ({"finish": lambda results: results[-1] + results[3]}, {}),
        ({"finish": lambda results: results[1:]}, {}),
        ({}, {"auto_cast": "all", "keep": "layers.5.*"}),
    ],
    ids=["scale", "shared", "skip", "growing skip", "late tap", "early tap", "all returned", "kept"],
)
def test_layers_that_only_look_alike_are_all_compiled(stack, options):
    assert copied_nodes(graph_of(Stack(**stack), 2, 8), **options) == 0


def test_seeded_layers_of_random_operators_give_the_plain_trace():
    operators = [
        lambda self, at, x: self.layers[at].down(self.layers[at].up(x)),
        lambda self, at, x: x.sort().values,
        lambda self, at, x: x.softmax(-1),
        lambda self, at, x: x * x.square().mean(-1, keepdim=True).rsqrt(),
        lambda self, at, x: x + self.results[0],
        lambda self, at, x: x * self.shared.bias.exp(),
        lambda self, at, x: x.mul_(2),
        lambda self, at, x: x.flip(0) + x,
    ]
    rng = random.Random(0)
    copied = []
    for _ in range(8):
        chosen = rng.sample(operators, 3)

        def step(self, at, x, chosen=chosen):
            x = self.layers[at](x)
            for operator in chosen:
                x = operator(self, at, x)
            return x

        with torch.device("meta"):  # These rows do not all fit in SBUF.
            graph = graph_of(Stack(step, width=1024), 2048, 1024)
        copied.append(copied_nodes(graph, tp=rng.choice([1, 2, 8]), auto_cast=rng.choice(["none", "matmult", "all"])))

    assert sum(map(bool, copied)) >= len(copied) / 2


def test_the_executor_computes_every_layer_with_its_own_weights():
    model, x = Stack(), torch.randn(2, 8)

    torch.testing.assert_close(neuronscope.trace(model, x, tp=2)(x), model(x))
