"""Every use of a private API of transformers, so that an upgrade has one file to check."""

from pathlib import Path
from typing import Any

from transformers.utils import cached_file


def model_from_config(model_class: Any, config: Any, dtype: Any) -> Any:
    """Build a model of a concrete class without reading weights. Only the Auto classes have a public way to do so."""
    return model_class._from_config(config, dtype=dtype)


def find_model_file(location: str, filename: str) -> Path | None:
    """Return a file of a model's folder or Hub repository, downloaded if need be, or None if there is no such file."""
    path = cached_file(location, filename, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None
