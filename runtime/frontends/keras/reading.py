"""Read a `.keras` file on Keras's PyTorch back end, without running code from it unless the user asks."""

import importlib
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any

from neuronscope.traces.errors import FileError, InputError, describe

_HDF5_SIGNATURE = b"\x89HDF"


def import_keras() -> ModuleType:
    """Keras chooses its back end and its device once, from the environment, when it is first imported."""
    settings = {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu"}
    earlier = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        keras = importlib.import_module("keras")
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
    if keras.backend.backend() != "torch":
        raise InputError(
            f"Keras is already running on {keras.backend.backend()} in this process, and only its PyTorch back end "
            "can be recorded. Set KERAS_BACKEND=torch before importing it."
        )
    return keras


def read_model(path: Path, *, trusts_code: bool) -> Any:
    try:
        with path.open("rb") as file:
            is_hdf5 = file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
    except OSError as error:
        raise FileError(f"Cannot read {path} ({describe(error)}). Check the path.") from error
    if is_hdf5:
        raise FileError(f"{path} is in Keras's older HDF5 format. Load it in Keras 3, and save it again as .keras.")
    if not zipfile.is_zipfile(path):
        raise FileError(f"{path} is damaged, or is no Keras model: it is not a zip archive. Download or save it again.")
    keras = import_keras()
    try:
        with tempfile.TemporaryDirectory(prefix="neuronscope-") as scratch:
            # Keras knows the suffix only in lower case, and would unpack large weights beside the user's file.
            copy = shutil.copyfile(path, Path(scratch, "model.keras"))
            return keras.saving.load_model(copy, compile=False, safe_mode=not trusts_code)
    except Exception as error:
        raise _load_error(path, error) from error


def _load_error(path: Path, error: Exception) -> Exception:
    """Keras wraps an error once for each model around the layer, with its whole configuration, so find the first."""
    cause: BaseException = error
    while (earlier := cause.__cause__ or cause.__context__) is not None:
        cause = earlier
    text = str(error) + str(cause)
    if "safe_mode" in text:
        return InputError(
            f"{path} holds Python code, as in a Lambda layer, which loading it would run. If you trust its author, "
            "pass --trust-remote-code."
        )
    if "Could not locate" in text:
        missing = text.partition("Could not locate ")[2].partition(". ")[0][:200]
        return InputError(
            f"{path} needs the {missing}, whose code is not in the file. Export the model to ONNX, or load it with "
            "that code on Keras's PyTorch back end and pass it as file.py:name."
        )
    return FileError(f"Cannot load {path} ({describe(cause)}). Download or save it again, with Keras 3.")
