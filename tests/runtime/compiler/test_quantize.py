import pytest
import torch
from torch import nn

import neuronscope
from helpers import meta, mlp, only_row, op_names, profiled
from neuronscope.runtime.executor.rounding import quantize
from neuronscope.runtime.ir.patterns import matcher
from zoo import write_config, write_model

BF16 = torch.bfloat16


def layer(inner=4096, columns=2048):
    return nn.Linear(inner, columns, bias=False, dtype=BF16, device="meta")


@pytest.mark.parametrize(
    ("name", "row_bytes"),
    [
        ("int8", 4096 + 4),
        ("fp8", 4096 + 4),
        ("int4", 4096 // 2 + 4096 // 128 * 2),
        ("mxfp8", 4096 + 4096 // 32),
        ("mxfp4", 4096 // 2 + 4096 // 32),
    ],
)
def test_weights_are_stored_and_streamed_with_their_scales(name, row_bytes):
    tables = profiled(layer(), meta(1, 4096, dtype=BF16), quantize=name)

    assert tables.summary.weight_bytes == only_row(tables, "aten.linear").weight_bytes == 2048 * row_bytes


@pytest.mark.parametrize(
    ("name", "largest", "given", "stored"),
    [
        ("int8", None, [127, 0.4, -63.6], [127, 0, -64]),
        ("int4", None, [14, 2.9, -5.1], [14, 2, -6]),  # Steps of 14 / 7.
        ("fp8", 240, [480, 35, 0.001], [480, 36, 0]),  # Halved; then 17.5 lies between 16 and 18.
        ("fp8", None, [448, 35, 0.002], [448, 36, 2**-9]),
        ("mxfp8", None, [511, 35, 1], [448, 36, 1]),  # A scale of 1, and saturation.
        ("mxfp4", None, [56, 21, 19, 3, -1], [48, 24, 16, 4, 0]),  # A scale of 8.
        ("int4", None, [0, 0], [0, 0]),
        ("mxfp4", None, [0, 0], [0, 0]),
    ],
)
def test_the_values_that_each_format_gives_back(name, largest, given, stored):
    assert quantize(torch.tensor([given], dtype=torch.float32), [1], name, largest).tolist() == [stored]


@pytest.mark.parametrize(("name", "group"), [("int4", 128), ("mxfp4", 32)])
def test_an_outlier_spoils_only_its_own_group(name, group):
    weight = torch.full((group + 3, 2), 7.0 if name == "int4" else 6.0)
    expected = weight.clone()
    weight[0, 0] *= 1024
    expected[:group, 0] = torch.tensor([weight[0, 0], *[0] * (group - 1)])

    assert torch.equal(quantize(weight, [0], name), expected)


@pytest.mark.parametrize("name", ["int8", "int4", "fp8", "mxfp8", "mxfp4"])
def test_the_executor_computes_with_the_rounded_weights(name):
    model, x = nn.Conv2d(40, 3, 2), torch.randn(2, 40, 4, 4)
    rounded = quantize(model.weight.detach(), [1, 2, 3], name, 240)

    assert not torch.equal(rounded, model.weight)
    torch.testing.assert_close(
        neuronscope.trace(model, x, quantize=name)(x), nn.functional.conv2d(x, rounded, model.bias)
    )


@pytest.mark.parametrize(
    ("instance", "name", "peak_ratio"),
    [
        ("inf2.xlarge", "int8", 1),
        ("inf2.xlarge", "fp8", 1),
        ("trn2.48xlarge", "int4", 1),
        ("trn2.48xlarge", "mxfp8", 1),
        ("trn2.48xlarge", "fp8", 2),
        ("trn3.gen1-ultraserver", "fp8", 2),
        ("trn3.gen1-ultraserver", "mxfp4", 4),
    ],
)
def test_compute_gains_only_where_the_chip_has_the_arithmetic(instance, name, peak_ratio):
    model, x = layer(8192, 8192), meta(4096, 8192, dtype=BF16)
    whole, stored, both = (
        profiled(model, x, instance=instance, **options)
        for options in ({}, {"quantize": name}, {"quantize": name, "quantize_activations": True})
    )

    # Without faster arithmetic, smaller weights can save only the array's wait for them.
    hardware = whole.record.hardware
    loading_s = 8192 * 8192 * 2 / (hardware.bandwidth_bytes_per_s * hardware.constants["dma_efficiency"])
    least_s = whole.summary.device_time_s - (1 - hardware.constants["weight_overlap"]) * loading_s

    assert stored.summary.device_time_s >= least_s
    assert only_row(both, "aten.linear").ridge == pytest.approx(peak_ratio * only_row(whole, "aten.linear").ridge)
    assert (both.summary.device_time_s < least_s) == (peak_ratio > 1)
    assert any("no effect" in note.text for note in both.record.notes) == (peak_ratio == 1)


def test_quantized_activations_show_in_the_outputs():
    model, x = nn.Linear(16, 4, bias=False), torch.randn(3, 16)
    compiled = neuronscope.trace(model, x, instance="trn2.48xlarge", quantize="fp8", quantize_activations=True)

    torch.testing.assert_close(compiled(x), quantize(x, [1], "fp8", 240) @ quantize(model.weight, [1], "fp8", 240).t())


def test_patterns_match_whole_names():
    paths = ["gpt.h.2.mlp.fc", "gpt.h.21.mlp.fc", "gpt.h.2.attn", "lm_head"]
    matches = {text: [*map(matcher(text), paths)] for text in ("h.2", "h.*.mlp", "lm_head,attn", "*head", "head")}

    assert matches == {
        "h.2": [True, False, True, False],
        "h.*.mlp": [True, True, False, False],
        "lm_head,attn": [False, False, True, True],
        "*head": [False, False, False, True],
        "head": [False] * 4,
    }


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"auto_cast": "matmult"}, {"auto_cast": "all"}])
def test_keep_spares_modules_from_quantizing_and_casting(options):
    model, x = mlp(), torch.randn(2, 64)
    half = profiled(model, x, keep="2", **options)

    assert torch.equal(neuronscope.trace(model, x, keep=["0", "1", "2"], **options)(x), model(x))
    assert not torch.equal(neuronscope.trace(model, x, keep="2", **options)(x), model(x))
    assert half.ops.query("module == '2' and model_flops > 0")[["dtype", "weight_bytes"]].values.tolist() == [
        ["fp32", (128 + 1) * 64 * 4]
    ]
    assert "neuronscope.quantize" not in op_names(half)


