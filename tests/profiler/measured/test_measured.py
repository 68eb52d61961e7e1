import gzip
import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import neuronscope
from helpers import AWKWARD_NAME, ROOT, drive, mlp, profiled, recorded
from measurements import METRICS, aws_parquet, aws_summary, event, gpu_trace, shapes
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.measured import host, open_file
from neuronscope.viewer.top.explorer import Explorer

SAMPLES = ROOT.parent / "shared/samples"
CPU = str(ROOT / "examples/devices/cpu.toml")


def recorded_on_cpu(work, **settings):
    with torch.profiler.profile(**{"record_shapes": True} | settings) as profiler:
        work()
    profiler.export_chrome_trace("cpu.json")
    return "cpu.json"


def without_shapes():
    return recorded_on_cpu(lambda: mlp()(torch.randn(4, 64)), record_shapes=False)


def test_kernels_are_tied_to_operators_and_put_on_the_roofline():
    run = neuronscope.load(gpu_trace())
    matmul, relu, odd = (run.ops.set_index("op").loc[name] for name in ("aten.mm", "aten.relu", "mine.odd"))

    assert (matmul["model_flops"], matmul["dtype"], matmul["module"]) == (
        2 * 1024 * 2048 * 512,
        "tf32",
        AWKWARD_NAME,
    )
    assert matmul["intensity"] == 2 * 1024 * 2048 * 512 / (4 * (1024 * 2048 + 2048 * 512 + 1024 * 512))
    assert (matmul["ridge"], matmul["bound"], relu["bound"]) == (pytest.approx(156e12 / 1555e9), "compute", "memory")
    assert odd[["flops", "min_bytes", "bound", "hbm_bytes"]].isna().all()
    # The all-reduce has the 50 us in which no other kernel runs, and the host the 100 us before the first.
    times_us = {"compute": 30, "memory": 10, "communication": 50, "overhead": 100, "unclassified": 10}
    assert run.summary.time_by_cause_s == pytest.approx({cause: us / 1e6 for cause, us in times_us.items()})
    assert run.summary.hbm_bytes is None
    assert run.summary.mbu is None
    assert run.summary.peak_memory_bytes is None
    assert run.summary.parameters is None


def test_an_unknown_gpu_has_no_bounds_until_it_is_named(cli):
    path = gpu_trace("NVIDIA H100 NVL")
    unknown = cli("view", path, "--output-format", "json").json()
    named = cli("view", path, "--output-format", "json", "--instance", "H100").json()

    assert unknown["ops"][0]["bound"] is None
    assert unknown["summary"]["mfu"] is None
    assert unknown["summary"]["time_by_cause_s"]["compute"] is None
    assert named["ops"][0]["ridge"] == pytest.approx(494.5e12 / 3350e9)


@pytest.mark.parametrize("trains", [False, True])
def test_a_transformer_recorded_here_has_the_flops_of_its_emulation(trains):
    model = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True).train(trains)
    x = torch.randn(2, 16, 64, requires_grad=trains)
    with torch.set_grad_enabled(trains):
        path = recorded_on_cpu(lambda: model(x).sum().backward() if trains else model(x), with_stack=True)
    run = neuronscope.load(path, instance=CPU)
    matmuls = run.ops.query("model_flops > 0")

    assert run.summary.model_flops == profiled(model, x).summary.model_flops * (3 if trains else 1)
    assert run.ops["time_s"].sum() == pytest.approx(run.summary.device_time_s)
    assert matmuls["bound"].notna().all()
    assert matmuls["module"].str.startswith("TransformerEncoderLayer.0").all()


def test_a_convolution_and_its_gradients_recorded_here():
    layer = nn.Conv2d(8, 8, 3, padding=1, groups=8)
    x = torch.randn(1, 8, 8, 8, requires_grad=True)

    assert neuronscope.load(recorded_on_cpu(lambda: layer(x).sum().backward())).summary.model_flops == 27_648


