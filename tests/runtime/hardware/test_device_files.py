from pathlib import Path

import pytest
import torch
from torch import nn

import neuronscope
from helpers import ROOT, meta, mlp, only_row, profiled
from neuronscope.runtime.frontends.stored.program_file import read_program, save_program
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.errors import FileError
from neuronscope.traces.settings.options import Options

DEVICES = ROOT / "examples/devices"
CPU = (DEVICES / "cpu.toml").read_text()


def on_cpu(batch, **options):
    return profiled(
        nn.Linear(4096, 4096, bias=False, device="meta"), meta(batch, 4096), instance=DEVICES / "cpu.toml", **options
    )


def test_a_cpu_is_memory_bound_at_batch_1_even_with_one_byte_weights():
    tables = on_cpu(1, quantize="int8")
    row = only_row(tables, "aten.linear")

    assert (row.bound, row.intensity, row.ridge) == (
        "memory",
        pytest.approx(2, rel=0.01),
        pytest.approx(24 * 2 * 8 * 2 * 4 / 130),
    )
    assert tables.summary.latency_s == pytest.approx(row.hbm_bytes / 130e9 + 5e-6, rel=1e-4)
    assert tables.summary.error_band is None


def test_and_compute_bound_at_batch_256():
    tables = on_cpu(256)

    assert only_row(tables, "aten.linear").bound == "compute"
    assert tables.summary.mfu == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("path", sorted(DEVICES.glob("*.toml")), ids=lambda path: path.name)
def test_each_example_runs_the_demo(cli, path):
    assert "Not validated" in cli("run", "--instance", path, "--dtype", "fp16", "--shape-only").out
    assert cli("ls", "--instance", path, "--json").json()[0]["validated"] is False


def test_a_file_as_windows_saves_it():
    Path("my device.TOML").write_bytes(b"\xef\xbb\xbf" + CPU.replace("fp32", "Float32").replace("\n", "\r\n").encode())

    assert device_for(parse_options({"instance": "my device.TOML"})).matmul_flops_per_s == {"fp32": 3.072e12}


def test_a_program_does_not_need_its_device_file_again(cli):
    Path("cpu.toml").write_text(CPU)
    neuronscope.trace(mlp(), torch.randn(64), instance="cpu.toml").save("m.nsprog")
    Path("cpu.toml").unlink()

    assert "24-core CPU" in repr(neuronscope.load_program("m.nsprog"))
    for command in ["sweep"], ["plan", "--rate", "1", "--no-advice"]:
        (row,) = cli(*command, "m.nsprog", "--json").json()["rows"]
        assert (row["fits"], row["core_kind"], "device_text" in row["options"]) == (True, "roofline", False)


def test_a_program_cannot_have_a_local_file_read_as_its_device():
    Path("cpu.toml").write_text(CPU)
    captured, _ = read_program(ROOT / "tests/fixtures/format-1/model.nsprog")
    save_program(captured, Options(instance="cpu.toml"), "m.nsprog")

    with pytest.raises(FileError, match="names a device file, but lacks"):
        neuronscope.load_program("m.nsprog")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CPU.replace("bandwidth_gb_per_s", "bandwidth_gbps").encode(), "did you mean bandwidth_gb_per_s"),
        (CPU.replace("memory_gib = 256", "").encode(), "missing required field `memory_gib`"),
        (CPU.replace("130", "0").encode(), "bandwidth_gb_per_s"),
        (CPU.replace("130", "nan").encode(), "bandwidth_gb_per_s"),
        (CPU.replace("130", '"130 GB/s"').encode(), "Expected `float`, got `str`"),
        (CPU.replace("3.072", "3,072").encode(), "line 8"),
        (CPU.replace("fp32", "fp23").encode(), "Did you mean fp32"),
        (CPU.replace("fp32", "fp16").encode(), "has no fp32 peak"),
        ((CPU + "usd_per_hour = 2\n").encode(), "move it above"),
        (CPU.encode("utf-16"), "Save it as UTF-8"),
        (b"#" * 100_000, "over 64 KiB"),
    ],
    ids=range(11),
)
def test_a_faulty_file_names_its_fault(cli, content, message):
    Path("device.toml").write_bytes(content)

    assert message in cli("run", "--instance", "device.toml", "--shape-only", status=2).err
