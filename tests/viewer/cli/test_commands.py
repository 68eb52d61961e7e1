import json
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import neuronscope
from helpers import mlp
from zoo import write_config, write_model

MODELS = """
import torch
from torch import nn

def build(batch=2, seq=3):
    print("building")
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.ReLU()), (torch.randn(batch, seq, 8),)

def broken():
    raise ValueError("no such checkpoint")

def only_a_model():
    return nn.ReLU()

def branching():
    class Branch(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y if y.sum() > 0 else -y
    return Branch(2, 2), torch.ones(2)

def huge():
    return nn.Linear(2**17, 2**16), torch.randn(1, 2**17)

def unmodelled():
    return torch.linalg.matrix_exp, torch.eye(3)
"""


@pytest.fixture(autouse=True)
def _models(_in_an_empty_folder_with_a_fixed_seed):
    Path("models.py").write_text(MODELS)


def files():
    return {path.name for path in Path().iterdir()} - {"models.py", "__pycache__"}


def test_the_demo_prints_the_verdict_and_saves_its_files(cli):
    result = cli("run", "--chrome", "demo.json")

    for expected in (
        "Latency",
        "Throughput",
        "MFU",
        "MBU",
        "of 16.0 GiB",
        "Time by bound",
        "Time by limiter",
        "Intensity",
        "Ridge",
        "emulated",
    ):
        assert expected in result.out
    assert "outputs differ from eager PyTorch's by a relative" in result.out
    assert files() == {"demo.nstrace", "demo.html", "demo.json"}


def test_json_is_one_document_and_writes_only_what_is_named(cli):
    document = cli("run", "models.py:build", "--batch", 1, "--batch", 5, "--seq", 7, "--json").json()

    assert (document["format"], document["origin"]) == (1, "emulated")
    assert document["summary"]["model_flops"] == 2 * 5 * 7 * 8 * 16
    assert document["summary"]["throughput_per_s"] == pytest.approx(5 / document["summary"]["interval_s"])
    assert [op["op"] for op in document["ops"]] == ["aten.linear", "aten.relu", "(overhead)"]
    assert document["ops"][-1]["bound"] is None
    assert files() == set()


def test_every_form_of_model_gives_the_same_figures(cli):
    torch.export.save(torch.export.export(mlp(), (torch.randn(3, 64),)), "mlp.pt2")
    Path("mlp.py").write_text("import torch\nfrom helpers import mlp\nbuild = lambda: (mlp(), torch.randn(3, 64))")
    cli("compile", "mlp.py:build", "-o", "mlp.nsprog")
    shutil.copy("mlp.py", "upper.PY")
    shutil.copy("mlp.pt2", "upper.PT2")

    forms = [
        ["mlp.py:build"],
        ["mlp.py:build", "--shape-only"],
        ["mlp.pt2"],
        ["mlp.pt2", "--shape-only"],
        ["mlp.nsprog"],
        ["upper.PY:build"],
        ["upper.PT2"],
    ]
    documents = [cli("run", *form, "--json").json() for form in forms]

    for document in documents:
        assert document["summary"] == documents[0]["summary"]
        assert [op["module"] for op in document["ops"]] == ["0", "1", "2", ""]


def test_capture_runs_a_program_without_its_code_and_keeps_its_options(cli):
    cli("compile", "models.py:build", "--instance", "TRN1.2xlarge", "--auto-cast", "matmult", "-o", "m.nsprog")
    expected = cli("run", "models.py:build", "--instance", "trn1.2xlarge", "--auto-cast", "matmult", "--json").json()
    Path("models.py").unlink()
    np.save("x.npy", np.ones((2, 3, 8)))

    cli("capture", "-n", "m.nsprog", "-s", "p.nstrace", "--num-exec", 3, "--save-output-npy", "input", "x.npy")

    assert cli("view", "-s", "p.nstrace", "--output-format", "json").json()["summary"] == expected["summary"]
    assert len(neuronscope.load("p.nstrace").executions) == 3
    assert np.array_equal(np.load("output0.npy"), neuronscope.load_program("m.nsprog")(torch.ones(2, 3, 8)))


@pytest.mark.parametrize("spelling", ["bf16", "BF16", "bfloat16", "torch.bfloat16"])
def test_dtype_casts_the_model_and_its_inputs(cli, spelling):
    assert (
        cli("run", "models.py:build", "--dtype", spelling, "--json").json()["summary"]["weight_bytes"]
        == (8 + 1) * 16 * 2
    )


def test_a_large_model_without_weights_is_not_offered_a_real_run(cli, tmp_path):
    folder = write_config(tmp_path / "config", "gpt2", n_layer=1, n_embd=8192)
    said = cli("run", folder, "--seq", 64, "--batch", 16, "--no-advice", "--json").err  # This is 1.6 TFLOP.

    assert "Shape-only, because its folder holds no weights" in said


def test_a_folder_without_weights_is_shape_only_and_says_so(cli, tmp_path):
    without = cli("run", write_config(tmp_path / "config", "gpt2"), "--seq", 8, "--json")
    with_weights = cli("run", write_model(tmp_path / "weights", "gpt2"), "--seq", 8, "--json")

    assert "Shape-only, because its folder holds no weights" in without.err
    assert "outputs equal eager" in with_weights.err
    assert without.json()["summary"] == with_weights.json()["summary"]


