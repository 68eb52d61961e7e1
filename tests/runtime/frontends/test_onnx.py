"""ONNX files as models: their outputs, their sizes and their errors."""

import sys
from pathlib import Path

import onnx
import pytest
import torch

import neuronscope
from neuronscope.traces.errors import FileError, InputError
from onnx_files import built, onnxruntime_results, with_many_features, written

MLP = """(float[batch, sequence, 6] x) => (float[batch, sequence, 4] y) {
    ["/up/MatMul"] wide = MatMul(x, up)
    ["/act/Relu"] positive = Relu(wide)
    ["/head/down/MatMul"] y = MatMul(positive, down)
}"""


def mlp(path="model.onnx"):
    return written(MLP, path, up=(6, 20), down=(20, 4))


def with_external_data(folder, location="weights.data"):
    """Keep the weights in `weights.data` beside the model, which says that they are at `location`."""
    Path(folder).mkdir()
    path = f"{folder}/model.onnx"
    onnx.save(onnx.load(mlp()), path, save_as_external_data=True, location="weights.data", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    Path(path).write_bytes(model.SerializeToString())
    return path


def test_a_stored_program_gives_onnxruntimes_outputs(cli):
    cli("compile", mlp("MODEL.ONNX"), "--batch", 3, "--seq", 5, "-o", "model.nsprog")
    x = torch.randn(3, 5, 6)

    torch.testing.assert_close(
        neuronscope.load_program("model.nsprog")(x=x), onnxruntime_results("MODEL.ONNX", {"x": x})
    )


def test_external_data_is_read():
    model = built(with_external_data("folder"))

    torch.testing.assert_close(model.model(**model.kwargs), onnxruntime_results("model.onnx", model.kwargs))


@pytest.mark.parametrize("location", ["../other.data", "{here}/other.data", "..\\other.data", "link.data"])
def test_external_data_outside_the_folder_is_refused(cli, location):
    path = with_external_data("folder", location.format(here=Path.cwd()))
    Path("folder/weights.data").rename("other.data")
    Path("folder/link.data").symlink_to("../other.data")

    assert "outside the model's folder" in " ".join(cli("run", path, status=2).err.split())


def test_all_that_is_unsupported_is_in_one_error(cli):
    text = """(float[2, 3] x, string[1] words) => (float[2, 3] y) {
        a = com.microsoft.Odd(x)
        b = com.microsoft.Odd(a)
        c = StringNormalizer(words)
        y = Relu<tilt = 1>(b, c)
    }"""
    error = " ".join(cli("run", written(text), status=2).err.split())

    assert (
        "Relu with tilt (1 node), StringNormalizer (1 node), com.microsoft.Odd (2 nodes), tensors of type string"
        in error
    )


def test_without_its_data_a_model_runs_shape_only(cli):
    path = with_external_data("folder")
    Path("folder/weights.data").unlink()
    result = cli("run", path, "--batch", 3, "--seq", 5, "--json", "--no-advice").json()

    assert result["summary"]["model_flops"] == 2 * 3 * 5 * (6 * 20 + 20 * 4)
    assert result["summary"]["parameters"] == 6 * 20 + 20 * 4
    assert [row["module"] for row in result["ops"]][:-1] == ["up", "act", "head.down"]
    assert "weights.data, which is missing" in " ".join(result["notes"])


def test_no_output_replaces_external_data(cli):
    assert "would replace" in cli("run", with_external_data("folder"), "-o", "folder/weights.data", status=2).err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-30], "cannot be parsed"),
        (lambda data: b"", "lacks a graph"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data.replace(b"positive", b"negative", 1), "nothing in it computes 'positive'"),
        (lambda data: data.replace(b"Relu", b"Conv"), "lacks its input 'W'"),
    ],
)
def test_a_damaged_file_says_what_is_wrong(damage, message):
    path = Path(mlp())
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(FileError, match=message):
        built(path)


@pytest.mark.parametrize(
    ("declared", "options", "shape"),
    [
        ("batch_size, sequence_length", {}, (1, 128)),
        ("sequence, batch, 7", {"batch": 3, "seq": 5}, (5, 3, 7)),
        ("unk__1, ?, ?, 3", {"image_size": "10x6"}, (1, 6, 10, 3)),
        ("N, 3, ?, ?", {"batch": 2}, (2, 3, 224, 224)),
        ("batch, 2, past_sequence_length, 4", {"phase": "decode", "context": 9}, (1, 2, 8, 4)),
        ("2, 5", {"batch": 2}, (2, 5)),
    ],
)
def test_options_size_the_open_dimensions(declared, options, shape):
    path = written(f"(float[{declared}] x) => (float y) {{ y = Relu(x) }}")

    assert built(path, **options).kwargs["x"].shape == shape


def test_a_fixed_size_cannot_be_changed():
    with pytest.raises(InputError, match=r"--batch .* no such dimension open in x \[2, 5\]"):
        built(written("(float[2, 5] x) => (float y) { y = Relu(x) }"), batch=3)


@pytest.mark.parametrize("batch", [1, 3])  # Each takes another branch.
def test_shapes_branches_and_loops(batch):
    path = with_many_features()
    model = built(path, batch=batch, seq=5)
    inputs = {"image": torch.randn(batch, 2, 6, 6), "ids": torch.randint(30, (batch, 5))}

    torch.testing.assert_close(
        neuronscope.trace(model.model, model.kwargs)(**inputs), onnxruntime_results(path, inputs)
    )


def test_an_endless_loop_is_refused(cli):
    text = """(float[2] x) => (float[2] y) {
        y = Loop<body = step(int64 i, bool again, float[2] a) => (bool again, float[2] b) { b = Relu(a) }>("", "", x)
    }"""

    assert "at most 10,000 steps" in " ".join(cli("run", written(text), status=2).err.split())


@pytest.mark.parametrize(
    ("package", "model"), [("onnx", "a.onnx"), ("keras", "a.keras"), ("tensorflow", "saved_model.pb")]
)
def test_a_missing_extra_is_named(monkeypatch, package, model):
    monkeypatch.setitem(sys.modules, package, None)

    with pytest.raises(InputError, match=rf"pip install 'neuronscope\[{package}\]'"):
        built(model)
