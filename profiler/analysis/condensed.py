"""The listing of a program's operators, which is reduced to groups of like ones if there are too many."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.modules import module_tree
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.roofline import roofline_points

MAX_LISTED_ROWS = 20_000
MAX_GROUPS = 4_000
OTHERS_ROW = "(others)"


class Listing(NamedTuple):
    ops: pd.DataFrame
    groups: pd.DataFrame
    """The groups are in order of `group`. Each has the `row` in `ops` that stands for it."""
    rows: np.ndarray
    """Each of the program's operators is listed by this row of `ops`."""
    origins: np.ndarray
    """Each row of `ops` has the figures of this one of the program's operators."""
    renumbered: pd.Series
    """This maps a group's number in the program to its number in the listing."""

    @property
    def lists_every_operator(self) -> bool:
        return len(self.ops) == len(self.rows)


def listing_of(program: ProgramTables) -> Listing:
    """List the operators. Past the limit, a group is listed by its slowest member, and the quickest become one."""
    ops, groups = program.ops, program.groups
    if len(ops) <= MAX_LISTED_ROWS:
        return Listing(
            ops=ops,
            groups=groups.sort_values("group"),
            rows=np.arange(len(ops)),
            origins=np.arange(len(ops)),
            renumbered=pd.Series(np.arange(len(groups))),
        )
    renumbered = pd.Series(np.minimum(np.arange(len(groups)), MAX_GROUPS), index=groups["group"])
    listed = pd.concat([groups.iloc[:MAX_GROUPS], _as_one_row(groups.iloc[MAX_GROUPS:])], ignore_index=True)
    origins = listed["row"].to_numpy()
    listed = listed.assign(row=listed.index, group=listed.index)
    rows = ops["group"].map(renumbered).to_numpy()
    return Listing(ops=listed, groups=listed, rows=rows, origins=origins, renumbered=renumbered)


def _as_one_row(groups: pd.DataFrame) -> pd.DataFrame:
    """Return one row that stands for all these groups, or no row if there are none."""
    unknown = dict.fromkeys(("shapes", "source", "bound", "limiter", "ridge", "intensity", "fused_into", "step_part"))
    unknown["inferred_kind"] = None
    return groups.head(1).assign(
        op=OTHERS_ROW, module="", count=groups["count"].sum(), total_s=groups["total_s"].sum(), **unknown
    )


def listed_groups_by_stage(program: ProgramTables, listing: Listing) -> list[pd.DataFrame]:
    """Return the part that each stage of a pipeline has of the listing's groups. Each table is indexed by group."""
    if program.record.stages == 1:
        return []
    ops = program.ops.assign(group=program.ops["group"].map(listing.renumbered), row=listing.rows)
    slowest_first = ops.sort_values("time_s", ascending=False, kind="stable")
    parts = slowest_first.groupby(["group", "stage"], as_index=False).agg(
        row=("row", "first"), module=("module", "first"), count=("row", "size"), total_s=("time_s", "sum")
    )
    folded = parts["group"].map(listing.groups.set_index("group")["module"])
    parts = parts.assign(module=folded.where(parts["count"] > 1, parts["module"])).set_index("group")
    return [parts[parts["stage"] == stage] for stage in range(program.record.stages)]


def listed_module_tree(program: ProgramTables, listing: Listing) -> pd.DataFrame:
    """Return the tree of modules with the listing's groups as its leaves. The merged groups hang from the root."""
    ops = program.ops
    numbers = ops["group"].map(listing.renumbered)
    is_merged = numbers.map(listing.groups.set_index("group")["op"]) != ops["op"]
    listed = ops.assign(
        group=numbers,
        op=ops["op"].mask(is_merged, OTHERS_ROW),
        module=ops["module"].mask(is_merged, ""),
        folded=ops["folded"].mask(is_merged, ""),
    )
    return module_tree(listed)


def listed_roofline_points(program: ProgramTables, listing: Listing) -> pd.DataFrame:
    """Return the roofline's points under the listing's group numbers. The merged groups have no point."""
    points = roofline_points(program)
    points = points.assign(group=points["group"].map(listing.renumbered))
    has_ridge = listing.groups["ridge"].notna().to_numpy()
    return points[has_ridge[points["group"].to_numpy(dtype=int)]]