def test_a_pattern_that_matches_nothing_is_an_error(cli):
    assert "Did you mean head" in cli("run", "--quantize", "int8", "--keep", "haed", "--shape-only", status=2).err


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(("name", "head_bytes"), [("FP8", 8 + 4), ("int8", 8 + 4), ("bfloat16", 8 * 2)])
def test_a_narrow_cache_takes_less_room_and_moves_the_outputs(cli, tmp_path, name, head_bytes, tp):
    folder = write_model(tmp_path / "llama", "llama")
    result = cli("run", folder, "--phase", "prefill", "--seq", 16, "--kv-dtype", name, "--tp", tp, "--json").json()
    saved_bytes = result["precision"]["full_peak_memory_bytes"] - result["summary"]["peak_memory_bytes"]

    assert saved_bytes == 2 * 2 * (2 // tp) * 16 * (8 * 4 - head_bytes)  # Layers, keys and values, heads, positions.
    assert 1e-6 < result["precision"]["error"]["relative_error"] < 0.05


def test_a_real_run_reports_both_sides(cli, tmp_path):
    folder = write_model(tmp_path / "llama", "llama")
    whole, fine, coarse = (
        cli("run", folder, "--quantize", name, "--json").json() for name in ("none", "int8", "mxfp4")
    )
    errors = [result["precision"]["error"] for result in (fine, coarse)]

    assert whole["precision"] is None
    assert fine["precision"]["full_latency_s"] == whole["summary"]["latency_s"]
    assert fine["precision"]["full_weight_bytes"] == whole["summary"]["weight_bytes"]
    assert errors[0]["relative_error"] < 0.02 < errors[1]["relative_error"]
    assert errors[0]["top1_agreement"] > errors[1]["top1_agreement"]
    assert errors[0]["cosine"] == pytest.approx(1 - errors[0]["relative_error"] ** 2 / 2, abs=1e-6)
    assert "top-1 agreement" in cli("run", folder, "--quantize", "int4").out


def test_without_weights_the_error_is_unknown(cli, tmp_path):
    result = cli("run", write_config(tmp_path / "m", "llama"), "--quantize", "int4", "--json").json()

    assert result["precision"]["error"] is None
