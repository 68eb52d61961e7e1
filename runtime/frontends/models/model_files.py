"""The small files of a Hugging Face model, from its folder or from the Hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from neuronscope.runtime.frontends.models.hub_errors import hub_error
from neuronscope.traces.errors import InputError, describe


def find_model_file(location: str, filename: str, revision: str | None) -> Path | None:
    """Return a file of a model's folder or Hub repository, downloaded if need be, or None if it has no such file."""
    if Path(location).is_dir():
        path = Path(location, filename)
        return path if path.is_file() else None
    try:
        if filename != "config.json" and _is_known_to_be_absent(location, filename, revision):
            return None
        return Path(huggingface_hub.hf_hub_download(location, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        if _is_absent_from_known_model(location, revision, error):
            return None
        raise hub_error(location, revision, error) from error


def _is_known_to_be_absent(location: str, filename: str, revision: str | None) -> bool:
    """The cache remembers what a commit lacks. Fetching config.json, which comes first, has found the latest commit."""
    cached = huggingface_hub.try_to_load_from_cache(location, filename, revision=revision)
    return cached is not None and not isinstance(cached, str)


def _is_absent_from_known_model(location: str, revision: str | None, error: Exception) -> bool:
    """Where the Hub gives no clear answer, a model that was downloaded before is taken as it is on this machine."""
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return False
    return isinstance(huggingface_hub.try_to_load_from_cache(location, "config.json", revision=revision), str)


def read_model_json(location: str, filename: str, revision: str | None) -> dict[str, Any] | None:
    """Return the entries of a model's JSON file, which may start with a byte-order mark, or None if it is absent."""
    path = find_model_file(location, filename, revision)
    if path is None:
        return None
    try:
        entries = json.loads(path.read_bytes())
        if not isinstance(entries, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the {filename} of {location} ({describe(error)}). Mend that file.") from error
    return entries
