"""Choose modules by pattern, as `--keep` and `--dump` do."""

from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import cache

from neuronscope.traces.errors import unknown_name
from neuronscope.traces.settings.declaration import split_patterns


def matcher(text: str | None) -> Callable[[str], bool]:
    """A pattern is a run of whole names anywhere in a path, with wildcards: `h.2` is in `gpt.h.2.mlp`, not `h.21`."""
    patterns = [f"*.{pattern.strip('.')}.*" for pattern in split_patterns(text)]
    return cache(lambda path: any(fnmatchcase(f".{path}.", pattern) for pattern in patterns))


def check_patterns(flag: str, text: str | None, paths: Collection[str]) -> None:
    for pattern in split_patterns(text):
        if not any(map(matcher(pattern), paths)):
            depth = pattern.count(".") + 1
            parts = [path.split(".") for path in paths if path]
            names = {".".join(names[start : start + depth]) for names in parts for start in range(len(names))}
            raise unknown_name(f"module for {flag}:", pattern, sorted(names) or ["(the model has no submodules)"])
