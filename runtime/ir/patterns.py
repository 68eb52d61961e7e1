"""Choose modules by pattern, as `--keep` and `--dump` do."""

from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import cache

from neuronscope.traces.errors import unknown_name
from neuronscope.traces.settings.declaration import split_patterns


def matcher(text: str | None) -> Callable[[str], bool]:
    """Make a function that says whether a module's path matches any of the patterns in `text`.

    A pattern is a run of whole names anywhere in a path, and may have wildcards. `h.2` matches `gpt.h.2.mlp`, but not
    `gpt.h.21`.
    """
    patterns = [f"*.{pattern.strip('.')}.*" for pattern in split_patterns(text)]
    return cache(lambda path: any(fnmatchcase(f".{path}.", pattern) for pattern in patterns))


def check_patterns(flag: str, text: str | None, paths: Collection[str]) -> None:
    """Raise if one of the patterns in `text` matches none of the modules' paths."""
    for pattern in split_patterns(text):
        matches = matcher(pattern)
        if not any(matches(path) for path in paths):
            known = _runs_of_names(paths, length=pattern.count(".") + 1)
            raise unknown_name(f"module for {flag}:", pattern, known or ["(the model has no submodules)"])


def _runs_of_names(paths: Collection[str], length: int) -> list[str]:
    """List every run of `length` names in the paths, and the shorter runs at their ends."""
    runs = set()
    for path in paths:
        names = path.split(".") if path else []
        for start in range(len(names)):
            runs.add(".".join(names[start : start + length]))
    return sorted(runs)
