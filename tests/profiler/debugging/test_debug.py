import math
import shlex
import weakref
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import neuronscope
from helpers import ROOT, Calls, awkwardly_named, mlp
from neuronscope.profiler.debugging.execution import DebugExecution

MODEL = """
from collections import OrderedDict
import torch
from torch import nn

def build():
    layers = OrderedDict((name, nn.Linear(512, 512)) for name in ("first", "spiky", "last"))
    layers["first"].weight.data[0] = layers["first"].bias.data[0] = 0
    layers["spiky"].weight.data[:, 0] = 8  # It meets only zeros, and takes the range of every row.
    return nn.Sequential(layers), torch.randn(16, 512)

def masked():
    return (lambda x: x[x > 0].log().sum() + (x - 9).sqrt()), torch.randn(8)

class Loss(nn.Linear):
    def forward(self, x):
        return self.loss(super().forward(x))

def training(loss):
    model = Loss(8, 8)
    model.loss = loss
    return model, torch.randn(4, 8)

root = lambda: training(lambda y: torch.where(y > 0, y.sqrt(), 0).mean())
faint = lambda: training(lambda y: (y * 1e-5).mean() * 1e-2 + 1)
"""


@pytest.fixture
def model():
    Path("model.py").write_text(MODEL)
    return "model.py:build"


def scaling(*factors):
    layers = nn.Sequential(OrderedDict((f"by{index}", nn.Linear(4, 4, bias=False)) for index in range(len(factors))))
    for layer, factor in zip(layers, factors, strict=True):
        layer.weight.data = torch.eye(4) * factor
    return layers


def found_in(function, *inputs, **options):
    return neuronscope.debug(function, inputs, **options)


@pytest.mark.hub
def test_gpt2_in_fp16_blames_the_projection(cli):
    found = cli(
        "debug", f"{ROOT}/examples/overflow.py:build", "--dtype", "fp16", "--json", "--no-advice", status=1
    ).json()

    modules = [found[role]["module"].removeprefix("transformer.") for role in ("first_inf", "cause", "first_nan")]
    assert modules == ["h.2.mlp.act", "h.2.mlp.c_proj", "h.3.ln_1"]
    assert found["is_first_inf_harmless"]


def test_an_absorbed_overflow_is_harmless_and_the_first_nan_is_a_symptom():
    def forward(self, x):
        return self.norm(self.grow((x * 1000).pow(3).tanh()))

    found = found_in(Calls(forward, grow=scaling(300, 300), norm=nn.LayerNorm(4)), torch.ones(1, 4), dtype="fp16")

    assert (found.first_inf.op, found.cause.module, found.first_nan.module) == ("aten.pow", "grow.by1", "norm")
    assert (found.cause.kind, found.cause.limit, found.cause.inputs[0].high) == ("overflow", 65504, 300)
    assert "90,000" in found.cause.explanation
    assert "test_debug.py" in found.cause.source
    assert found.passed is False
    assert found.drift.query("module == 'grow.by1'")["overflow_share"].item() == 1


X = torch.tensor([[1.0, 2.0, -3.0, 100.0]])


@pytest.mark.parametrize(
    ("function", "cause", "kind"),
    [
        # The mask's -Inf and the overflow's +Inf share a tensor, and only the second spoils the softmax.
        (lambda x: (torch.zeros_like(x).masked_fill(x < 0, -math.inf) + x.exp()).softmax(-1), "exp", "overflow"),
        # Both faults reach the slice in one tensor.
        (lambda x: torch.cat([x.exp(), x.log()], 1)[:, 4:] * 2, "log", "invalid"),
        (lambda x: torch.where(x < 50, x.exp(), x).tanh() + 1 / (x - 2), "reciprocal", "invalid"),
        # An operand holds a harmless Inf, and the operator fails on another element.
        (lambda x: (x.exp() - 1).sqrt().clamp_max(9), "sqrt", "invalid"),
        (lambda x: x.masked_fill(x < 999, -math.inf).softmax(-1), "_softmax", "invalid"),
        (lambda x: x.clone().sub_(2).log_().add_(1), "log_", "invalid"),
    ],
)
def test_the_cause_is_the_fault_that_spoils_the_output(function, cause, kind):
    found = found_in(function, X)

    assert (found.cause.op, found.cause.kind) == (f"aten.{cause}", kind)


