"""No output replaces an input or another output, and a trailing slash means a folder."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from helpers import ROOT
from measurements import aws_parquet
from neuronscope.viewer.cli.inputs import model_files

FIXTURES = ROOT / "tests/fixtures/format-1"
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "vocab.txt")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _inputs(_in_an_empty_folder_with_a_fixed_seed):
    shutil.copy(ROOT / "examples/devices/gpu.toml", "d.toml")
    shutil.copy(FIXTURES / "run.nstrace", "a.nstrace")
    shutil.copy(FIXTURES / "model.nsprog", "m.nsprog")
    for folder in "model", "draft":
        Path(folder).mkdir()
        for name in MODEL_FILES:
            Path(folder, name).write_text("{}")
    for name in "net.py", "layers.py", "x.npy", "output0.npy":
        Path(name).write_text(name)
    Path("link").symlink_to("d.toml")
    Path("m.html").symlink_to("d.toml")
    Path("here").symlink_to(".")
    os.link("d.toml", "hard")


@pytest.mark.parametrize(
    "command",
    [
        "run --instance d.toml -o d.toml",
        "run --instance d.toml --html link",
        "run --instance d.toml --chrome hard",
        "run --instance d.toml -o model/../d.toml",
        "run m.nsprog --instance d.toml",  # The default name of the report is a link to the device file.
        "run model --chrome model/config.json",
        "run model/config.json -o model/tokenizer.json",
        "run net.py:build -o layers.py",
        "run -o new --chrome here/new",
        "run --json --chrome /dev/stdout",
        "compile model -o model/model.safetensors",
        "compile --instance d.toml -o d.toml",
        "capture -n m.nsprog -s x.npy input x.npy",
        "capture -n m.nsprog --save-output-npy input output0.npy",
        "capture -n m.nsprog --save-output-npy --html output0.npy",
        "debug model --dump * --dump-file model/model.safetensors",
        "generate model --draft draft -o draft/vocab.txt",
        "sweep --instance inf2.xlarge,d.toml -o d.toml",
        "sweep model --html model/config.json",
        "view a.nstrace --instance d.toml --output-file d.toml",
        "diff a.nstrace a.nstrace --instance d.toml --html d.toml",
        "inspect -o net.py net.py",
        "inspect --chrome x.npy net.py --data=x.npy",
        "inspect --instance d.toml -o d.toml net.py",
    ],
)
def test_an_output_never_replaces_another_file_of_the_command(cli, monkeypatch, command):
    monkeypatch.setattr("neuronscope.viewer.cli.inspect._interpreter", lambda name: sys.executable)
    if "/dev/stdout" in command and Path("/dev/stdout").is_char_device():
        pytest.skip("a terminal can take any number of outputs")
    before = contents()

    assert "would replace" in cli(*command.split(), status=2).err
    assert contents() == before


def test_a_view_never_replaces_a_table_of_an_export(cli):
    folder = aws_parquet()

    assert "would replace" in cli("view", folder, "--output-file", f"{folder}/Instruction_0.parquet", status=2).err


def test_the_cached_files_of_a_hub_model_are_inputs(cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "cache")
    snapshot = shutil.copytree("model", "cache/models--org--name/snapshots/0")

    assert "would replace" in cli("run", "org/name", "--chrome", f"{snapshot}/config.json", status=2).err


def test_results_in_a_models_folder_are_not_its_inputs():
    for name in "model.nstrace", "model.html", "chrome.json", "model-dump.safetensors":
        Path("model", name).touch()

    assert {path.name for path in model_files("model")} == set(MODEL_FILES)


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("run m.nsprog --no-advice -o new/er/ --chrome new/er/", {"m.nstrace", "m.html", "m.trace.json"}),
        ("compile m.nsprog -o new/er/", {"m.nsprog"}),
        ("view a.nstrace --output-format csv --output-file new/er/", {"a.csv"}),
        ("diff a.nstrace a.nstrace --html new/er/", {"a-against-a.html"}),
    ],
)
def test_a_trailing_slash_means_a_folder(cli, command, names):
    cli(*command.split())

    assert {path.name for path in Path("new/er").iterdir()} == names


def test_a_file_is_not_taken_for_a_folder(cli):
    assert "Cannot make the folder x.npy" in cli("run", "-o", "x.npy/", status=2).err
