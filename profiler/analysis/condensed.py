"""A program with too many operators to list, reduced to its groups of like ones."""

from typing import NamedTuple

import numpy as np
import pandas as pd

MAX_LISTED_ROWS = 20_000
MAX_GROUPS = 4_000


class Listing(NamedTuple):
    ops: pd.DataFrame
    groups: pd.DataFrame
    """In order of `group`, each with the `row` in `ops` that stands for it."""
    rows: np.ndarray
    """For each of the program's operators, its row in `ops`."""
    renumbered: pd.Series
    """Each group's number here, by its number in the program."""


def listing_of(ops: pd.DataFrame, groups: pd.DataFrame) -> Listing:
    """Past the limit, each group is listed by its slowest member, and the quickest groups become one."""
    if len(ops) <= MAX_LISTED_ROWS:
        numbers = pd.Series(np.arange(len(groups)))
        return Listing(ops, groups.sort_values("group"), np.arange(len(ops)), numbers)
    renumbered = pd.Series(np.minimum(np.arange(len(groups)), MAX_GROUPS), index=groups["group"])
    rest = groups.iloc[MAX_GROUPS:]
    unknown = dict.fromkeys(("shapes", "source", "bound", "limiter", "ridge", "intensity"))
    others = rest.head(1).assign(
        op="(others)", module="", count=rest["count"].sum(), total_s=rest["total_s"].sum(), **unknown
    )
    listed = pd.concat([groups.iloc[:MAX_GROUPS], others], ignore_index=True)
    listed = listed.assign(row=listed.index, group=listed.index)
    return Listing(listed, listed, ops["group"].map(renumbered).to_numpy(), renumbered)
