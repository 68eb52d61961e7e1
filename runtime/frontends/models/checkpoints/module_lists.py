"""Match layers against the lists of modules in a `quantization_config`, which may hold thousands of names."""

import re
from collections.abc import Callable, Iterable
from fnmatch import translate
from typing import Any

from neuronscope.runtime.frontends.models.checkpoints.scheme import Layer

Matcher = Callable[[Layer], bool]

_PLAIN_NAME = re.compile(r"[\w.-]+")
_WILDCARD_NAME = re.compile(r"[\w*][\w.*-]*")


def listed(entries: dict[str, Any], *keys: str) -> list[str]:
    """Return the names under all these keys. Each may be absent, null, one name or a list."""
    names: list[str] = []
    for key in keys:
        value = entries.get(key) or []
        names += [value] if isinstance(value, str) else value
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{' or '.join(keys)} must list names")
    return names


def within(patterns: Iterable[str]) -> Matcher:
    """Match the layers in any of these modules, each a run of whole names, with wildcards or as a regex."""
    plain = set()
    wildcards = []
    regexes = []
    for pattern in patterns:
        if _PLAIN_NAME.fullmatch(pattern):
            plain.add(pattern.strip("."))
        elif _WILDCARD_NAME.fullmatch(pattern):
            wildcards.append(re.compile(translate(f"*.{pattern.rstrip('.')}.*")))
        elif pattern:
            regexes.append(re.compile(rf"(?:{pattern.removeprefix('re:')})(?:(?<=\.)|(?=\.|$))"))

    def has_match(name: str) -> bool:
        weight = f"{name}.weight"
        return (
            not plain.isdisjoint(_runs_of_names(weight))
            or any(wildcard.match(f".{weight}.") for wildcard in wildcards)
            or any(regex.match(name) for regex in regexes)
        )

    return lambda layer: any(map(has_match, layer.names))


def exactly(targets: Iterable[str]) -> Matcher:
    """Match as compressed-tensors does: by a module's whole path, by a regex after `re:`, or by its class."""
    plain = set(targets)
    regexes = [re.compile(target.removeprefix("re:")) for target in plain if target.startswith("re:")]

    def matches(layer: Layer) -> bool:
        classes = (layer.class_name, "Embedding" if layer.role == "embedding" else "Linear")
        if not plain.isdisjoint((*layer.names, *classes)):
            return True
        return any(regex.match(name) for regex in regexes for name in layer.names)

    return matches


def _runs_of_names(path: str) -> list[str]:
    names = path.split(".")
    return [".".join(names[start:end]) for start in range(len(names)) for end in range(start + 1, len(names) + 1)]