def test_faults_that_never_reach_the_output_pass():
    found = found_in(lambda x: torch.where(x > 0, x.log(), 0).masked_fill(x < 0, -math.inf).softmax(-1), X)

    assert (found.passed, found.cause, found.first_nan.op) == (True, None, "aten.log")


@pytest.mark.parametrize("options", [{}, {"auto_cast": "matmult"}, {"quantize": "int8"}, {"dtype": "bf16"}, {"tp": 2}])
def test_a_bad_weight_or_input_is_named(options):
    layers, x = mlp(), torch.randn(2, 64)
    bad_input = found_in(layers, x.index_fill(1, torch.tensor(3), math.inf), **options).cause
    layers[2].weight.data[5, 7] = math.nan
    bad_weight = found_in(layers, x, **options).cause

    assert (bad_input.kind, bad_input.op, bad_input.module) == ("input", "aten.linear", "0")
    assert (bad_weight.kind, bad_weight.op, bad_weight.module) == ("weight", "aten.linear", "2")
    assert "2.weight holds 1 NaN" in bad_weight.explanation


def test_an_overflow_in_a_cast_belongs_to_the_layer_that_keep_mends():
    found = found_in(scaling(1000, 1000, 1e-3), torch.ones(1, 4), auto_cast="matmult", auto_cast_type="fp16")

    assert (found.cause.op, found.cause.module, found.cause.kind) == ("aten.linear", "by2", "overflow")
    assert [(trial.change, trial.error.relative_error) for trial in found.keep_trials] == [("--keep by2", 0)]


def test_keep_gives_a_cast_model_its_own_weights_back():
    layers, x = scaling(1e5, 1), torch.full((1, 4), 2.0**-10)
    found = found_in(layers, x, dtype="fp16")

    assert (found.cause.kind, found.cause.module) == ("weight", "by0")
    assert found.keep_trials[0].error.relative_error < 2**-10
    assert layers[0].weight.dtype == torch.float32


def test_own_error_is_told_from_inherited():
    # BF16 has 8 significant bits, so it rounds the first weight to 1, and holds the second exactly.
    found = found_in(scaling(1 + 2**-9, 2), torch.ones(1, 4), dtype="bf16")
    error = 2**-9 / (1 + 2**-9)

    assert list(found.drift["own_error"]) == pytest.approx([error, 0])
    assert list(found.drift["inherited_error"]) == pytest.approx([0, error])
    assert list(found.drift["output_share"]) == [1, 0]
    assert found.error.relative_error == pytest.approx(error)


def test_values_flushed_to_zero_are_counted():
    found = found_in(lambda x: x * x, torch.tensor([1e-4, 1.0, 0.0, 2.0]), dtype="fp16")  # FP16 ends at 6e-8.

    assert list(found.drift["flushed_share"]) == [0.25]


def test_a_small_branch_counts_for_little_in_a_residual_stream():
    model = Calls(lambda self, x: self.main(x) + self.branch(x), main=scaling(64 + 2**-4), branch=scaling(1 + 2**-9))

    assert list(found_in(model, torch.ones(1, 4), auto_cast="matmult").modules_to_spare["module"]) == [
        "main.by0",
        "branch.by0",
    ]


def test_dropout_draws_the_same_numbers_in_the_reference():
    assert (
        found_in(nn.Sequential(scaling(2), nn.Dropout(0.5)), torch.ones(64, 4), dtype="bf16").error.relative_error == 0
    )


@pytest.mark.parametrize("rounding", ["--quantize int4", "--dtype bf16", "--auto-cast all"])
def test_a_trial_gives_what_its_options_give(cli, model, rounding):
    found = cli("debug", model, *rounding.split(), "--json", "--no-advice").json()
    trial = found["keep_trials"][0]
    again = cli("debug", model, *rounding.split(), *shlex.split(trial["change"]), "--json", "--no-advice").json()
    run = cli("run", model, *rounding.split(), *shlex.split(trial["change"]), "--json", "--no-advice").json()

    assert trial["error"]["relative_error"] == again["error"]["relative_error"] < found["error"]["relative_error"]
    assert trial["latency_s"] == run["summary"]["latency_s"] > found["summary"]["latency_s"]
    assert trial["modules"] == ["spiky"] or rounding != "--quantize int4"


