"""Keras files and SavedModels. TensorFlow is too large for the usual install, so its tests skip without it."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import neuronscope
from neuronscope.runtime.frontends.keras.reading import import_keras
from neuronscope.traces.errors import FileError, InputError
from onnx_files import built

needs_tensorflow = pytest.mark.skipif(not importlib.util.find_spec("tf2onnx"), reason="needs neuronscope[tensorflow]")


@pytest.fixture(scope="module")
def keras():
    return import_keras()


@pytest.fixture
def classifier(keras):
    layers = keras.layers
    body = keras.Sequential([layers.Conv2D(5, 3, name="conv"), layers.BatchNormalization(), layers.ReLU()], name="body")
    model = keras.Sequential(
        [keras.Input((None, None, 3), name="image"), body, layers.GlobalMaxPool2D(), layers.Dense(7, name="head")]
    )
    model.save("model.keras")
    Path("model.keras").rename("MODEL.KERAS")
    return model


def test_a_keras_file_gives_the_models_outputs(cli, classifier):
    cli("compile", "MODEL.KERAS", "--batch", 2, "--image-size", "8x6", "-o", "model.nsprog")
    image = torch.randn(2, 6, 8, 3)

    torch.testing.assert_close(neuronscope.load_program("model.nsprog")(image=image), classifier(image))


@pytest.mark.usefixtures("classifier")
def test_keras_layers_are_modules_and_take_the_dtype(cli):
    options = "--image-size 8x6 --dtype bf16 --shape-only --no-advice --json"
    rows = cli("run", "MODEL.KERAS", *options.split()).json()["ops"]

    assert {row["module"]: row["model_flops"] for row in rows if row["model_flops"]} == {
        "body.conv": 2 * (4 * 6) * 5 * (3 * 3 * 3),
        "head": 2 * 5 * 7,
    }
    assert {row["dtype"] for row in rows[:-1]} == {"bf16"}
    assert not any("batch_normalization" in row["module"] for row in rows)  # It was folded.


def test_code_in_a_keras_file_runs_only_if_it_is_trusted(keras):
    layer = keras.layers.Lambda(lambda x: (open("ran", "w").close(), x * 2)[1])  # noqa: PTH123
    keras.Sequential([keras.Input((3,)), layer]).save("model.keras")
    Path("ran").unlink()

    with pytest.raises(InputError, match="--trust-remote-code"):
        built("model.keras")
    assert not Path("ran").exists()
    model = built("model.keras", trust_remote_code=True)
    torch.testing.assert_close(model.model(**model.kwargs), 2 * next(iter(model.kwargs.values())))


@pytest.mark.usefixtures("classifier")
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "not a zip archive"),
        (lambda data: data.replace(b"class_name", b"other_name"), "Cannot load"),
        (lambda data: b"\x89HDF" + data, "older HDF5 format"),
    ],
)
def test_a_damaged_keras_file_says_what_is_wrong(damage, message):
    Path("bad.keras").write_bytes(damage(Path("MODEL.KERAS").read_bytes()))

    with pytest.raises(FileError, match=message):
        built("bad.keras")


SAVING = """
import numpy as np, tensorflow as tf

def save(folder, before=lambda: None):
    module = tf.Module()
    module.weight = tf.Variable(np.arange(-6, 6, dtype="float32").reshape(4, 3))
    def call(x):
        before()
        return tf.math.erfc(x @ module.weight)
    tf.saved_model.save(module, folder, tf.function(call, input_signature=[tf.TensorSpec([None, 4])]))

save("plain")
save("writing", lambda: tf.io.write_file("written", "text"))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    (folder / "saving.py").write_text(SAVING)
    subprocess.run([sys.executable, "saving.py"], cwd=folder, check=True, capture_output=True)
    return folder


@needs_tensorflow
def test_a_saved_model_gives_its_outputs(cli, saved):
    cli("compile", saved / "plain", "--batch", 5, "-o", "model.nsprog")
    x = torch.randn(5, 4)
    (result,) = neuronscope.load_program("model.nsprog")(x=x).values()

    torch.testing.assert_close(result, torch.erfc(x @ torch.arange(-6.0, 6).reshape(4, 3)))


@needs_tensorflow
def test_a_saved_model_that_reaches_files_is_not_loaded(saved):
    with pytest.raises(FileError, match=r"\(WriteFile\).*--trust-remote-code"):
        built(saved / "writing")
    assert not Path("written").exists()


@needs_tensorflow
def test_a_damaged_saved_model_says_so(saved):
    Path("saved_model.pb").write_bytes((saved / "plain/saved_model.pb").read_bytes()[:500])

    with pytest.raises(FileError, match=r"saved_model\.pb is damaged"):
        built(".")
