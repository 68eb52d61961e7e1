"""A function costs what its built-in operator does, however the model writes it out."""

import math
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F

import neuronscope
from helpers import Calls, graph_of, meta, op_names, profiled, tables_of
from neuronscope.runtime.compiler.training.loss import with_loss
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.traces.settings.workload import Workload
from neuronscope.viewer.wording.operators import explain_bound

WIDTH, EPS = 768, 1e-6
LAST = {"dim": -1, "keepdim": True}


def llama(x, w, b):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(**LAST) + EPS)).to(x.dtype)


def gemma(x, w, b):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(**LAST) + EPS) * (1.0 + w.float())).type_as(x)


def two_pass_layer_norm(x, w, b):
    centred = x - x.mean(**LAST)
    return w * (centred / torch.sqrt(centred.pow(2).mean(**LAST) + EPS)) + b


def one_pass_layer_norm(x, w, b):
    mean = x.sum(**LAST) / WIDTH
    scale = torch.rsqrt((x * x).sum(**LAST) / WIDTH - mean**2 + EPS) * w
    return x * scale + (b - mean * scale)


def var_mean_layer_norm(x, w, b):
    variance, mean = torch.var_mean(x, correction=0, **LAST)
    return torch.addcmul(b, (x - mean) * (variance + EPS).rsqrt(), w)


def stable_softmax(x, w, b):
    exponentials = (x - x.max(**LAST).values.detach()).exp()
    return exponentials / exponentials.sum(**LAST)


def stable_log_softmax(x, w, b):
    shifted = x - x.amax(**LAST)
    return shifted - shifted.exp().sum(**LAST).log()


def of_x(function):
    return lambda x, w, b: function(x)


BUILT_IN = {
    "gelu": of_x(F.gelu),
    "silu": of_x(F.silu),
    "mish": of_x(F.mish),
    "hardswish": of_x(F.hardswish),
    "relu": of_x(F.relu),
    "sigmoid": of_x(torch.sigmoid),
    "rms_norm": lambda x, w, b: F.rms_norm(x, (WIDTH,), w, EPS),
    "layer_norm": lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b, EPS),
    "softmax": of_x(lambda x: x.softmax(-1)),
    "log_softmax": of_x(lambda x: x.log_softmax(-1)),
}
WRITTEN_OUT = {
    "gelu tanh": of_x(lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "gelu fast": of_x(lambda x: (torch.tanh((1 + x * 0.044715 * x) * x * 0.7978845608) + 1) * x / 2),
    "gelu erf": of_x(lambda x: (x.float() * 0.5 * (1 + torch.erf(x.float() / 2**0.5))).to(x.dtype)),
    "gelu quick": of_x(lambda x: x * torch.sigmoid(1.702 * x)),
    "gelu squared-relu": of_x(lambda x: F.relu(x).square()),
    "gelu soft-cap": of_x(lambda x: torch.tanh(x / 30) * 30),
    "silu exp": of_x(lambda x: x / (1 + torch.exp(-x))),
    "silu in-place": of_x(lambda x: x.neg().exp_().add_(1).reciprocal_().mul_(x)),
    "mish product": of_x(lambda x: x * torch.tanh(F.softplus(x))),
    "hardswish clamp": of_x(lambda x: x * (x + 3).clamp(0, 6) / 6),
    "relu clamp": of_x(lambda x: x.clamp(min=0)),
    "relu where": of_x(lambda x: torch.where(x > 0, x, torch.zeros_like(x))),
    "sigmoid exp": of_x(lambda x: 1 / (1 + torch.exp(-x))),
    "rms_norm llama": llama,
    "rms_norm gemma": gemma,
    "rms_norm t5": lambda x, w, b: w * (x * torch.rsqrt(x.float().pow(2).mean(**LAST) + EPS)).to(w.dtype),
    "rms_norm sqrt": lambda x, w, b: w * x / ((x * x).mean(-1) + EPS).sqrt().unsqueeze(-1),
    "rms_norm norm": lambda x, w, b: x / (x.norm(**LAST) * WIDTH**-0.5 + EPS) * w,
    "rms_norm normalize": lambda x, w, b: F.normalize(x, dim=-1) * WIDTH**0.5 * w,
    "layer_norm two-pass": two_pass_layer_norm,
    "layer_norm one-pass": one_pass_layer_norm,
    "layer_norm var_mean": var_mean_layer_norm,
    "layer_norm std": lambda x, w, b: w * (x - x.mean(**LAST)) / (x.std(**LAST) + EPS) + b,
    "softmax stable": stable_softmax,
    "softmax plain": of_x(lambda x: x.exp() / x.exp().sum(**LAST)),
    "softmax logsumexp": of_x(lambda x: (x - x.logsumexp(**LAST)).exp()),
    "log_softmax stable": stable_log_softmax,
    "log_softmax logsumexp": of_x(lambda x: x - x.logsumexp(**LAST)),
    "log_softmax log": of_x(lambda x: x.softmax(-1).log()),
}


def layer(function, *, between_matmuls, width=WIDTH):
    with torch.device("meta"):
        members = {"w": nn.Parameter(torch.ones(width)), "b": nn.Parameter(torch.ones(width))}
        middle = Calls(lambda self, x: function(x, self.w, self.b), **members)
        return nn.Sequential(nn.Linear(256, width), middle, nn.Linear(width, 256)) if between_matmuls else middle


def step_of(model, x):
    graph = capture(model, (x,), {}, trains=True, shape_only=True).graph
    return with_loss(replace(graph, workload=Workload("train")))


def device_times_s(function):
    block = layer(function, between_matmuls=True)
    forward = graph_of(block, meta(4096, 256), shape_only=True)
    step = step_of(block, meta(4096, 256))
    alone = layer(function, between_matmuls=False).bfloat16()
    runs = {
        "alone": profiled(alone, meta(4096, WIDTH, dtype=torch.bfloat16)),
        "after a matmul": tables_of(forward, auto_cast="matmult"),
        "--tp": tables_of(forward, auto_cast="all", tp=2),
        "training": tables_of(step, auto_cast="matmult"),
    }
    return {name: run.summary.device_time_s for name, run in runs.items()}


@cache
def built_in_times_s(name):
    return device_times_s(BUILT_IN[name])


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_written_out_function_takes_the_time_of_the_built_in(name):
    assert device_times_s(WRITTEN_OUT[name]) == pytest.approx(built_in_times_s(name.split()[0]), rel=0.1)


def channels_first(x, w, b):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return w[:, None, None] * ((x - mean) / torch.sqrt(variance + EPS)) + b[:, None, None]


def groups(x, w, b):
    rows = x.view(len(x), 8, -1)
    rows = (rows - rows.mean(**LAST)) / (rows.var(**LAST) + EPS).sqrt()
    return rows.view_as(x) * w[:, None, None] + b[:, None, None]


@pytest.mark.parametrize(
    ("written_out", "built_in"),
    [
        (channels_first, lambda x, w, b: F.layer_norm(x.permute(0, 2, 3, 1), (96,), w, b)),
        (groups, lambda x, w, b: F.group_norm(x, 8, w, b)),
    ],
)
def test_norms_of_images(written_out, built_in):
    written, built = (
        profiled(layer(function, between_matmuls=False, width=96), meta(4, 96, 64, 64)).summary.device_time_s
        for function in (written_out, built_in)
    )

    assert written == pytest.approx(built, rel=0.1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.abs().sum(**LAST),
        lambda x: x * torch.rsqrt(x.pow(4).mean(**LAST)),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1)),  # Each row's statistic scales a column.
        lambda x: (x - x.mean(0, keepdim=True)) / x.std(**LAST),
        lambda x: x * x.T.sigmoid(),
        lambda x: x[:32] * x[32:].sigmoid(),
        lambda x: (gate := x.sigmoid(), x * gate),
        lambda x: (scale := x.pow(2).mean(**LAST).rsqrt(), x * scale),
        lambda x: (gate := x.sigmoid(), x.copy_(x.T.clone()), x * gate)[-1],
    ],
)
def test_what_only_resembles_one_function_pays_for_each_operator(function):
    ops = profiled(function, meta(64, 64)).ops

    assert list(ops["engine_flops"] > 0) == list(ops["flops"] > 0)


