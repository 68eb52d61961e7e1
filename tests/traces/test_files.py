import errno
import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch

import neuronscope
from helpers import ROOT, mlp, recorded
from neuronscope.traces import units
from neuronscope.traces.errors import DamageError, FileError
from neuronscope.traces.files import open_container, replace_file

SOUND_TRACE = ROOT / "tests/fixtures/format-1/run.nstrace"


@pytest.fixture(params=["nstrace", "nsprog"])
def stored(request):
    """A file, and the function that opens it."""
    path = Path(f"model.{request.param}")
    if request.param == "nstrace":
        recorded(mlp(), torch.randn(64)).save(path)
        return path, neuronscope.load
    neuronscope.trace(mlp(), torch.randn(64)).save(path)
    return path, neuronscope.load_program


def edit_manifest(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
def test_a_cut_off_file(stored, share):
    path, load = stored
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])

    with pytest.raises(FileError, match="cut off or damaged"):
        load(path)


def test_a_changed_byte(stored):
    path, load = stored
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)

    with pytest.raises(FileError, match="damaged"):
        load(path)


@pytest.mark.parametrize("content", [b"", b'{"traceEvents": []}', b"PK\x05\x06" + bytes(18)])
def test_a_foreign_file(stored, content):
    path, load = stored
    path.write_bytes(content)

    with pytest.raises(FileError, match=f"is not a {path.suffix} file"):
        load(path)


def test_a_newer_format(stored):
    path, load = stored
    edit_manifest(path, lambda manifest: manifest.update(format=99))

    with pytest.raises(FileError, match=r"format 99.*Upgrade"):
        load(path)


@pytest.mark.parametrize("bug", [AttributeError, KeyError, ValueError, FileNotFoundError])
def test_a_bug_in_the_code_that_reads_a_sound_file_surfaces_as_itself(bug):
    with pytest.raises(bug), open_container(SOUND_TRACE, "nstrace", 1, dict):
        raise bug("a mistake of ours")


def test_damage_that_the_reading_code_finds_is_reported_with_the_name_of_the_file():
    expected = r"run\.nstrace is cut off or damaged \(.*its times do not add up\)"

    with pytest.raises(FileError, match=expected), open_container(SOUND_TRACE, "nstrace", 1, dict):
        raise DamageError("its times do not add up")


def test_a_program_is_not_a_trace():
    neuronscope.trace(mlp(), torch.randn(64)).save("model.nsprog")

    with pytest.raises(FileError, match=r"is a \.nsprog file, not a \.nstrace"):
        neuronscope.load("model.nsprog")


def test_a_program_cannot_name_a_file():
    neuronscope.trace(torch.tanh, torch.randn(4)).save("model.nsprog")
    change = {"op": "aten.from_file", "arguments": {"filename": "other.txt", "size": 4}}
    edit_manifest("model.nsprog", lambda manifest: manifest["graph"]["nodes"][0].update(change))

    with pytest.raises(FileError, match="may only compute on tensors"):
        neuronscope.load_program("model.nsprog")


def test_pandas_reads_a_trace_and_every_buffer_has_its_owner():
    recorded(mlp(), torch.randn(64)).save("run.nstrace")

    with zipfile.ZipFile("run.nstrace") as archive:
        buffers = pd.read_parquet(archive.open("buffers.parquet"))

    assert buffers.query("name == '2.weight' and space == 'hbm'")[["owner", "size_bytes"]].values.tolist() == [
        ["2", 64 * 128 * 4]
    ]
    assert buffers.query("kind == 'activations'")[["space", "owner", "size_bytes"]].values.tolist() == [
        ["sbuf", "1", 128 * 4]
    ]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left on device"), FileError)],
)
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, failure, raised):
    Path("report.html").write_text("earlier")

    def write():
        with replace_file("report.html") as file:
            file.write(b"half")
            raise failure

    with pytest.raises(raised):
        write()

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"report.html": "earlier"}


def test_figures_keep_three_digits_and_unknown_is_not_zero():
    assert [units.format_seconds(value) for value in (0.0009996, 4.1e-3, 12.34e-6, 0, None)] == [
        "1.00 ms",
        "4.10 ms",
        "12.3 µs",
        "0 ns",
        "unknown",
    ]
    assert [units.format_bytes(value) for value in (512, 16 * 2**30, float("nan"))] == ["512 B", "16.0 GiB", "unknown"]
