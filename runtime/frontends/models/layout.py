"""Tell which library wrote a model's folder or Hub repository, by the files in it."""

import importlib.util
from enum import Enum
from pathlib import Path
from typing import Any

import huggingface_hub

from neuronscope.runtime.frontends.models.model_files import find_model_file, read_model_json
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder, parse_model
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError

PIPELINE_INDEX = "model_index.json"
ADAPTER_CONFIG = "adapter_config.json"


class Layout(Enum):
    TRANSFORMERS = "a model of transformers"
    ADAPTER = "a PEFT adapter"
    PIPELINE = "a diffusers pipeline"
    COMPONENT = "a component of a diffusers pipeline"


def location_of(reference: LocalFolder | HubId) -> str:
    """Return the folder or the id, as the Hugging Face libraries take it."""
    return str(reference.folder) if isinstance(reference, LocalFolder) else reference.text


def name_of(reference: LocalFolder | HubId) -> str:
    return reference.folder.resolve().name if isinstance(reference, LocalFolder) else reference.text


def _is_on_this_machine(location: str, filename: str, revision: str | None) -> bool:
    if Path(location).is_dir():
        return Path(location, filename).is_file()
    try:
        return isinstance(huggingface_hub.try_to_load_from_cache(location, filename, revision=revision), str)
    except (ValueError, OSError):  # It is no id. Asking the Hub for it will say so.
        return False


def layout_of(request: Request) -> Layout | None:
    """Return the layout of the request's MODEL, or None if that is neither a folder nor an id."""
    reference = request.reference
    if not isinstance(reference, LocalFolder | HubId):
        return None
    location, revision = location_of(reference), request.revision
    markers = {PIPELINE_INDEX: Layout.PIPELINE, ADAPTER_CONFIG: Layout.ADAPTER}
    for filename, layout in markers.items():
        if _is_on_this_machine(location, filename, revision):
            return layout
    was_downloaded = _is_on_this_machine(location, "config.json", revision)
    entries = read_model_json(location, "config.json", revision)
    if not was_downloaded:
        for filename, layout in markers.items():
            if find_model_file(location, filename, revision):
                return layout
    if entries and "_class_name" in entries and "model_type" not in entries:
        return Layout.COMPONENT
    return Layout.TRANSFORMERS


def require_extra(package: str, request: Request, kind: str, also: tuple[str, ...] = ()) -> None:
    """Raise if the package that reads a kind of MODEL is not installed. Its extra, of the same name, has `also` too."""
    missing = [name for name in (package, *also) if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(
            f"{request.model} is {kind}, which needs {missing[0]}. Install it with "
            f"`pip install 'neuronscope[{package}]'`."
        )


def base_of_adapter(entries: dict[str, Any], location: str, name: str) -> tuple[LocalFolder | HubId, str | None]:
    """Return the base model and its revision. A path may start from here, from the adapter's folder, or its parent."""
    text = entries.get("base_model_name_or_path")
    if isinstance(text, str) and text:
        base = parse_model(text)
        for folder in (Path(location), Path(location).resolve().parent):
            if isinstance(base, HubId) and Path(location).is_dir():
                base = base.resolve_in(folder)
        if isinstance(base, LocalFolder | HubId):
            return base, entries.get("revision") if isinstance(base, HubId) else None
    raise InputError(
        f"The adapter {name} names no base model. Set base_model_name_or_path in its {ADAPTER_CONFIG} to a Hugging "
        "Face id or folder."
    )
