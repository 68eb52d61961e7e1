from pathlib import Path

import pytest

from neuronscope.runtime.frontends.models.reference import (
    Demo,
    ExportedProgram,
    HubId,
    KerasFile,
    LocalFolder,
    OnnxFile,
    OtherFile,
    PythonFunction,
    SavedModel,
    StoredProgram,
    parse_model,
)


@pytest.fixture(autouse=True)
def _a_folder_with_a_config(_in_an_empty_folder_with_a_fixed_seed):
    Path("rows/bert").mkdir(parents=True)
    Path("rows/bert/config.json").touch()
    Path("rows/saved").mkdir()
    Path("rows/saved/saved_model.pb").touch()
    Path("notes.txt").touch()


@pytest.mark.parametrize(
    ("text", "kind", "path", "stem"),
    [
        (None, Demo, None, "demo"),
        ("nets/mlp.py:build", PythonFunction, Path("nets/mlp.py"), "mlp-build"),
        ("mlp.PY", PythonFunction, Path("mlp.PY"), "mlp"),
        ("mlp.PT2", ExportedProgram, Path("mlp.PT2"), "mlp"),
        ("mlp.NSPROG", StoredProgram, Path("mlp.NSPROG"), "mlp"),
        ("mlp.ONNX", OnnxFile, Path("mlp.ONNX"), "mlp"),
        ("mlp.Keras", KerasFile, Path("mlp.Keras"), "mlp"),
        ("rows/saved", SavedModel, Path("rows/saved"), "saved"),
        ("rows/bert/", LocalFolder, Path("rows/bert"), "bert"),
        ("rows/bert/config.json", LocalFolder, Path("rows/bert/config.json"), "config.json"),
        ("google-t5/t5-small", HubId, Path("google-t5/t5-small"), "t5-small"),
        ("notes.txt", OtherFile, Path("notes.txt"), "notes.txt"),
    ],
)
def test_each_kind_of_model(text, kind, path, stem):
    reference = parse_model(text)

    assert (type(reference), reference.path, reference.output_stem) == (kind, path, stem)


@pytest.mark.parametrize(
    ("text", "resolved"),
    [(None, None), ("bert", "rows/bert"), ("nets\\mlp.py:f", "rows/nets/mlp.py:f"), ("org/gpt", "org/gpt")],
)
def test_only_paths_are_resolved_in_a_folder(text, resolved):
    assert parse_model(text).resolve_in(Path("rows")).text == resolved
