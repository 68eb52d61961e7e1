import json
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import Calls, graph_of, only_row, profiled, recorded, tables_of
from neuronscope.runtime.hardware.catalog import find_device

CONSTANTS = find_device("inf2.xlarge").constants


def between_layers(function):
    return Calls(lambda self, x: self.b(function(self.a(x))), a=nn.Linear(48, 64), b=nn.Linear(64, 8))


def on_host(tables):
    return list(
        tables.ops.loc[tables.ops["limiter"] == "host", ["op", "host_reason"]].itertuples(index=False, name=None)
    )


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (lambda x: x + x[x > 0].sum(), "aten.index", "data-dependent shape"),
        (lambda x: x + x.nonzero().sum(), "aten.nonzero", "data-dependent shape"),
        (lambda x: x.double().exp().float(), "aten.exp", "float64 values"),
        (lambda x: torch.fft.fft(x).real * 2, "aten._fft_r2c", "complex values"),
        (lambda x: torch.linalg.qr(x).Q, "aten.linalg_qr", "no device form"),
    ],
)
def test_each_kind_falls_back_and_time_still_adds_up(function, op, reason):
    tables = tables_of(graph_of(between_layers(function), torch.randn(64, 48)))

    assert (op, reason) in on_host(tables)
    assert "aten.linear" not in dict(on_host(tables))
    assert sum(tables.summary.time_by_cause_s.values()) == pytest.approx(tables.summary.latency_s)
    assert tables.summary.error_band is None


def test_fixed_shapes_and_python_numbers_stay_on_the_device():
    def forward(self, ids):
        scale = torch.tensor(0.5, dtype=torch.float64)
        return nn.functional.one_hot(ids, 9).float()[ids] * scale + torch.arange(9, dtype=torch.float64).sin().float()

    assert on_host(tables_of(graph_of(Calls(forward), torch.tensor([0, 2, 1])))) == []


def test_neighbours_on_the_host_share_two_copies_and_one_launch():
    tables = profiled(between_layers(lambda x: x.double().exp().float()), torch.randn(32, 48))
    spans = tables.intervals.query("lane == 'host'").assign(ns=lambda rows: rows["end_ns"] - rows["start_ns"])
    size_bytes = 32 * 64 * 4

    assert list(spans["activity"]) == ["copy to host", *["compute"] * 3, "copy to device", "launch"]
    assert list(spans["size_bytes"].dropna()) == [size_bytes, size_bytes]
    assert spans["ns"].iloc[0] == pytest.approx(size_bytes / CONSTANTS.host_copy_gb_per_s, abs=1)
    assert spans["ns"].iloc[2] == pytest.approx(2 * 32 * 64 * 8 / 10, abs=1)  # exp, at 10 GB/s
    assert spans["ns"].iloc[-1] == CONSTANTS.launch_us * 1000 + 16_900 + 5_100
    device = tables.intervals.query("lane != 'host'")
    assert ((device["end_ns"] <= spans["start_ns"].min()) | (device["start_ns"] >= spans["end_ns"].max())).all()


def test_the_host_multiplies_at_its_stated_rate_and_needs_no_second_launch_at_an_end():
    tables = profiled(nn.Linear(512, 256, bias=False).double(), torch.randn(128, 512).double())

    assert only_row(tables, "aten.linear").time_ns == pytest.approx(2 * 128 * 512 * 256 / 50, abs=1)
    assert list(tables.intervals["activity"]) == ["compute"]
    assert tables.record.output_copy_ns == 0


def test_nothing_stays_on_chip_across_a_split():
    model = Calls(lambda self, x: (y := self.a(x)) @ (y * 2).sum(0).double().exp().float(), a=nn.Linear(48, 64))

    assert only_row(profiled(model, torch.randn(32, 48)), "aten.matmul").spill_bytes == 32 * 64 * 4 + 64 * 4


@pytest.mark.parametrize("name", ["softmax", "aten::_softmax", "torch.ops.aten.softmax.int", "Soft*"])
def test_a_device_file_names_what_it_lacks(tmp_path, name):
    path = tmp_path / "npu.toml"
    path.write_text(f'bandwidth_gb_per_s = 50\nmemory_gib = 4\nunsupported_ops = ["{name}"]\n[peak_tflops]\nfp32 = 1\n')
    tables = profiled(between_layers(lambda x: x.softmax(-1).double().float()), torch.randn(4, 48), instance=path)

    assert on_host(tables) == [("aten._softmax", "no device form")]


def test_a_finding_and_every_view_show_the_host(cli):
    run = recorded(between_layers(lambda x: x + x[x > 0].sum()), torch.randn(1024, 48))
    run.save("run.nstrace")
    run.export_chrome_trace("run.json")
    events = json.loads(Path("run.json").read_text())["traceEvents"]

    (finding,) = [finding for finding in run.findings if "host" in finding.title]
    assert "1 further launch" in finding.evidence
    assert "test_fallback.py" in finding.evidence
    assert [event["name"] for event in events if event.get("cat") == "host"] == [
        "copy to host",
        "index",
        "copy to device",
        "launch",
    ]
    assert "falling back to the host" in cli("view", "run.nstrace", "--output-format", "summary-text").out