def test_an_operator_that_calls_small_ones_keeps_its_own_time():
    events = [
        event("cpu_op", "aten::sort", 0, 100, **shapes([9])),
        event("cpu_op", "aten::copy_", 10, 5, **shapes([9], [9])),
    ]
    Path("sort.json").write_text(json.dumps({"traceEvents": events}))
    layer = nn.LSTM(10, 20)
    x = torch.randn(5, 3, 10)

    assert neuronscope.load("sort.json").summary.time_by_cause_s["unclassified"] == 95e-6
    assert neuronscope.load(recorded_on_cpu(lambda: layer(x))).summary.model_flops == 72_000


def test_a_diff_says_when_recordings_hold_different_numbers_of_steps(cli):
    steps = [event("user_annotation", f"ProfilerStep#{step}", 10 * step, 10) for step in range(3)]
    work = [event("cpu_op", "aten::relu", 10 * step + 1, 5) for step in range(3)]
    Path("steps.json").write_text(json.dumps([*steps, *work]))

    assert "A holds 1 step, and B 3" in " ".join(cli("diff", gpu_trace(), "steps.json").out.split())


def test_a_trace_without_shapes_gives_time_and_says_what_to_do(cli):
    document = cli("view", without_shapes(), "--output-format", "json").json()

    assert [row["op"] for row in document["ops"]].count("aten.addmm") == 2
    assert (document["summary"]["model_flops"], document["ops"][0]["flops"]) == (None, None)
    assert "record_shapes=True" in cli("view", "cpu.json", "--output-format", "summary-text").out


def test_an_aws_summary(cli):
    document = cli("view", aws_summary(), "--output-format", "json").json()
    summary = document["summary"]
    (row,) = document["ops"]

    assert (summary["device_time_s"], summary["hbm_bytes"], summary["mbu"]) == (
        0.001,
        136 * 10**6,
        pytest.approx(136e9 / 272e9),
    )
    assert (summary["latency_s"], summary["model_flops"], summary["time_by_cause_s"]["overhead"]) == (None,) * 3
    assert (row["intensity"], row["bound"], document["busy_shares"]) == (
        4e9 / 136e6,
        "memory",
        {"tensor": 0.2, "dma": 0.9},
    )
    assert next(iter(cli("view", "summary.json", "--output-format", "summary-json").json().values())) == METRICS | {
        "origin": "measured"
    }


def test_an_aws_parquet_export_has_time_by_layer_and_engine():
    ops = neuronscope.load(aws_parquet()).ops

    assert [(row.op, row.module, row.limiter, round(row.time_s * 1e9)) for row in ops.itertuples()] == [
        ("(DMA)", "", "dma", 100),
        ("aten.addmm", "Net.0.Linear.1", "tensor", 300),
        ("aten.addmm", "Net.0.Linear.1", "vector", 50),
        ("aten.relu", "Net.0.ReLU.2", "scalar", 100),
        ("(overhead)", "", "overhead", 450),
    ]
    assert (ops["intensity"][1], ops["bound"][1]) == (8000 / 20, "compute")


SOURCES = [gpu_trace, aws_summary, aws_parquet, without_shapes]


@pytest.mark.parametrize("source", SOURCES)
def test_the_explorer_opens_it(source):
    assert all("measured" in screen for screen in drive(Explorer(Analysis(open_file.open_trace(source()))), *"23456"))


