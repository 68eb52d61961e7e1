"""Find a model's repeated layers, by which a training step is pipelined, recomputed and sharded."""

import re
from functools import lru_cache

_UP_TO_FIRST_NUMBER = re.compile(r"(?:[^.]*\.)*?\d+(?=\.|$)")


@lru_cache(maxsize=4096)
def layer_of(module: str) -> str | None:
    """Return the outermost numbered module around a module, such as `model.layers.7`, or None if there is none."""
    match = _UP_TO_FIRST_NUMBER.match(module)
    return match.group() if match else None
