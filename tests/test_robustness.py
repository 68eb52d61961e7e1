"""Interruptions, threads, hostile programs and shells."""

import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import neuronscope
from helpers import ROOT, mlp
from neuronscope.traces import files, store

FORMAT_1 = ROOT / "tests/fixtures/format-1"
COMMANDS = Path(sys.executable).parent


def test_a_process_killed_while_writing_leaves_the_old_file_whole():
    Path("run.nstrace").write_bytes(old := (FORMAT_1 / "run.nstrace").read_bytes())
    script = (
        "import os, neuronscope; from neuronscope.traces import store; run = neuronscope.load('run.nstrace');"
        "store.parquet_bytes = lambda table: os.kill(os.getpid(), 9); run.save('run.nstrace')"
    )

    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert Path("run.nstrace").read_bytes() == old


def test_a_compiled_model_can_be_called_from_several_threads():
    layers = mlp()

    def model(x):
        return layers(x) * (2 if x.sum() > 0 else 3)  # The second path is compiled while other threads run.

    inputs = [torch.randn(4, 64) for _ in range(64)]
    compiled = neuronscope.trace(model, inputs[0], tp=2)
    with neuronscope.profile(advice=False) as run, ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(compiled, inputs))

    torch.testing.assert_close(outputs, [model(x) for x in inputs])
    assert len(run.executions) == 64


def with_node(**node):
    with zipfile.ZipFile(FORMAT_1 / "model.nsprog") as source, zipfile.ZipFile("odd.nsprog", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name == "manifest.json":
                manifest = json.loads(content)
                manifest["graph"]["nodes"].insert(0, {"arguments": {}, "traits": ["executor"]} | node)
                content = json.dumps(manifest)
            target.writestr(name, content)
    return "odd.nsprog"


@pytest.mark.parametrize(
    "node",
    [
        {"op": "aten.from_file", "arguments": {"filename": "made", "shared": True, "size": 4}},
        {"op": "aten._print", "arguments": {"mode": "hello"}},
        {"op": "load_library.__call__", "overload": "__call__"},
        {"op": "c10d.barrier"},
        {"op": "profiler._record_function_exit"},
        {"op": "neuronscope.sgd"},
        {"op": "mine.read", "arguments": {"mode": "../made"}},
    ],
    ids=lambda node: node["op"],
)
def test_a_program_may_name_only_operators_that_compute(cli, node):
    assert "may only compute on tensors" in cli("run", with_node(**node), status=2).err
    assert not Path("made").exists()


def test_a_number_in_place_of_a_type_never_reaches_a_kernel(cli):
    assert (
        "dtype of aten.zeros"
        in cli("run", with_node(op="aten.zeros", arguments={"size": [1], "dtype": 99}), status=2).err
    )


def test_sizes_past_the_limits_are_refused_before_they_are_read(cli, monkeypatch):
    monkeypatch.setattr(store, "MAX_ROWS", 5)
    monkeypatch.setattr(files, "MAX_MANIFEST_BYTES", 2**20)
    with zipfile.ZipFile("big.nstrace", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", b" " * 2**21)

    assert "past the limit of 5 rows" in cli("view", FORMAT_1 / "run.nstrace", "--output-file", "a", status=2).err
    assert "past the limit of 1.00 MiB" in cli("view", "big.nstrace", status=2).err


def test_commands_without_a_model_import_no_pytorch():
    trace = str(FORMAT_1 / "debug.nstrace")
    commands = [["--help"], ["ls"], ["view", trace, "--output-file", "a"], ["diff", trace, trace, "--html", "b"]]
    script = (
        "import sys; from neuronscope.viewer.cli.main import app; from neuronscope.viewer.top.main import app as top;"
        f"[app(words, standalone_mode=False) for words in {commands}]; top([{trace!r}], standalone_mode=False);"
        "sys.exit('torch' in sys.modules)"
    )

    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.DEVNULL).returncode == 0


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("neuron-profile sw", ["sweep"]),
        ("neuron-profile run --instance trn1.", ["trn1.2xlarge", "trn1.32xlarge"]),
        ("neuron-top --pro", ["--prometheus"]),
    ],
)
def test_the_shell_completes(line, expected):
    command, *words = line.split()
    settings = {
        f"_{command.upper().replace('-', '_')}_COMPLETE": "complete_bash",
        "COMP_WORDS": line,
        "COMP_CWORD": str(len(words)),
    }

    assert subprocess.check_output([COMMANDS / command], env=os.environ | settings, text=True).split() == expected
