"""Compare two programs, matching operators by module."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.modules import fold_modules
from neuronscope.profiler.analysis.tables import ProgramTables
from neuronscope.runtime.ir.graph import plain_name
from neuronscope.traces.schema import WHOLE_GRAPH_ROW

# The same layer appears under several names, depending on how it was recorded or split.
_MATMUL = "matmul"
ALL_MODULES = "(all)"


def _by_module(program: ProgramTables, *, by_type: bool) -> pd.DataFrame:
    ops = program.ops.sort_values("time_ns", ascending=False, kind="stable")
    is_matmul = ops["op"].str.contains(r"linear|(?:\b|_|add|b)mm\b|matmul|dot") & ~ops["op"].str.contains("upsample")
    kinds = ops["op"].mask(is_matmul, _MATMUL)
    if by_type:
        kinds = kinds.map({kind: plain_name(kind) for kind in kinds.unique()})
        kinds = kinds.mask(kinds.str.contains("scaled_dot_product"), "attention")
        ops = ops.assign(module=ALL_MODULES, op=kinds, shapes=None)
    groups = ops.assign(kind=kinds).groupby(["module", "kind"])
    columns = {"op": "first", "shapes": "first", "bound": "first", "model_flops": "sum", "time_s": "sum"}
    return groups.agg(columns)


@dataclass(frozen=True)
class Diff:
    before: ProgramTables
    after: ProgramTables

    @property
    def is_by_type(self) -> bool:
        """Each tool names modules in its own way, so across tools only kinds of operator can be matched."""
        return len({side.record.measured and side.record.measured.tool for side in (self.before, self.after)}) > 1

    @property
    def has_operators(self) -> bool:
        return all((side.ops["op"] != WHOLE_GRAPH_ROW).all() for side in (self.before, self.after))

    @property
    def knows_host(self) -> bool:
        return self.before.record.knows_host and self.after.record.knows_host

    @property
    def times_ns(self) -> list[int]:
        """The latencies, or the device's times if either latency is unknown."""
        return [
            side.record.latency_ns if self.knows_host else side.record.device_ns for side in (self.before, self.after)
        ]

    @property
    def latency_change(self) -> float:
        before_ns, after_ns = self.times_ns
        return (after_ns - before_ns) / max(before_ns, 1)

    @property
    def unmodelled_ops(self) -> list[str]:
        return sorted({*self.before.summary.unmodelled_ops, *self.after.summary.unmodelled_ops})

    @property
    def unmodelled_origin(self) -> str:
        """An estimate that lacks a rule is too low, which matters more than a measurement that does."""
        return min(
            (side.origin for side in (self.before, self.after) if side.summary.unmodelled_ops), default="emulated"
        )

    @cached_property
    def ops(self) -> pd.DataFrame:
        """What changed, largest first. Repeated layers that changed alike are one row."""
        both = (
            _by_module(self.before, by_type=self.is_by_type)
            .merge(
                _by_module(self.after, by_type=self.is_by_type),
                how="outer",
                left_index=True,
                right_index=True,
                suffixes=("_before", "_after"),
            )
            .reset_index()
        )
        before_s, after_s = both["time_s_before"], both["time_s_after"]
        both["change_s"] = (after_s.fillna(0) - before_s.fillna(0)).round(9)
        conditions = [before_s.isna(), after_s.isna(), both["change_s"] > 0, both["change_s"] < 0]
        both["status"] = np.select(conditions, ["added", "removed", "slower", "faster"], "same")
        both["bound_changed"] = (both["bound_before"] != both["bound_after"]) & both[
            ["bound_before", "bound_after"]
        ].notna().all(axis=1)
        both["op"] = both["op_after"].fillna(both["op_before"])
        both["shapes"] = both["shapes_before"].fillna("") + both["shapes_after"].fillna("")
        both["folded"] = fold_modules(
            both.assign(model_flops=both["model_flops_after"].fillna(both["model_flops_before"]))
        )
        groups = both[((both["status"] != "same") | both["bound_changed"]) & self.has_operators].groupby(
            ["folded", "op", "status", "bound_before", "bound_after", "bound_changed"], dropna=False
        )
        rows = (
            groups[["time_s_before", "time_s_after", "change_s"]]
            .sum(min_count=1)
            .assign(count=groups.size(), module=groups["module"].first())
            .reset_index()
        )
        rows["module"] = rows["folded"].where(rows["count"] > 1, rows["module"])
        rows = rows.rename(columns={"time_s_before": "before_s", "time_s_after": "after_s"})
        columns = [
            "module",
            "op",
            "count",
            "status",
            "before_s",
            "after_s",
            "change_s",
            "bound_before",
            "bound_after",
            "bound_changed",
        ]
        return rows.sort_values("change_s", key=abs, ascending=False, kind="stable")[columns].reset_index(drop=True)
