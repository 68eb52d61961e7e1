"""What `debug` found, by module, and what the device cannot run."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import pandas as pd

from neuronscope.traces.debugging import Drift
from neuronscope.traces.schema import OVERHEAD_ROW

SUPPORT_CAVEAT = "What the device supports is neuronscope's own model of it, not the verdict of AWS's compiler."


def drift_table(drift: Sequence[Drift]) -> pd.DataFrame:
    table = pd.DataFrame(map(msgspec.structs.astuple, drift), columns=list(Drift.__struct_fields__))
    return table.astype({name: float for name in table if name.endswith(("error", "share"))})


def modules_to_spare(drift: Sequence[Drift]) -> pd.DataFrame:
    """Those that add to the outputs' error, by their share of it."""
    columns = {"output_share": "sum", "own_error": "max", "overflow_share": "max", "flushed_share": "max"}
    modules = drift_table(drift).groupby("module").agg(columns).query("output_share > 0")
    return modules.sort_values("output_share", ascending=False, kind="stable").reset_index()


class Support(NamedTuple):
    supported: dict[str, int]
    unsupported: pd.DataFrame
    """A row for each operator and source line."""

    @property
    def total(self) -> int:
        return sum(self.supported.values()) + int(self.unsupported["count"].sum())

    @property
    def share(self) -> float:
        return sum(self.supported.values()) / self.total if self.total else 1.0


def support_of(ops: pd.DataFrame) -> Support:
    ops = ops[ops["op"] != OVERHEAD_ROW].rename(columns={"host_reason": "reason"})
    on_host = ops["reason"].notna()
    groups = ops[on_host].groupby(["op", "source", "reason"], dropna=False, sort=False)
    rows = groups.agg(module=("module", "first"), count=("op", "size"), time_s=("time_s", "sum")).reset_index()
    return Support({str(op): int(count) for op, count in ops.loc[~on_host, "op"].value_counts().items()}, rows)
