"""ONNX files as models: their outputs, their sizes and their errors."""

from pathlib import Path

import onnx
import pytest
import torch

import neuronscope
from onnx_files import built, onnxruntime_results, written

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
