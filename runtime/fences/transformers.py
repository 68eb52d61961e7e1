"""Every use of a private API of transformers, so that an upgrade has one file to check."""

from typing import Any


def model_from_config(model_class: Any, config: Any, dtype: Any) -> Any:
    """Build a model of a concrete class without reading weights. Only the Auto classes have a public way to do so."""
    return model_class._from_config(config, dtype=dtype)
