"""Digests of all that decides a model's graph, apart from its options: its files, and the code that builds it."""

import hashlib
import importlib.util
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from neuronscope.runtime.frontends.models.folder_files import MAX_HEADER_BYTES, files_of_model
from neuronscope.runtime.frontends.models.layout import (
    ADAPTER_CONFIG,
    PIPELINE_INDEX,
    Layout,
    base_of_adapter,
    layout_of,
    location_of,
    name_of,
)
from neuronscope.runtime.frontends.models.model_files import find_model_file, read_model_json
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import NeuronscopeError

_MAIN_FILES = {Layout.PIPELINE: PIPELINE_INDEX, Layout.ADAPTER: ADAPTER_CONFIG}
_OWN_CAPTURING_CODE = ("runtime", "traces", "profiler/running")
# People edit the models of these libraries in place, which leaves their versions as they were.
_MODEL_CODE = {"transformers": "", "diffusers": "", "peft": "", "timm": "", "torch": "nn"}
_SETTING_PREFIXES = ("TRANSFORMERS_", "DIFFUSERS_", "PEFT_", "TIMM_", "TORCH_", "PYTORCH_", "USE_")
_OWN_SETTING = "TRANSFORMERS_SDPA_FORCE_GQA"
"""The loader sets this variable itself."""


class Fingerprint(NamedTuple):
    digest: bytes
    locations: tuple[str, ...]
    """The model is read from these folders or ids. An adapter has its base's too."""


def fingerprint_of(request: Request) -> Fingerprint | None:
    """Return the fingerprint of the request's MODEL, or None if it may run code that no digest here covers."""
    if request.trust_remote_code:
        return None
    try:
        return _fingerprint(request)
    except (NeuronscopeError, OSError):
        return None  # Loading the model says what is wrong, if it needs that file at all.


def _fingerprint(request: Request, *, is_base: bool = False) -> Fingerprint | None:
    reference = request.reference
    layout = layout_of(request)
    if layout is None or not isinstance(reference, LocalFolder | HubId) or (is_base and layout is Layout.ADAPTER):
        return None
    location = location_of(reference)
    main_file = find_model_file(location, _MAIN_FILES.get(layout, "config.json"), request.revision)
    if main_file is None:
        return None
    parts: list[object] = [location, name_of(reference)]
    if isinstance(reference, HubId):
        # The Hub's files are downloaded into a folder that is named for their commit.
        parts += [main_file.parent.name, _file_digest(main_file)]
    else:
        files = files_of_model(reference.folder)
        parts += [(str(file.relative_to(reference.folder)), _file_digest(file)) for file in files]
        if layout is Layout.COMPONENT:  # The size of its inputs depends on the autoencoder beside it.
            parts.append(_file_digest(reference.folder.resolve().parent / "vae/config.json"))
    if layout is not Layout.ADAPTER:
        return Fingerprint(_digest(parts), (location,))

    entries = read_model_json(location, ADAPTER_CONFIG, request.revision) or {}
    base, revision = base_of_adapter(entries, location, name_of(reference))
    of_base = _fingerprint(replace(request, model=base.text, revision=revision), is_base=True)
    if of_base is None:
        return None
    return Fingerprint(_digest([*parts, of_base.digest]), (location, *of_base.locations))


def _file_digest(path: Path) -> bytes | None:
    """Digest what a shape-only capture can read of a file. Of weights, that is at most their types and shapes."""
    if not path.is_file():
        return None
    if path.suffix in (".bin", ".gguf"):
        return b""
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            header_bytes = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
            return hashlib.sha256(file.read(header_bytes)).digest()
        return hashlib.file_digest(file, "sha256").digest()


@cache
def code_digest() -> bytes:
    """Digest the code that captures a model, and the settings that steer it, without importing any of it."""
    package = Path(__file__).parents[3]
    parts: list[object] = [sys.version, platform.machine(), sorted(_installed_versions())]
    for folder in _OWN_CAPTURING_CODE:
        parts += sorted(_source_files(package / folder))
    for library, folder in _MODEL_CODE.items():
        found = importlib.util.find_spec(library)
        if found and found.origin:
            parts += sorted(_source_files(Path(found.origin).parent / folder))
    settings = [item for item in os.environ.items() if item[0].startswith(_SETTING_PREFIXES)]
    parts += sorted(item for item in settings if item[0] != _OWN_SETTING)
    return _digest(parts)


def _installed_versions() -> Iterator[str]:
    """Name every installed package with its version, since a model may take another path if one is present."""
    for folder in set(sys.path):
        with suppress(OSError), os.scandir(folder or ".") as files:
            yield from (file.name for file in files if file.name.endswith((".dist-info", ".egg-info")))


def _source_files(folder: Path | str) -> Iterator[tuple[str, int, int]]:
    """Yield each Python file under a folder with its size and its time, which are what Python's own cache goes by."""
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            if file.name.endswith(".py"):
                with suppress(OSError):
                    status = file.stat()
                    yield file.path, status.st_size, status.st_mtime_ns
            elif file.name != "__pycache__" and file.is_dir(follow_symlinks=False):
                yield from _source_files(file.path)


def _digest(parts: Iterable[object]) -> bytes:
    return hashlib.sha256(ascii(list(parts)).encode()).digest()
