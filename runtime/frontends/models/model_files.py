"""The small files of a Hugging Face model, from its folder or from the Hub."""

import json
from pathlib import Path
from typing import Any

from neuronscope.traces.errors import InputError, describe


def find_model_file(location: str, filename: str, revision: str | None) -> Path | None:
    """Return a file of a model's folder or Hub repository, downloaded if need be, or None if it has no such file."""
    if Path(location).is_dir():
        path = Path(location, filename)
        return path if path.is_file() else None
    # The Hub's client takes a while to import, which a folder need not wait for.
    from neuronscope.runtime.frontends.models.hub_files import find_hub_file

    return find_hub_file(location, filename, revision)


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
