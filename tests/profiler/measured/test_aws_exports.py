"""The summaries and Parquet tables of AWS's profiler."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import neuronscope
from helpers import ROOT, mlp, recorded
from measurements import METRICS
from neuronscope.profiler.measured.open_file import open_trace

SAMPLES = ROOT.parent / "shared/samples/neuron"
V2_PEAK = 2 * 128 * 128 * 2.8e9
V3_PEAK = 2 * 128 * 128 * 2.4e9
MATMUL = "Net[0]/aten.mm"


def summary_file(**metrics):
    Path("summary.json").write_text(json.dumps({"n_0": {"total_time": 0.001} | metrics}))
    return "summary.json"


def record_of(path, instance=None):
    return open_trace(path, instance).manifest.programs[0]


def notes_of(path, instance=None):
    return " ".join(map(str, record_of(path, instance).notes))


def export(**tables):
    Path("export").mkdir()
    for name, rows in ({"Metadata": [{"instance_type": "inf2.xlarge"}]} | tables).items():
        pd.DataFrame(rows).to_parquet(f"export/{name}.parquet")
    return "export"


def span(start_ns, end_ns, engine=None, **columns):
    return {"start_ts": start_ns, "end_ts": end_ns, "engine": engine, "layer": MATMUL} | columns


def test_an_fp32_matmul_near_its_peak_is_compute_bound():
    flops = round(0.95 * V2_PEAK / 4 * 0.001)
    traffic = {"instance_type": "inf2.xlarge", "hbm_read_bytes": flops // 150, "hbm_write_bytes": 0}
    path = summary_file(**traffic, hardware_flops=flops, adjusted_hardware_flops=4 * flops)
    (row,) = neuronscope.load(path).ops.itertuples()

    assert (row.flops, row.intensity, row.bound) == (flops, pytest.approx(4 * 150), "compute")
    assert "BF16 equivalents" in notes_of(path)
    assert "does not tell the matmuls' type" in notes_of(summary_file(**traffic, hardware_flops=flops))


@pytest.mark.parametrize(
    ("metrics", "mfu"),
    [
        ({"mfu_estimated_percent": 0.3, "mfu_inst_estimated_percent": 0.4}, 0.3),
        ({"mfu_estimated_percent": 0, "mfu_inst_estimated_percent": 0.4}, 0.4),
        ({"mfu_estimated_percent": 0}, None),
        (METRICS, pytest.approx((5e9 - 1e9) / V2_PEAK / 0.001)),
    ],
)
def test_mfu_falls_back_on_the_instructions(metrics, mfu):
    assert neuronscope.load(summary_file(**metrics)).summary.mfu == mfu


def test_dma_time_may_be_given_in_cycles():
    record = record_of(summary_file(dma_active_cycles=350, neuroncore_cycle_count=1400))

    assert record.measured.busy_shares == {"dma": 350 / 1400}


def test_awss_own_mbu_and_ridge_stand_beside_ours(cli):
    own = {"mbu_estimated_percent": 136 / 410, "peak_flops_bandwidth_ratio": 223.78, "mm_arithmetic_intensity": 250}
    path = summary_file(**METRICS, **own)
    text = " ".join(cli("view", path, "--output-format", "summary-text").out.split())

    assert neuronscope.load(path).summary.mbu == 136 / 410
    assert "50% of a core's 272 GB/s" in text
    assert "AWS's own ridge is 224 FLOP/byte, which makes its intensity of 250 compute-bound" in text


@pytest.mark.parametrize(
    ("metrics", "core", "lnc"),
    [
        ({"instance_type": "trn1n.32xlarge"}, "NeuronCore-v2", 1),
        ({"instance_type": "trn2n.48xlarge"}, "NeuronCore-v3", 2),
        ({"instance_type": "trn3en.24xlarge"}, "NeuronCore-v4", 2),
        ({"instance_type": "trn9.xlarge", "peak_flops_bandwidth_ratio": 223.78}, None, 1),
        ({"peak_flops_bandwidth_ratio": 223.78}, "NeuronCore-v2", 1),
        ({"peak_flops_bandwidth_ratio": 109.84}, "NeuronCore-v3", 2),
        ({"instance_type": "trn2.3xlarge", "num_physical_cores": 1}, "NeuronCore-v3", 1),
        ({"instance_type": "trn2u", "model_flops": V3_PEAK / 2000, "mfu_estimated_percent": 0.5}, "NeuronCore-v3", 1),
    ],
)
def test_the_device_is_recognised(metrics, core, lnc):
    hardware = record_of(summary_file(**metrics)).hardware

    assert (hardware.core, hardware.lnc) == (core, lnc)


def test_a_roofline_of_another_chip_is_pointed_out():
    assert "recorded on NeuronCore-v2" in notes_of(summary_file(**METRICS), "trn2.3xlarge")


def test_waits_are_not_compute():
    instructions = [span(0, 900, "Tensor", opcode="EVENT_SEMAPHORE"), span(900, 1000, "Tensor", opcode="MATMUL")]
    run = neuronscope.load(export(Instruction=instructions))

    assert (run.summary.time_by_cause_s["compute"], run.summary.time_by_cause_s["overhead"]) == (100e-9, 900e-9)
    assert record_of("export").measured.busy_shares == {"tensor": pytest.approx(0.1)}


def test_instructions_count_only_while_their_engine_is_active():
    active = [span(start_ns, start_ns + 50, "tensor") for start_ns in (100, 480, 900)]
    instructions = [span(0, 500, "PE"), span(500, 1000, "PE", layer="Net[0]/aten.bmm"), span(0, 10, "Vector")]
    ops = neuronscope.load(export(Instruction=instructions, ActiveTime=active)).ops

    assert [round(time_s * 1e9) for time_s in ops["time_s"]] == [50 + 20, 10, 30 + 50, 1000 - 160]


def test_every_byte_is_kept_and_counted_once():
    instructions = [
        span(0, 10, "Sync", hbm_read_bytes=4000),
        span(10, 20, "Vector", hbm_write_bytes=1000),
        span(20, 90, "Tensor", raw_flops=50_000),
        span(90, 95, "Sync", layer="Net[0]/aten.clone", hbm_read_bytes=300),
    ]
    transfers = [
        span(0, 20, transfer_bytes=7000, source="[WEIGHT]", dest="[SB]"),
        span(20, 30, transfer_bytes=1000, source="[SB]", dest="[OUTPUT]"),
        span(30, 40, transfer_bytes=99, source="[SB]", dest="[SB]"),
    ]
    run = neuronscope.load(export(Instruction=instructions, DmaPacketAggregated=transfers))
    ops = run.ops.set_index(["op", "limiter"])

    assert run.summary.hbm_bytes == ops["hbm_bytes"].sum() == 7000 + 1000
    assert tuple(ops.loc[("aten.mm", "tensor"), ["intensity", "bound"]]) == (50_000 / (4000 + 1000), "memory")
    assert (ops["hbm_bytes"]["aten.clone", "dma"], ops["hbm_bytes"]["(DMA)", "dma"]) == (300, 7000 - 4000 - 300)
    assert "ties 34% of the traffic to no layer" in notes_of("export")


@pytest.mark.parametrize(
    "mark", [{"adjusted_flops_transpose": 2400}, {"flops_transpose": 600}, {"tensor_instruction_type": "TRANSPOSE"}]
)
def test_transposes_are_not_flops(mark):
    instructions = [
        span(0, 10, "Tensor", raw_flops=1000, adjusted_flops=4000),
        span(10, 20, "Tensor", raw_flops=600, adjusted_flops=2400, **mark),
    ]
    ops = neuronscope.load(export(Instruction=instructions)).ops

    assert (ops["flops"][0], ops["roof_flops"][0]) == (1000, 4000)


def test_what_is_left_out_is_said():
    notes = notes_of(export(Instruction=[span(0, 10, "Tensor"), span(0, 10, "Novel"), span(10, None, "Tensor")]))

    assert "1 instruction on unknown engines is left out: Novel" in notes
    assert "1 row without a proper start and end" in notes


def test_the_page_of_a_summary_has_only_what_the_file_fills(cli, browser):
    cli("view", summary_file(hbm_read_bytes=1, hbm_write_bytes=2), "--output-file", "page.html")
    page = browser.new_page()
    page.goto(Path("page.html").resolve().as_uri())
    page.click("#ops tbody tr")

    assert page.locator("h2:visible").all_inner_texts() == ["Operators", "About this run"]
    assert not page.is_visible("#zoom")
    assert "unknown a core" not in page.inner_text("main")
    assert "reach unknown" not in page.inner_text("main")
    page.close()


def test_awss_command_lines_work(cli):
    neuronscope.trace(nn.Embedding(4, 8), torch.tensor([1, 2])).save("model.nsprog")
    np.save("ids.npy", np.array([1, 99]))
    capture = "capture", "-n", "model.nsprog", "-s", "profile.nstrace", "--no-advice", "input", "ids.npy"
    cli(*capture, status=2)
    cli(*capture, "--ignore-exec-errors")

    text = cli("view", "-n", "model.nsprog", "-s", "profile.nstrace", "--output-format", "summary-text").out
    assert "the execution failed" in text
    assert "capture -n model.nsprog" in cli("view", "-n", "model.nsprog", status=2).err


def own_summary(cli, **changes):
    """Export the estimate's summary, and change it into a measurement with these metrics."""
    (metrics,) = cli("view", "estimate.nstrace", "--output-format", "summary-json").json().values()
    return summary_file(**metrics | {"origin": None} | changes)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"instance": "inf2.24xlarge", "tp": 4}, {}),
        ({"instance": "trn2.3xlarge", "lnc": 1, "pp": 2}, {"mbu_estimated_percent": None}),
        ({"instance": "g5.xlarge"}, {"origin": "emulated"}),
    ],
)
def test_an_estimate_does_not_differ_from_its_own_summary(cli, options, changes):
    recorded(mlp(), torch.randn(4, 64), **options).save("estimate.nstrace")
    document = cli("diff", "estimate.nstrace", own_summary(cli, **changes), "--json").json()
    before, after = document["before"], document["after"]

    assert (document["latency_change"], after["origin"]) == (0, changes.get("origin", "measured"))
    assert before["busy_shares"] == pytest.approx(after["busy_shares"])
    for name in "device_time_s", "model_flops", "hbm_bytes", "mfu", "mbu":
        assert before["summary"][name] == pytest.approx(after["summary"][name]), name


