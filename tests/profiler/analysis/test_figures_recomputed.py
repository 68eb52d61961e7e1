"""Every figure of a run follows from the figures beside it, for varied models and set-ups."""

import pandas as pd
import pytest
import torch
from torch import nn

import neuronscope
from helpers import ROOT
from neuronscope.profiler.analysis.roofline import roofline_points
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.traces.store import load_trace
from zoo import write_config

SET_UPS = [
    ("bert", "--seq 16 --batch 4"),
    ("llama", "--phase decode --context 512 --dtype bf16 --tp 2"),
    ("llama", "--phase prefill --seq 256 --batch 4 --pp 2 --microbatches 4"),
    ("gpt2", "--seq 16 --pp 2 --attention materialized"),
    ("bert", "--phase train --seq 16 --tp 2 --dp 2 --grad-accum 2 --instance trn1.32xlarge"),
    ("resnet", "--instance inf1.xlarge"),
    ("mixtral", "--seq 16 --quantize int8 --no-fusion"),
    ("t5", "--seq 8 --instance h100"),
]


def check_operators(program):
    hardware = program.record.hardware
    bandwidth = hardware.bandwidth_bytes_per_s
    ops = program.ops.query("bound in ('memory', 'compute')")
    for op in ops.itertuples():
        if op.hbm_bytes:
            assert op.intensity == pytest.approx(op.roof_flops / op.hbm_bytes)
        else:
            assert pd.isna(op.intensity)
        if not op.roof_flops:
            assert pd.isna(op.ridge)
            assert op.bound == "memory"
            continue
        assert (op.engine == "tensor") == (op.tensor_flops > 0)
        assert op.roof_flops <= op.flops
        assert op.ridge == pytest.approx(hardware.peak_flops_per_s[op.engine][op.engine_dtype] / bandwidth)
        assert op.bound == ("memory" if op.roof_flops < op.ridge * op.hbm_bytes else "compute")
    for _, kernel in ops.groupby("kernel"):
        (leader,) = kernel.loc[kernel["fused_into"].isna(), "op"]
        assert set(kernel["fused_into"].dropna()) <= {leader}
    for point in roofline_points(program).itertuples():
        roof = bandwidth * (point.ridge if point.bound == "compute" else point.intensity)
        assert point.flops_per_s <= 1.01 * roof


def check_totals(program):
    summary, ops = program.summary, program.ops
    assert sum(summary.time_by_cause_s.values()) == pytest.approx(summary.latency_s)
    assert summary.hbm_bytes == (ops["hbm_bytes"] * ops["ranks"]).sum()
    outside_rows_s = summary.latency_s - summary.device_time_s + program.bubble_s
    rows_share = program.groups["total_s"].map(program.share_of_rows).sum()
    assert rows_share + outside_rows_s / summary.latency_s == pytest.approx(1)
    for stage in program.stages:
        assert stage.busy_s == pytest.approx(ops.loc[ops["stage"] == stage.stage, "time_s"].sum())
        assert stage.busy_s + stage.idle_s == pytest.approx(summary.device_time_s)
    if program.record.options.microbatches == 1:
        assert ops["time_s"].sum() == pytest.approx(summary.device_time_s)
    if program.record.workload.phase == "train":
        assert sum(program.step_parts.values()) == pytest.approx(summary.device_time_s)


@pytest.mark.parametrize(("model", "options"), SET_UPS)
def test_every_figure_follows_from_those_beside_it(cli, tmp_path, model, options):
    cli("run", write_config(tmp_path / model, model), *options.split(), "--json", "-o", tmp_path / "run.nstrace")
    program = Analysis(load_trace(tmp_path / "run.nstrace")).main

    check_operators(program)
    check_totals(program)


@pytest.mark.parametrize("name", ["run", "debug", "generate"])
def test_a_trace_of_format_1_has_its_operators_own_figures(name):
    for program in Analysis(load_trace(ROOT / f"tests/fixtures/format-1/{name}.nstrace")).programs:
        check_operators(program)
        check_totals(program)


def profiled(model, example, **options):
    compiled = neuronscope.trace(model.bfloat16(), example.bfloat16(), shape_only=True, **options)
    with neuronscope.profile(advice=False) as run:
        compiled(example.bfloat16())
    return run


def test_a_matmul_has_the_tensor_ridge_whatever_is_fused_into_it():
    model = nn.Sequential(nn.Linear(64, 384, bias=False), nn.GELU(), nn.LayerNorm(384))
    linear, gelu, norm, _ = profiled(model, torch.ones(256, 64)).ops.itertuples()

    assert linear.roof_flops == 2 * 256 * 64 * 384
    assert linear.hbm_bytes == (256 * 64 + 64 * 384) * 2  # The norm stores the result.
    assert linear.ridge > 100
    assert (gelu.fused_into, norm.fused_into) == ("aten.linear", "aten.linear")
    assert (gelu.roof_flops, gelu.hbm_bytes, gelu.bound) == (256 * 384, 0, "compute")


def test_equal_layers_of_a_pipeline_take_equal_time_within_the_peak():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))
    run = profiled(model, torch.ones(4, 2048, 1024), pp=2, microbatches=4)
    layers = run.ops.query("op == 'aten.linear'")

    assert list(layers["stage"]) == [0, 0, 1, 1]
    assert layers["time_s"].max() == pytest.approx(layers["time_s"].min(), rel=0.05)
    assert (layers["model_flops"] / layers["time_s"]).max() < 2 * 128**2 * 2.8e9
    # Four microbatches take five slots in two stages, so each stage idles for a fifth of the time, and a little more.
    idle_s = run.summary.time_by_cause_s["overhead"] - (run.summary.latency_s - run.summary.device_time_s)
    assert 1 / 5 < idle_s / run.summary.device_time_s < 1 / 2


def test_a_training_step_is_split_into_its_parts(cli, tmp_path):
    options = ["--phase", "train", "--seq", "16", "--dp", "2", "--no-advice", "--json"]
    ops = pd.DataFrame(cli("run", write_config(tmp_path / "bert", "bert"), *options).json()["ops"])
    flops = ops.groupby("step_part")["model_flops"].sum()

    assert list(ops["step_part"].dropna().unique()) == ["forward", "backward", "collective", "optimizer"]
    assert flops["backward"] == 2 * flops["forward"]