def test_the_tolerance_sets_the_exit_status(cli, model):
    assert "over the tolerance" in cli("debug", model, "--quantize", "int4", "--tolerance", "5%", status=1).out
    assert "within the tolerance" in cli("debug", model, "--quantize", "int4", "--tolerance", "10").out
    assert "--tolerance takes" in cli("debug", model, "--tolerance", "tight", status=2).err
    assert "needs values" in cli("debug", model, "--tolerance", "1%", "--shape-only", status=2).err
    assert cli("debug", model, "--shape-only", "--json").json()["passed"] is None


def test_dump_saves_the_chosen_results(cli, model):
    cli("debug", model, "--dump", "spiky", "--dump", "la*", "--json")
    saved = safetensors.torch.load_file("model-build-dump.safetensors")
    layers, x = mlp(), torch.randn(2, 64)

    assert {name: list(tensor.shape) for name, tensor in saved.items()} == {
        "spiky.linear": [16, 512],
        "last.linear": [16, 512],
    }
    assert found_in(layers, x, dump="gelu").tensors["1.gelu"].equal(layers[:2](x))
    assert "Did you mean spiky" in cli("debug", model, "--dump", "spikey", status=2).err


def test_tensors_are_dropped_when_dead(monkeypatch):
    made = []
    most_alive = []
    attempt = DebugExecution.attempt

    def counting(self, position, load=None):
        results = attempt(self, position, load)
        made.extend(weakref.ref(tensor) for tensor in results)
        most_alive.append(sum(tensor() is not None for tensor in made))
        return results

    monkeypatch.setattr(DebugExecution, "attempt", counting)
    found_in(nn.Sequential(*(nn.Tanh() for _ in range(5))), torch.randn(64), dtype="bf16")
    when_shallow = max(most_alive)
    found_in(nn.Sequential(*(nn.Tanh() for _ in range(50))), torch.randn(64), dtype="bf16")

    assert max(most_alive) == when_shallow


def test_unsupported_operators_are_listed_with_their_lines(cli, model):
    found = cli("debug", "model.py:masked", "--json", status=1).json()
    text = cli("debug", "model.py:masked", status=1).out

    (row,) = found["unsupported_operators"]
    assert (row["op"], row["reason"], Path(row["source"]).name) == ("aten.index", "data-dependent shape", "model.py:13")
    assert found["supported_share"] == 6 / 7
    assert "6 of 7 operators" in text
    assert row["code"] == "EMOD025"
    assert "data-dependent shape (EMOD025)" in text
    assert "not the verdict of AWS's compiler" in text
    assert cli("view", "model-masked-debug.nstrace", "--output-format", "json").json()["cause"] == found["cause"]


def test_a_training_step_is_checked_by_its_gradients(cli, model):
    root = cli("debug", "model.py:root", "--phase", "train", "--json", status=1).json()
    faint = cli(
        "debug", "model.py:faint", "--phase", "train", "--dtype", "fp16", "--tolerance", "1%", "--json", status=1
    ).json()

    assert root["cause"]["op"] == "aten.sqrt_backward"  # The NaN of the forward pass is masked, and harmless.
    assert faint["error"]["relative_error"] == 1  # They are all flushed to zero.


def test_a_folded_batch_norm_keeps_its_name():
    layers, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.ReLU()).eval(), torch.randn(1, 2, 4)
    layers[1].running_var.fill_(4)
    torch.testing.assert_close(found_in(layers, x, dump="1").tensors, {"0.convolution+1.batch_norm": layers[:2](x)})
    layers[1].running_var[0] = -1
    cause = found_in(layers, x).cause

    assert (cause.op, cause.module) == ("aten.batch_norm", "1")


def test_the_report_draws_the_error_along_the_depth(browser):
    layers = awkwardly_named()
    layers[0].weight.data *= 1e5
    found_in(layers, torch.randn(2, 512), dtype="fp16").export_html("debug.html")
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.goto(Path("debug.html").resolve().as_uri())

    assert page.evaluate("document.querySelector('#drift-chart').data.map(line => line.x.length)") == [2, 2]
    assert "<img src=x" in page.inner_text("#debug h1")
    assert "add --keep" in page.inner_text("#debug .conclusion")
    assert (errors, page.locator("#debug img").count()) == ([], 0)
