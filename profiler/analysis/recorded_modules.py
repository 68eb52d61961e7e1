"""Fold the like layers of a trace from PyTorch's profiler, which numbers a class's modules through the whole model."""

from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from neuronscope.profiler.analysis.modules import ModulePath, fold_modules, list_numbers


def fold_recorded_modules(ops: pd.DataFrame) -> pd.Series:
    """Return each row's module with the numbers of like layers replaced.

    `Block.0.Linear.1` and `Block.1.Linear.3` are each their block's second, and become `Block.*.Linear.{1,3}`.
    """
    renumbered = _numbered_within_parents(ops["module"].unique().tolist())
    folded = fold_modules(ops.assign(module=ops["module"].map(renumbered)))
    is_first = ~ops["module"].duplicated()
    pairs = zip(ops["module"][is_first], folded[is_first], strict=True)
    paths = {module: tuple(fold.split(".")) for module, fold in pairs}

    # Each folded layer stands for some of the profiler's numbers, which name it again.
    numbers: dict[ModulePath, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for module, path in paths.items():
        for depth, name in enumerate(module.split(".")):
            if name.isdecimal():
                numbers[path[:depth]][path[depth]].add(name)

    def label(parent: ModulePath, name: str) -> str:
        siblings = numbers.get(parent, {})
        if name not in siblings:
            return name
        if len(siblings[name]) == 1:
            return next(iter(siblings[name]))
        return "*" if name == "*" or len(siblings) == 1 else list_numbers(list(siblings[name]))

    labelled = {
        module: ".".join(label(path[:depth], name) for depth, name in enumerate(path)) for module, path in paths.items()
    }
    return ops["module"].map(labelled)


def _numbered_within_parents(modules: Iterable[str]) -> dict[str, str]:
    """Number each parent's modules of one class from 0."""
    paths = {module: tuple(module.split(".")) for module in modules}
    children: dict[ModulePath, set[str]] = defaultdict(set)
    for path in paths.values():
        for depth, name in enumerate(path):
            if name.isdecimal():
                children[path[:depth]].add(name)
    positions = {
        (*parent, name): str(position)
        for parent, names in children.items()
        for position, name in enumerate(sorted(names, key=lambda name: (len(name), name)))
    }
    return {
        module: ".".join(positions.get(path[:depth], name) for depth, name in enumerate(path, 1))
        for module, path in paths.items()
    }
