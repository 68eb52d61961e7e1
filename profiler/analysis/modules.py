"""Time by module, with repeated layers folded together."""

from collections import defaultdict

import pandas as pd

Path = tuple[str, ...]


def fold_modules(ops: pd.DataFrame) -> pd.Series:
    """Each row's module, with the numbers of like layers replaced: `layer.3.attention` becomes `layer.*.attention`.

    Numbered siblings are alike if their matmuls have the same shapes, or, where they have none, all their operators
    do. Where siblings repeat in more than one way, each set is named by its numbers, as in `features.{5,7}`.
    """
    contents: dict[Path, dict[bool, set[tuple[Path, str, str]]]] = defaultdict(lambda: defaultdict(set))
    kinds = ops[["module", "op"]].assign(shapes=ops["shapes"].fillna(""), multiplies=ops["model_flops"].fillna(0) > 0)
    for module, op, shapes, multiplies in kinds.drop_duplicates().to_numpy().tolist():
        path = tuple(module.split("."))
        for depth, name in enumerate(path):
            if name.isdecimal():
                contents[path[: depth + 1]][multiplies].add((path[depth + 1 :], op, shapes))
    alike: dict[Path, dict[frozenset[object], list[str]]] = defaultdict(lambda: defaultdict(list))
    for path, held in contents.items():
        alike[path[:-1]][frozenset(held[True] or held[False])].append(path[-1])
    labels: dict[Path, str] = {}
    for parent, sets in alike.items():
        repeated = [sorted(numbers, key=int) for numbers in sets.values() if len(numbers) > 1]
        for numbers in repeated:
            listed = numbers if len(numbers) <= 4 else [*numbers[:2], "…", numbers[-1]]
            labels |= {
                (*parent, number): "*" if len(repeated) == 1 else f"{{{','.join(listed)}}}" for number in numbers
            }

    def fold(module: str) -> str:
        path = tuple(module.split("."))
        return ".".join(labels.get(path[: depth + 1], name) for depth, name in enumerate(path))

    return ops["module"].map({module: fold(module) for module in ops["module"].unique()})


def _levels(folded: str, module: str) -> list[tuple[str, str]]:
    """A number belongs to the name before it. Each level as it is shown, and as this row really has it."""
    levels: list[tuple[str, str]] = []
    for shown, real in zip(folded.split("."), module.split("."), strict=True) if module else ():
        if real.isdecimal() and levels:
            levels[-1] = f"{levels[-1][0]}.{shown}", real
        else:
            levels.append((shown, real))
    return levels


def module_tree(ops: pd.DataFrame) -> pd.DataFrame:
    """Node 0 is the whole program, and the leaves are groups of like operators. Parents come before children."""
    numbers: dict[object, int] = {(): 0}
    nodes = [{"parent": -1, "label": "", "group": -1}]
    copies: dict[int, set[str]] = defaultdict(set)
    times_ns: dict[int, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    sums = ops.groupby(["folded", "module", "op", "group", "cause"], sort=False)["time_ns"].sum()
    for (folded, module, op, group, cause), time_ns in sums.items():
        key: tuple[object, ...] = ()
        times_ns[0][cause] += time_ns
        for label, real in (*_levels(folded, module), (op, None)):
            parent, key = numbers[key], (*key, group if real is None else label)
            if key not in numbers:
                numbers[key] = len(nodes)
                nodes.append({"parent": parent, "label": label, "group": group if real is None else -1})
            copies[numbers[key]].add(real or "")
            times_ns[numbers[key]][cause] += time_ns
    return pd.DataFrame(nodes).assign(
        copies=[max(len(copies[number]), 1) for number in range(len(nodes))],
        time_ns=[sum(times_ns[number].values()) for number in range(len(nodes))],
        cause=[max(times_ns[number], key=times_ns[number].__getitem__) for number in range(len(nodes))],
    )