@pytest.mark.parametrize("source", SOURCES)
def test_every_view_opens_it_and_says_measured(cli, browser, source):
    path = source()
    recorded(mlp(), torch.randn(4, 64)).save("emulated.nstrace")
    neuronscope.load(path).save("stored.nstrace")
    for output_format in "summary-text", "summary-json", "json", "chrome", "html":
        cli("view", path, "--output-format", output_format, "--output-file", "view.html")
        assert "measured" in Path("view.html").read_text()
    page = browser.new_page()
    errors = []
    page.on("pageerror", errors.append)
    page.goto(Path("view.html").resolve().as_uri())
    page.click("#ops tbody tr")

    assert errors == []
    assert not {"None", "nan", "NaN", "estimate", "undefined"} & set(page.inner_text("main").split())
    compared = cli("diff", "emulated.nstrace", path, "--html", "diff.html").out
    assert "estimated against measured" in " ".join(compared.split())
    assert cli("diff", "stored.nstrace", path, "--json").json()["latency_change"] == 0
    assert cli("view", path, "--output-format", "csv").out.startswith("program,op")


def test_a_diff_with_an_aws_summary_compares_the_devices_times(cli):
    run = recorded(mlp(), torch.randn(4, 64))
    run.save("emulated.nstrace")
    text = cli("diff", "emulated.nstrace", aws_summary()).out

    assert cli("diff", "emulated.nstrace", "summary.json", "--json").json()["latency_change"] == pytest.approx(
        0.001 / run.summary.device_time_s - 1
    )
    assert all(words in text for words in ("Device time is", "Tensor busy", "HBM traffic"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.json.gz", gzip.compress(b'{"traceEvents": []}' * 99)[:-12], "cut off"),
        ("cut.json", b'{"traceEvents": [{"ph": "X"', "cut off"),
        ("big.json.gz", gzip.compress(b" " * 2**22), "limit"),
        ("other.json", b'{"a": 1}', "is not a .nstrace file, a PyTorch"),
        ("chrome.json", b'{"traceEvents": []}', "no PyTorch operators"),
        ("system.json", b'{"s_12ab": {"total_duration_ns": 5}}', "system profile"),
        ("my run.ntff", b"\x08\x01", "neuron-explorer view -n model.neff -s 'my run.ntff'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_opened_says_why(cli, monkeypatch, name, content, message):
    monkeypatch.setattr(open_file, "MAX_UNPACKED_BYTES", 2**20)
    Path(name).write_bytes(content)

    assert message in cli("view", name, status=2).err


@pytest.mark.parametrize(
    "save", [gzip.compress, lambda data: data.decode().encode("utf-16"), lambda data: b"\xef\xbb\xbf" + data]
)
def test_a_file_is_told_by_its_content(save):
    Path("no ending").write_bytes(save(Path(aws_summary()).read_bytes()))

    assert neuronscope.load("no ending").summary.device_time_s == 0.001


def test_the_host_is_measured_into_a_device_file(cli, monkeypatch):
    def takes_a_millisecond(work):
        work()
        return 1e-3

    monkeypatch.setattr(host, "MATMUL_SIDES", (64,))
    monkeypatch.setattr(host, "STREAM_BYTES", 2**20)
    monkeypatch.setattr(host, "_best_s", takes_a_millisecond)
    (row,) = cli("ls", "--measure-host", "--json").json()

    assert row["peak_flops_per_s"]["fp32"] == pytest.approx(2 * 64**3 / 1e-3, rel=1e-3)
    assert row["bandwidth_bytes_per_s"] == pytest.approx(3 * 2**20 / 1e-3, rel=1e-3)
    assert cli("ls", "--instance", "host.toml", "--json").json() == [row]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample traces belong to others, and are not in the project")
@pytest.mark.parametrize(
    ("name", "least_tied", "words"),
    [
        ("small-unknown-gpu", 1138, "peaks are unknown"),
        ("v100-training", 9252, "on V100"),
        ("mi250-tiny", 14, "on MI250"),
        ("a100-no-shapes", 79, "record_shapes=True"),
    ],
)
def test_real_gpu_traces(cli, name, least_tied, words):
    text = cli("view", SAMPLES / f"pytorch/{name}.json.gz", "--output-format", "summary-text").out

    assert words in text
    assert int(re.search(r"([\d,]+) of [\d,]+ kernels", text)[1].replace(",", "")) >= least_tied
