"""Generated modules give eager's outputs after every pass, and survive being stored."""

import tempfile
from pathlib import Path

import pandas as pd
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import neuronscope
from helpers import Calls
from neuronscope.runtime.compiler.attention import materialize_attention
from neuronscope.runtime.compiler.batch_norm import fold_batch_norms
from neuronscope.runtime.compiler.cast import cast
from neuronscope.runtime.compiler.constants import fold_constants
from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.fallback import place_on_host
from neuronscope.runtime.compiler.quantize import quantize_weights
from neuronscope.runtime.compiler.shard.rewrite import shard
from neuronscope.runtime.emulator.cores.kinds import core_of
from neuronscope.runtime.executor.interpreter import Interpreter
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.options import device_for
from neuronscope.traces.settings.options import Options

BATCH, TOKENS, WIDTH = 2, 5, 12


def overwriting(self, x):
    y = self.layer(x)
    y[:, 1:3].mul_(2)
    y[..., :4] = x[..., 4:8]
    return y.relu_()


def normed_convolution():
    norm = nn.BatchNorm1d(TOKENS)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv1d(TOKENS, TOKENS, 3, padding=1), norm)


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "mlp": lambda: nn.Sequential(nn.Linear(WIDTH, 20), nn.GELU(), nn.Linear(20, WIDTH)),
    "gated": lambda: nn.Sequential(nn.Linear(WIDTH, 28), nn.GLU(), nn.Linear(14, WIDTH, bias=False)),
    "block": lambda: nn.TransformerEncoderLayer(WIDTH, 3, 16, batch_first=True),
    "norm": lambda: nn.LayerNorm(WIDTH),
    "convolution": normed_convolution,
    "residual": lambda: Calls(lambda self, x: x + self.layer(x.softmax(1)), layer=nn.Linear(WIDTH, WIDTH)),
    "in place": lambda: Calls(overwriting, layer=nn.Linear(WIDTH, WIDTH)),
    "constant": lambda: Calls(
        lambda self, x: x @ self.layer.weight.tanh() + torch.arange(WIDTH).cos(), layer=nn.Linear(WIDTH, WIDTH)
    ),
    "dead": lambda: Calls(lambda self, x: (self.layer(x), x.flip(1))[1], layer=nn.Linear(WIDTH, 3)),
    "views": lambda: Calls(lambda self, x: x.transpose(1, 2).reshape(x.shape)[:, :1].expand_as(x) + x.double().float()),
    "recurrent": lambda: Calls(lambda self, x: self.layer(x)[0], layer=nn.GRU(WIDTH, WIDTH, batch_first=True)),
}
MODULES = st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=5)


def built(names):
    torch.manual_seed(0)
    return nn.Sequential(*(LAYERS[name]() for name in names)).eval(), torch.randn(BATCH, TOKENS, WIDTH)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(MODULES, st.sampled_from([2, 3, 4]))
def test_every_pass_keeps_the_outputs(names, ranks):
    model, x = built(names)
    device = device_for(Options())
    captured = capture(model, (x,), {})
    other = torch.randn_like(x)
    # Each pass comes with the relative error that is allowed from then on. FP16 has 11 bits, and int8 has 7.
    passes = [
        (drop_dead_code, 1e-5),
        (fold_constants, 1e-5),
        (fold_batch_norms, 1e-5),
        (fold_constants, 1e-5),
        (lambda graph: shard(graph, ranks), 1e-5),
        (materialize_attention, 1e-5),
        (lambda graph: place_on_host(graph, core_of(device)), 1e-5),
        (lambda graph: cast(fold_constants(graph), "all", "fp16", None), 2**-7),
        (lambda _: quantize_weights(fold_constants(captured.graph), "int8", None, device), 2**-4),
    ]
    graph = captured.graph
    expected = model(other).detach()
    for number, (compiler_pass, limit) in enumerate(passes):
        graph = compiler_pass(graph)
        (output,) = Interpreter(graph, captured.values, ranks).run([other.clone()])

        assert (output - expected).norm() <= limit * expected.norm(), number


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(MODULES, st.sampled_from([{}, {"tp": 2}, {"quantize": "int4"}, {"auto_cast": "all", "fusion": False}]))
def test_programs_and_traces_come_back_as_they_were_saved(names, options):
    model, x = built(names)
    compiled = neuronscope.trace(model, x, **options)
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(Path(folder, "m.nsprog"))
        with neuronscope.profile() as run:
            assert neuronscope.load_program(Path(folder, "m.nsprog"))(x).equal(compiled(x))
        run.save(Path(folder, "m.nstrace"))
        loaded = neuronscope.load(Path(folder, "m.nstrace"))

    assert loaded.programs[0].summary == loaded.programs[1].summary == run.summary
    assert loaded.findings == run.findings
    pd.testing.assert_frame_equal(loaded.ops, run.ops)