def test_a_diff_names_its_sides_and_takes_the_profile_that_is_most_like_the_estimate(cli):
    run = recorded(mlp(), torch.randn(4, 64))
    run.save("estimate.nstrace")
    flops, time_s = run.summary.model_flops, run.summary.device_time_s
    profiles = [(100 * flops, 50 * time_s), (flops, 1.5 * time_s), (flops, 1.4 * time_s)]
    document = {f"n_{core}": {"model_flops": a, "total_time": b} for core, (a, b) in enumerate(profiles)}
    Path("cores.json").write_text(json.dumps(document))
    text = " ".join(cli("diff", "estimate.nstrace", "cores.json", "--html", "diff.html").out.split())

    assert "Device time is 50% higher as measured than as estimated" in text
    assert ("Estimated Measured Change" in text, "profile 2" in text, "Latency" in text) == (True, True, False)
    assert 'class="breakdown"' not in Path("diff.html").read_text()  # The estimate's bars would hold the host's time.
    assert "not a measurement" in cli("view", own_summary(cli, origin="emulated"), status=2).err


def test_a_diff_says_when_the_profile_is_of_another_graph(cli):
    recorded(nn.Linear(256, 384), torch.randn(128, 256)).save("estimate.nstrace")
    flops = 2 * 128 * 256 * 384

    def verdict(*multiples):  # Hand-written kernels have no model FLOPs.
        cores = {f"n_{n}": {"model_flops": 0, "hardware_flops": n * flops, "total_time": n / 1000} for n in multiples}
        Path("cores.json").write_text(json.dumps(cores))
        return " ".join(cli("diff", "estimate.nstrace", "cores.json").out.split())

    assert "the profile has 8.00 times the estimate's FLOPs" in verdict(8, 50)
    assert "same graph" not in verdict(2, 50)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files belong to others, and are not in the project")
@pytest.mark.parametrize("name", ["inf2-small-graph.summary-values.json", "trn2-qwen27b-decode.summary.json"])
def test_a_real_summary_keeps_its_figures(name):
    metrics = record_of(SAMPLES / name).measured.metrics
    run = neuronscope.load(SAMPLES / name)

    assert (run.summary.mfu, run.summary.mbu) == (metrics["mfu_estimated_percent"], metrics["mbu_estimated_percent"])
    assert run.ops["intensity"][0] == pytest.approx(metrics["mm_arithmetic_intensity"])
