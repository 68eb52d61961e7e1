"""The type of a model's weights, which its configuration does not always name."""

import json
from collections import Counter
from math import prod
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import errors

from neuronscope.runtime.frontends.models.folder_files import MAX_HEADER_BYTES
from neuronscope.runtime.frontends.models.model_files import read_model_json
from neuronscope.runtime.frontends.models.unanswered import UNANSWERED, HubQuestion
from neuronscope.traces.notes import Note

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_WIDE_HIDDEN_SIZE = 2048
"""A model this wide has about a billion parameters or more. Few such are run in FP32, so that guess gets a warning."""


def own_dtype(
    config: Any, location: str, revision: str | None, *, is_quantized: bool
) -> tuple[torch.dtype, Note | None]:
    """Return the type that the configuration names, or else that of the weights. A note says if it is a guess."""
    named = config.dtype or config.get_text_config().dtype
    if named and not (is_quantized and named.itemsize == 1):
        return named, None
    if is_quantized:
        return torch.bfloat16, Note(
            "config.json names no dtype, so BF16 is assumed for what is not quantized. --dtype sets another."
        )
    stored = _commonest_float(location, revision)
    if stored:
        return stored, None
    text = (
        "config.json names no dtype, and no safetensors file tells it, so FP32 is assumed. Most recent models ship in "
        "half that size: pass --dtype bf16."
    )
    is_wide = (getattr(config.get_text_config(), "hidden_size", None) or 0) >= _WIDE_HIDDEN_SIZE
    return torch.float32, Note.warning(text) if is_wide else Note(text)


def _commonest_float(location: str, revision: str | None) -> torch.dtype | None:
    """Return the type of most values in the first file of weights, of which only the header is read."""
    try:
        tensors = _header(location, "model.safetensors", revision)
        if tensors is None:
            index = read_model_json(location, "model.safetensors.index.json", revision)
            tensors = _header(location, min(index["weight_map"].values()), revision) if index else None
        elements: Counter[str] = Counter()
        for dtype, shape in tensors or ():
            if dtype in _FLOATS:
                elements[dtype] += prod(shape)
    except Exception:
        return None  # Shapes need no weights, and loading these would report what is wrong with them.
    return _FLOATS[elements.most_common(1)[0][0]] if elements else None


def _header(location: str, filename: str, revision: str | None) -> list[tuple[str, list[int]]] | None:
    """Return the type and shape of each tensor in a safetensors file, or None if there is no such file."""
    if Path(location).is_dir():
        path = Path(location, filename)
    elif isinstance(cached := huggingface_hub.try_to_load_from_cache(location, filename, revision=revision), str):
        path = Path(cached)
    else:
        try:
            remote = huggingface_hub.parse_safetensors_file_metadata(location, filename, revision=revision)
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception:
            UNANSWERED.add(HubQuestion(location, filename, revision, is_about_header=True))
            raise
        return [(tensor.dtype, tensor.shape) for tensor in remote.tensors.values()]
    if not path.is_file():
        return None
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
        header = json.loads(file.read(length))
    return [(tensor["dtype"], tensor["shape"]) for name, tensor in header.items() if name != "__metadata__"]
