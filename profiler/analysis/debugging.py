"""What `debug` found, by operator and by module, and what the device cannot run."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec
import pandas as pd

from neuronscope.traces.debugging import Debugging, Drift, KeepTrial, Site
from neuronscope.traces.schema import OVERHEAD_ROW, Hardware

_SUPPORT_CAVEATS = {
    "neuron": "Neuron's limits follow AWS's error codes and some assumptions, not the verdict of AWS's compiler.",
    "gpu": "A GPU is assumed to have a kernel for every operator of PyTorch's.",
    "roofline": "The device is assumed to run every operator that its device file does not exclude.",
}

Role = Literal["cause", "symptom", "first inf", "first nan"]


def drift_table(drift: Sequence[Drift]) -> pd.DataFrame:
    rows = [msgspec.structs.astuple(row) for row in drift]
    table = pd.DataFrame(rows, columns=list(Drift.__struct_fields__))
    return table.astype({name: float for name in table if name.endswith(("error", "share"))})


def modules_to_spare(drift: Sequence[Drift]) -> pd.DataFrame:
    """Return the modules that add to the outputs' error, with the largest share of it first."""
    columns = {"output_share": "sum", "own_error": "max", "overflow_share": "max", "flushed_share": "max"}
    modules = drift_table(drift).groupby("module").agg(columns).query("output_share > 0")
    return modules.sort_values("output_share", ascending=False, kind="stable").reset_index()


def worst_drift(drift: Sequence[Drift], limit: int) -> list[Drift]:
    """Return the operators that overflow, and then those with the largest part in the outputs' error."""
    ranked = sorted(drift, key=lambda row: (-row.overflow_share, -row.output_share, -(row.own_error or 0)))
    return ranked[:limit]


def depth_of(site: Site, drift: Sequence[Drift]) -> int:
    """Return how many of the operators in `drift` run before a site."""
    return bisect_left(drift, site.position, key=lambda row: row.position)


def sites_by_role(found: Debugging) -> dict[Role, Site]:
    """Return the sites that were found. An operator with several roles appears once, under the first of them."""
    candidates: dict[Role, Site | None] = {
        "cause": found.cause,
        "symptom": found.symptom,
        "first inf": found.first_inf,
        "first nan": found.first_nan,
    }
    sites: dict[Role, Site] = {}
    positions = set()
    for role, site in candidates.items():
        if site and site.position not in positions:
            positions.add(site.position)
            sites[role] = site
    return sites


def best_trial(found: Debugging) -> KeepTrial | None:
    """Return the trial of `--keep` with the least error, or None if no trial's outputs are finite."""
    finite = [trial for trial in found.keep_trials if trial.error.relative_error is not None]
    return min(finite, key=lambda trial: trial.error.relative_error or 0, default=None)


class Support(NamedTuple):
    """Which of a program's operators run on the device, and which fall back to the host."""

    supported: dict[str, int]
    """Each operator that runs on the device occurs this many times."""
    unsupported: pd.DataFrame
    """The table has a row for each operator and source line that falls back to the host, with AWS's error code."""

    @property
    def supported_count(self) -> int:
        return sum(self.supported.values())

    @property
    def total(self) -> int:
        return self.supported_count + int(self.unsupported["count"].sum())

    @property
    def share(self) -> float:
        """This share of the operators runs on the device."""
        return self.supported_count / self.total if self.total else 1.0

    @property
    def host_s(self) -> float:
        """The operators that fall back to the host take this long in all."""
        return float(self.unsupported["time_s"].sum())


def support_of(ops: pd.DataFrame, refusal_codes: Mapping[str, str]) -> Support:
    ops = ops[ops["op"] != OVERHEAD_ROW].rename(columns={"host_reason": "reason"})
    on_host = ops["reason"].notna()
    device_counts = ops.loc[~on_host, "op"].value_counts()
    host_groups = ops[on_host].groupby(["op", "source", "reason"], dropna=False, sort=False)
    host_rows = host_groups.agg(module=("module", "first"), count=("op", "size"), time_s=("time_s", "sum"))
    unsupported = host_rows.reset_index()
    unsupported["code"] = pd.Series([refusal_codes.get(reason) for reason in unsupported["reason"]], dtype=object)
    return Support(
        supported={str(op): int(count) for op, count in device_counts.items()},
        unsupported=unsupported,
    )


def support_caveat(hardware: Hardware) -> str:
    """Say what the list of operators that a device cannot run rests on."""
    return _SUPPORT_CAVEATS[hardware.core_kind or "roofline"]
