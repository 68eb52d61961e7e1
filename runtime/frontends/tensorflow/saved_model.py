"""Convert a SavedModel in another process, which keeps TensorFlow's memory, threads and log out of this one."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from neuronscope.runtime.frontends.onnx.graph import Model
from neuronscope.runtime.frontends.onnx.reading import parse_onnx
from neuronscope.traces.errors import FileError

_CONVERTER = Path(__file__).with_name("convert.py")


def read_saved_model(folder: Path, *, trusts_code: bool) -> Model:
    files = (*folder.glob("*.pb"), *folder.glob("variables/*"))
    last_change_ns = max((file.stat().st_mtime_ns for file in files if file.exists()), default=0)
    return _converted(folder, folder.resolve(), last_change_ns, trusts_code)


@lru_cache(maxsize=1)  # A sweep asks for one model many times.
def _converted(folder: Path, resolved: Path, _last_change_ns: int, trusts_code: bool) -> Model:
    with tempfile.TemporaryDirectory(prefix="neuronscope-") as scratch:
        # With -P, no module is imported from the converter's folder or from the model's.
        command = [sys.executable, "-P", str(_CONVERTER), str(resolved), scratch, "trusted" if trusts_code else ""]
        environment = os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""}
        finished = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        refusal = Path(scratch, "refusal.txt")
        if refusal.exists():
            raise FileError(f"Cannot read the SavedModel {folder}: {refusal.read_text(encoding='utf-8')}")
        if finished.returncode:
            last_lines = finished.stderr.decode(errors="replace").strip().splitlines()[-1:]
            raise FileError(
                f"TensorFlow stopped with status {finished.returncode} on {folder} ({''.join(last_lines)[:400]}). "
                "Check that `python -m tf2onnx.convert --saved-model` can convert it."
            )
        return replace(parse_onnx(Path(scratch, "model.onnx").read_bytes(), folder), name=resolved.name)