def test_a_scale_and_a_bias_for_each_row_are_free_only_before_the_function():
    def instructions(function):
        return (profiled(function, meta(128, 64), meta(128, 1), meta(128, 1)).ops["engine_flops"] > 0).sum()

    assert instructions(lambda x, scale, bias: (x * scale + bias).exp()) == 1
    assert instructions(lambda x, scale, bias: (x + bias).exp() * scale) == 2
    assert instructions(lambda x, scale, bias: (x * scale).sigmoid() * x) == 2


def test_a_bias_that_is_added_by_hand_costs_what_a_layers_own_does():
    members = {"w": nn.Parameter(meta(WIDTH, 128)), "b": nn.Parameter(meta(WIDTH))}
    written, built = (
        profiled(Calls(function, **members), meta(4096, 128), auto_cast="matmult").ops["engine_flops"].sum()
        for function in (
            lambda self, x: F.gelu(x @ self.w.T + self.b),
            lambda self, x: F.gelu(F.linear(x, self.w, self.b)),
        )
    )

    assert written == built == 2 * 4096 * 128 * WIDTH + 4096 * WIDTH


def test_a_softmax_of_one_number_has_no_rows():
    assert op_names(profiled(lambda x: x.float().softmax(0), meta(dtype=torch.bfloat16)))[-1] == "aten._softmax"


def test_the_rows_are_the_models_own_and_say_where_their_arithmetic_went():
    run = profiled(lambda x: x * torch.sigmoid(1.702 * x), meta(128, 64))
    scale, sigmoid, product = run.ops.iloc[:3].astype(object).where(run.ops.notna(), None).to_dict("records")

    assert op_names(run) == ["aten.mul", "aten.sigmoid", "aten.mul"]
    assert (sigmoid["engine"], sigmoid["engine_flops"]) == ("scalar", 128 * 64)
    assert (scale["flops"], scale["engine_flops"], scale["hbm_bytes"]) == (128 * 64, 0, 128 * 64 * 4)
    assert "folded into another instruction" in explain_bound(product, run.record)


def test_a_device_that_lacks_the_built_in_still_trains_its_spelling(tmp_path):
    path = tmp_path / "npu.toml"
    path.write_text('bandwidth_gb_per_s = 50\nmemory_gib = 4\nunsupported_ops = ["rms_norm"]\n[peak_tflops]\nfp32 = 1')
    ops = tables_of(step_of(layer(llama, between_matmuls=True), meta(8, 256)), instance=path).ops

    assert "aten.rms_norm_backward" in list(ops["op"])
    assert ops["host_reason"].isna().all()


def test_values_are_those_of_the_models_own_spelling():
    x, w, b = torch.randn(3, WIDTH), torch.randn(WIDTH), torch.randn(WIDTH)
    model = Calls(lambda self, x: one_pass_layer_norm(x, self.w, self.b), w=nn.Parameter(w), b=nn.Parameter(b))

    assert torch.equal(neuronscope.trace(model, x)(x), model(x))
