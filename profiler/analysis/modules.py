"""Time by module, with repeated layers folded together, and by type of operator."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import pandas as pd

ModulePath = tuple[str, ...]
# What a layer holds is a set of its operators, each as its path within the layer, its name and its shapes.
_Contents = set[tuple[ModulePath, str, str]]

_MAX_LISTED_NUMBERS = 4
NO_GROUP = -1


def fold_modules(ops: pd.DataFrame) -> pd.Series:
    """Return each row's module with the numbers of like layers replaced: `layer.3.mlp` becomes `layer.*.mlp`.

    Numbered siblings are alike if their matmuls have the same shapes, or, where they have none, all their operators
    do. Where siblings repeat in more than one way, each set is named by its numbers, as in `features.{5,7}`.
    """
    labels = _label_repeated_layers(_layer_contents(ops))

    def fold(module: str) -> str:
        names = module.split(".")
        for layer, _ in _numbered_layers(module):
            names[len(layer) - 1] = labels.get(layer, layer[-1])
        return ".".join(names)

    return ops["module"].map({module: fold(module) for module in ops["module"].unique().tolist()})


@lru_cache(maxsize=16384)
def _numbered_layers(module: str) -> list[tuple[ModulePath, ModulePath]]:
    """Return the path of each numbered layer that holds a module, with the module's path within it."""
    path = tuple(module.split("."))
    return [(path[:depth], path[depth:]) for depth, name in enumerate(path, 1) if name.isdecimal()]


def _layer_contents(ops: pd.DataFrame) -> dict[ModulePath, _Contents]:
    """Return what each numbered layer holds: its matmuls, or all its operators where it has no matmul."""
    columns = ops["module"], ops["op"], ops["shapes"].fillna(""), ops["model_flops"].fillna(0) > 0
    matmuls: dict[ModulePath, _Contents] = defaultdict(set)
    others: dict[ModulePath, _Contents] = defaultdict(set)
    for module, op, shapes, is_matmul in dict.fromkeys(zip(*(column.tolist() for column in columns), strict=True)):
        contents = matmuls if is_matmul else others
        for layer, within in _numbered_layers(module):
            contents[layer].add((within, op, shapes))
    return others | matmuls


def _label_repeated_layers(contents: dict[ModulePath, _Contents]) -> dict[ModulePath, str]:
    """Return the label that replaces the number of each layer that has a like sibling."""
    like_siblings: dict[ModulePath, dict[frozenset[object], list[str]]] = defaultdict(lambda: defaultdict(list))
    for path, held in contents.items():
        parent, number = path[:-1], path[-1]
        like_siblings[parent][frozenset(held)].append(number)

    labels = {}
    for parent, numbers_by_contents in like_siblings.items():
        repeats = [numbers for numbers in numbers_by_contents.values() if len(numbers) > 1]
        for numbers in repeats:
            label = "*" if len(repeats) == 1 else list_numbers(numbers)
            for number in numbers:
                labels[(*parent, number)] = label
    return labels


def list_numbers(numbers: list[str]) -> str:
    listed = sorted(numbers, key=int)
    if len(listed) > _MAX_LISTED_NUMBERS:
        listed = [*listed[:2], "…", listed[-1]]
    return "{" + ",".join(listed) + "}"


class _Level(NamedTuple):
    """One level of a module's path in the tree."""

    label: str
    """The tree shows this, such as `layer.*`."""
    copy: str
    """This tells apart the layers that share the label, such as `3`."""


def _levels(folded: str, module: str) -> list[_Level]:
    """Split a module's path into levels. A number belongs to the level of the name before it."""
    if not module:
        return []
    levels: list[_Level] = []
    for shown, real in zip(folded.split("."), module.split("."), strict=True):
        if real.isdecimal() and levels:
            levels[-1] = _Level(f"{levels[-1].label}.{shown}", real)
        else:
            levels.append(_Level(shown, real))
    return levels


@dataclass(slots=True)
class _TreeNode:
    parent: int
    label: str
    group: int = NO_GROUP
    copies: set[str] = field(default_factory=set)
    time_by_bound_ns: Counter[str] = field(default_factory=Counter)

    def as_row(self) -> dict[str, object]:
        return {
            "parent": self.parent,
            "label": self.label,
            "group": self.group,
            "copies": max(len(self.copies), 1),
            "time_ns": self.time_by_bound_ns.total(),
            "bound": self.time_by_bound_ns.most_common(1)[0][0],
        }


def bound_or_limiter(ops: pd.DataFrame) -> pd.Series:
    """Return each row's bound. Host time and overhead have none and go by their limiter; the rest is unclassified."""
    limiters = ops["limiter"].where(ops["limiter"].isin(["host", "overhead"]), "unclassified")
    return ops["bound"].where(ops["bound"].notna(), limiters)


class TypeTime(NamedTuple):
    """The time of all the operators of one type."""

    op: str
    time_s: float
    by_bound_s: dict[str, float]
    """Bounds without time are left out."""


def time_by_type(ops: pd.DataFrame, limit: int) -> list[TypeTime]:
    """Return the types of operator with the most time, slowest first. An in-place operator counts as its plain form."""
    timed = ops[ops["time_s"] > 0]
    times_s = timed["time_s"].groupby([timed["op"].str.removesuffix("_"), bound_or_limiter(timed)]).sum()
    totals_s = times_s.groupby(level=0).sum().nlargest(limit)
    return [TypeTime(op, total_s, times_s[op].to_dict()) for op, total_s in totals_s.items()]


def module_tree(ops: pd.DataFrame) -> pd.DataFrame:
    """Return the tree of modules, with a row for each node. Parents come before their children.

    Node 0 is the whole program, and the leaves are groups of like operators. A node's `bound` is the one with most
    of its time.
    """
    nodes = [_TreeNode(parent=-1, label="")]
    numbers: dict[tuple[int, str | int], int] = {}

    def find_or_add(parent: int, label: str, group: int = NO_GROUP) -> int:
        key = (parent, label if group == NO_GROUP else group)
        if key not in numbers:
            numbers[key] = len(nodes)
            nodes.append(_TreeNode(parent, label, group))
        return numbers[key]

    keys = ["folded", "module", "op", "group", bound_or_limiter(ops)]
    for (folded, module, op, group, bound), time_ns in ops.groupby(keys, sort=False)["time_ns"].sum().items():
        number = 0
        nodes[number].time_by_bound_ns[bound] += time_ns
        for level in _levels(folded, module):
            number = find_or_add(number, level.label)
            nodes[number].copies.add(level.copy)
            nodes[number].time_by_bound_ns[bound] += time_ns
        leaf = find_or_add(number, op, group)
        nodes[leaf].time_by_bound_ns[bound] += time_ns
    return pd.DataFrame([node.as_row() for node in nodes])
