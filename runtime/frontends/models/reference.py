"""What a MODEL argument names. This is the only place that tells its kinds apart, and it needs no PyTorch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

MODEL_FORMS = (
    "a Hugging Face id, a folder with a config.json, file.py:name, a .nsprog, .pt2, .onnx or .keras file, or a "
    "TensorFlow SavedModel"
)
SAVED_MODEL_GRAPH = "saved_model.pb"


@dataclass(frozen=True)
class Demo:
    """The built-in demo, which stands in where no MODEL is given."""

    text = None
    path = None
    output_stem = "demo"

    def resolve_in(self, folder: Path) -> "ModelReference":
        return self


@dataclass(frozen=True)
class _Named:
    """A MODEL that the user named."""

    text: str
    """This is the argument as it was given."""
    path: Path
    """The model is read from this file or folder, so no output may take its place."""

    @property
    def output_stem(self) -> str:
        """Files of results are named with this, unless the user names them."""
        return output_stem_of(self.text or "demo")

    def resolve_in(self, folder: Path) -> "ModelReference":
        """Take a relative path as starting from `folder`. A name that is nothing there, such as a Hub id, stays."""
        in_folder = parse_model(str(folder / self.text.replace("\\", "/")))
        return parse_model(self.text) if isinstance(in_folder, HubId) else in_folder


@dataclass(frozen=True)
class PythonFunction(_Named):
    """A function that returns a model and its example inputs, named as `file.py:name`."""

    function: str
    """The name is empty where the user gave only the file."""


class ExportedProgram(_Named):
    """A `.pt2` file that `torch.export` wrote."""


class StoredProgram(_Named):
    """A `.nsprog` file that `compile` wrote."""


class OnnxFile(_Named):
    """A `.onnx` file."""


class KerasFile(_Named):
    """A `.keras` file."""


@dataclass(frozen=True)
class SavedModel(_Named):
    """A TensorFlow SavedModel, named by its folder or by the graph in it."""

    folder: Path


@dataclass(frozen=True)
class LocalFolder(_Named):
    """A Hugging Face model on this machine, named by its folder or by the configuration in it."""

    folder: Path


class HubId(_Named):
    """A model on the Hugging Face Hub. Nothing is at its `path`, where a file or folder would hide it."""


class OtherFile(_Named):
    """A file of a kind that cannot be run. Loading it is an error."""


ForeignModel = OnnxFile | KerasFile | SavedModel
"""These files declare the shapes of their inputs, and may leave some of them open."""
ModelReference = (
    Demo | PythonFunction | ExportedProgram | StoredProgram | ForeignModel | LocalFolder | HubId | OtherFile
)


def parse_model(text: str | None) -> ModelReference:
    """Tell what a MODEL names: by its suffix in any letter case, and otherwise by what is at its path."""
    if text is None:
        return Demo()
    path = Path(text).expanduser()
    name = path.name.lower()
    file, _, function = text.rpartition(":")
    if name.endswith(".nsprog"):
        return StoredProgram(text, path)
    if file.lower().endswith(".py"):
        return PythonFunction(text, Path(file).expanduser(), function)
    if name.endswith(".py"):
        return PythonFunction(text, path, function="")
    if name.endswith(".pt2"):
        return ExportedProgram(text, path)
    if name == SAVED_MODEL_GRAPH:
        return SavedModel(text, path, folder=path.parent)
    if path.is_dir() and (path / SAVED_MODEL_GRAPH).is_file():
        return SavedModel(text, path, folder=path)
    if name.endswith(".onnx") and not path.is_dir():
        return OnnxFile(text, path)
    if name.endswith(".keras") and not path.is_dir():
        return KerasFile(text, path)
    if path.is_dir():
        return LocalFolder(text, path, folder=path)
    if not path.is_file():
        return HubId(text, path)
    if path.name in ("config.json", "adapter_config.json", "model_index.json"):
        return LocalFolder(text, path, folder=path.parent)
    return OtherFile(text, path)


def output_stem_of(text: str) -> str:
    """Make a name for result files from a MODEL or a script, such as `bert-base-uncased` or `mlp-build`."""
    # Links are not followed, because those in the Hub's cache lead to files that are named by a hash.
    name = re.sub(r"\.(py|nsprog|pt2|onnx|keras)\b", "", Path(os.path.normpath(Path(text).absolute())).name, flags=re.I)
    return re.sub(r"[^\w.-]+", "-", name).strip("-.") or "profile"