def test_a_model_that_reads_values_runs_with_weights_and_is_refused_without(cli):
    assert "outputs equal eager" in cli("run", "models.py:branching").out
    assert "models.py:19" in cli("run", "models.py:branching", "--shape-only", status=2).err


def test_a_model_that_does_not_fit_exits_3_without_allocating_it(cli):
    assert "32.0 GiB" in cli("run", "models.py:huge", status=3).err


@pytest.mark.parametrize("output_format", ["html", "summary-text", "summary-json", "json", "chrome", "csv"])
def test_an_unmodelled_operator_is_listed_in_every_view(cli, output_format):
    assert "Unmodelled operators" in cli("run", "models.py:unmodelled", "-o", "p.nstrace").out

    cli("view", "p.nstrace", "--output-format", output_format, "--output-file", "view.out")

    text = Path("view.out").read_text()
    assert "aten.linalg_matrix_exp" in text
    assert "nmodelled" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--instance", "inf2.xlarg"], "Did you mean inf2.xlarge"),
        (["run", "--dtype", "bf61"], "Did you mean bf16"),
        (["run", "--auto-cast", "matmul"], "Did you mean matmult"),
        (["run", "--batch", "0"], "at least 1"),
        (["run", "models.py:biuld"], "Did you mean build"),
        (["run", "models.py"], "as in models.py:build"),
        (["run", "absent.py:build"], "There is no file absent.py"),
        (["run", "absent.nsprog"], "Cannot read absent.nsprog"),
        (["run", "absent.pt2"], "Cannot load absent.pt2"),
        (["run", "./no/such/folder"], "Unknown model"),
        (["run", "."], "has no config.json"),
        (["run", "models.py:broken"], "line 10: ValueError: no such checkpoint"),
        (["run", "models.py:only_a_model"], "must return (model, example_inputs)"),
        (["run", "models.py:broken", "-o", "absent/p.nstrace"], "the folder absent does not exist"),
        (["run", "models.py:broken", "--html", "."], "it is a folder"),
        (["run", "models.py:build", "-o", "models.py"], "named twice"),
        (["run", "models.py:build", "--prompt", "Hello"], "--prompt cannot be used"),
        (["view", "models.py"], "is not a .nstrace file"),
        (["view"], "Name the trace"),
        (["inspect", "python", "absent.py"], "There is no script"),
        (["inspect", "bash", "models.py"], "is not Python"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, message):
    result = cli(*arguments, status=2)

    assert message in result.err
    assert len(result.err.splitlines()) == 1
    assert (result.out, files()) == ("", set())


def test_verbose_shows_the_traceback(cli):
    assert 'raise ValueError("no such checkpoint")' in cli("run", "models.py:broken", "--verbose", status=2).err


@pytest.mark.parametrize("shape_only", ["--shape-only", "--no-shape-only"])
def test_a_sequence_past_the_limit(cli, tmp_path, shape_only):
    assert (
        "it has 64 positions" in cli("run", write_model(tmp_path / "m", "gpt2"), "--seq", 65, shape_only, status=2).err
    )


def test_remote_code_runs_only_when_trusted(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    Path("own").mkdir()
    auto_map = {"AutoConfig": "code.OwnConfig", "AutoModel": "code.OwnModel"}
    Path("own/config.json").write_text(
        json.dumps({"model_type": "own", "architectures": ["OwnModel"], "auto_map": auto_map})
    )
    code = """
        import pathlib, torch, transformers
        pathlib.Path("ran").touch()
        class OwnConfig(transformers.PreTrainedConfig):
            model_type, vocab_size = "own", 10
        class OwnModel(transformers.PreTrainedModel):
            config_class = OwnConfig
            def __init__(self, config):
                super().__init__(config)
                self.table = torch.nn.Embedding(10, 4)
                self.post_init()
            def forward(self, input_ids):
                return self.table(input_ids)
    """
    Path("own/code.py").write_text(textwrap.dedent(code))

    assert "--trust-remote-code" in cli("run", "own", status=2).err
    assert not Path("ran").exists()
    assert cli("run", "own", "--trust-remote-code", "--json").json()["summary"]["parameters"] == 40


SCRIPT = """
import sys, torch
import neighbour
model = torch.nn.Linear(8, 16)
if __name__ == "__main__":
    for _ in range(int(sys.argv[2])):
        model(torch.randn(4, 8))
    open("arguments", "w").write(" ".join(sys.argv))
"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(5)", 5), ("1 / 0", 1)])
def test_inspect_profiles_an_unchanged_script_however_it_ends(cli, ending, status):
    Path("job").mkdir()
    Path("job/neighbour.py").touch()
    Path("job/script.py").write_text(SCRIPT + ending)

    cli("inspect", "-o", "p.nstrace", sys.executable, "-u", "job/script.py", "-o", 3, status=status)

    (program,) = neuronscope.load("p.nstrace").programs
    assert (program.calls, program.summary.model_flops) == (3, 2 * 4 * 8 * 16)
    assert Path("arguments").read_text() == "job/script.py -o 3"
