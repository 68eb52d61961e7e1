"""The files that a command reads, which none of its outputs may replace."""

import os
from pathlib import Path

from neuronscope.runtime.frontends.models.folder_files import files_of_model, files_of_onnx_model, files_of_saved_model
from neuronscope.runtime.frontends.models.reference import (
    HubId,
    LocalFolder,
    OnnxFile,
    PythonFunction,
    SavedModel,
    parse_model,
)
from neuronscope.runtime.options import device_file_of


def python_files(script: Path) -> list[Path]:
    """Return a Python file and its neighbours, any of which it may import."""
    return [script, *script.resolve().parent.glob("*.py")]


def model_files(model: str | None) -> list[Path]:
    """Return the files from which a MODEL is loaded."""
    reference = parse_model(model)
    if isinstance(reference, LocalFolder):
        return files_of_model(reference.folder)
    if isinstance(reference, OnnxFile):
        return files_of_onnx_model(reference.path)
    if isinstance(reference, SavedModel):
        return files_of_saved_model(reference.folder)
    if isinstance(reference, PythonFunction):
        return python_files(reference.path)
    if isinstance(reference, HubId):
        from huggingface_hub.constants import HF_HUB_CACHE

        cached = Path(HF_HUB_CACHE, f"models--{reference.text.replace('/', '--')}")
        return list(cached.glob("snapshots/*/*")) if os.path.isdir(cached) else []  # noqa: PTH112 - It never raises.
    return [reference.path] if reference.path else []


def device_files(*instances: str | None) -> list[Path]:
    """Return the device files among these values of `--instance`."""
    paths = [device_file_of(instance.strip()) for instance in instances if instance]
    return [path.expanduser() for path in paths if path is not None]


def trace_files(path: Path) -> list[Path]:
    """Return the files of a trace or a measurement. An export of AWS's is a folder of tables with capitalized names."""
    if path.is_dir():
        return list(path.glob("[A-Z]*.parquet"))
    if path.suffix.lower() == ".parquet":
        return [path, *trace_files(path.parent)]
    return [path]
