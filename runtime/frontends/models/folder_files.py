"""The files of a model's folder that its libraries read."""

import mmap
import os
import re
from pathlib import Path

# These are configurations, weights, the tokenizer and the model's own code. Results that a user keeps in the same
# folder are not among them.
_PATTERNS = (
    "*config.json",
    "*/*config.json",
    "model_index.json",
    "*/*.safetensors",
    "*/*.bin",
    "*.index.json",
    "*/*.index.json",
    "*.safetensors",
    "*.bin",
    "*.gguf",
    "*.py",
    "tokenizer*.json",
    "tekken.json",
    "*vocab*.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "normalizer.json",
    "chat_template.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "*.spm",
    "*.codes",
    "*.tiktoken",
)
DUMP_SUFFIX = "-dump.safetensors"
MAX_HEADER_BYTES = 100_000_000
"""The safetensors format allows no longer header."""
_ONNX_DATA_ENTRY = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""This is how protobuf encodes the key `location` and the length of its value, which follows."""


def files_of_model(folder: Path) -> list[Path]:
    found = {path for pattern in _PATTERNS for path in folder.glob(pattern)}
    return sorted(path for path in found if not path.name.endswith(DUMP_SUFFIX))


def files_of_saved_model(folder: Path) -> list[Path]:
    return [path for pattern in ("*.pb", "variables/*", "assets/*") for path in folder.glob(pattern)]


def files_of_onnx_model(path: Path) -> list[Path]:
    """Return a model and its external data. Searching its bytes takes a fraction of the time that parsing does."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            names = {data[at.end() : at.end() + at[1][0]] for at in _ONNX_DATA_ENTRY.finditer(data)}
    except (OSError, ValueError):  # Reading the model says what is wrong with it.
        return [path]
    return [path, *(path.parent / os.fsdecode(name) for name in sorted(names) if b"\0" not in name)]
