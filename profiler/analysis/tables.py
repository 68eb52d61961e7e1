"""A trace's tables by program, each computed on first use."""

import json
from dataclasses import asdict
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from neuronscope.profiler.analysis.debugging import SUPPORT_CAVEAT, Support, modules_to_spare, support_of
from neuronscope.profiler.analysis.memory import Peak, peak_memory
from neuronscope.profiler.analysis.operators import (
    CAUSES,
    PUBLIC_COLUMNS,
    UNCLASSIFIED,
    operator_groups,
    operator_table,
)
from neuronscope.profiler.analysis.summary import Summary, summarize
from neuronscope.profiler.analysis.utilization import utilization
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import encode_note
from neuronscope.traces.schema import Trace
from neuronscope.traces.units import NS_PER_S

JSON_FORMAT = 1


class ProgramTables:
    def __init__(self, trace: Trace, number: int, calls: int) -> None:
        self._trace, self._number = trace, number
        self.record = trace.manifest.programs[number]
        self.origin, self.calls = trace.manifest.origin, calls
        self.total_ns = calls * self.record.latency_ns
        self.whole_s = self.record.latency_ns / NS_PER_S
        """What shares are taken of: the latency, or where that is unknown, the device's time."""

    def _stored(self, name: str) -> pd.DataFrame:
        rows, table = self._trace.rows_by_program[name][self._number], self._trace.tables[name]
        table = table.slice(rows[0] if len(rows) else 0, rows[-1] - rows[0] + 1 if len(rows) else 0)
        table = table if len(table) == len(rows) else table.take(rows - rows[0])
        # Whole numbers stay exact beside an unknown one.
        nullable = [name for name in table.column_names if table[name].null_count and table[name].type == pa.int64()]
        exact = table.select(nullable).to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
        return table.to_pandas().assign(**{name: exact[name] for name in nullable})

    @cached_property
    def ops(self) -> pd.DataFrame:
        return operator_table(self._stored("ops"), self.record)

    @cached_property
    def groups(self) -> pd.DataFrame:
        return operator_groups(self.ops)

    @cached_property
    def intervals(self) -> pd.DataFrame:
        return self._stored("intervals")

    @cached_property
    def buffers(self) -> pd.DataFrame:
        return self._stored("buffers")

    @cached_property
    def peak(self) -> Peak:
        return peak_memory(self.buffers)

    @cached_property
    def peak_groups(self) -> pd.DataFrame:
        """What is alive at the peak, with the tensors of like layers as one row."""
        alive = self.peak.alive
        folded = (
            alive["owner"].map(dict(zip(self.ops["module"], self.ops["folded"], strict=True))).fillna(alive["owner"])
        )
        groups = alive.groupby([alive["kind"], folded.rename("folded")], sort=False)
        rows = groups.agg(
            size_bytes=("size_bytes", "sum"),
            tensors=("name", "size"),
            name=("name", "first"),
            owner=("owner", "first"),
            owners=("owner", "nunique"),
        ).reset_index()
        return rows.assign(owner=rows["folded"].where(rows["owners"] > 1, rows["owner"])).sort_values(
            "size_bytes", ascending=False
        )

    @cached_property
    def time_by_type(self) -> pd.DataFrame:
        """A row for each kind of operator, slowest first, and a column for each cause."""
        times_s = (
            self.ops.groupby([self.ops["op"].str.removesuffix("_"), "cause"])["time_s"]
            .sum()
            .unstack(fill_value=0)
            .reindex(columns=[*CAUSES, UNCLASSIFIED], fill_value=0)
        )
        return times_s.loc[times_s.sum(axis=1).sort_values(ascending=False, kind="stable").index]

    @cached_property
    def matmul_dtypes(self) -> list[str]:
        """The one with the most arithmetic first."""
        flops = self.ops.groupby("dtype")["model_flops"].sum()
        return list(flops[flops > 0].sort_values(ascending=False).index)

    @cached_property
    def memory_bound_share(self) -> float | None:
        """Of the time of the operators that are either memory-bound or compute-bound."""
        memory_s, compute_s = (
            self.ops.loc[self.ops["bound"] == bound, "time_s"].sum() for bound in ("memory", "compute")
        )
        return float(memory_s / (memory_s + compute_s)) if memory_s + compute_s else None

    @cached_property
    def weight_products(self) -> tuple[float, float] | None:
        """The intensity of all the products that stream weights, taken together, and the ridge of the largest."""
        rows = self.ops.query("model_flops > 0 and weight_bytes > 0 and engine == 'tensor'")
        if rows.empty:
            return None
        traffic_bytes = self.ops.loc[self.ops["kernel"].isin(rows["kernel"]), "hbm_bytes"].sum()
        return float(rows["tensor_flops"].sum() / traffic_bytes), float(
            rows.loc[rows["tensor_flops"].idxmax(), "ridge"]
        )

    @cached_property
    def busy_shares(self) -> dict[str, float]:
        """Of each lane, averaged over the stages."""
        if self.record.measured and self.record.measured.busy_shares:
            return self.record.measured.busy_shares
        shares = utilization(self.intervals, self.record.device_ns).groupby("lane", sort=False)["utilization"].sum()
        return {str(lane): float(share) / self.record.stages for lane, share in shares.items()}

    @cached_property
    def support(self) -> Support:
        return support_of(self.ops)

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.record, self.ops, self.peak.size_bytes)


class Analysis:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._order = trace.tables["executions"]["program"].to_numpy()
        calls = np.bincount(self._order, minlength=len(trace.manifest.programs))
        self.programs = [ProgramTables(trace, number, int(count)) for number, count in enumerate(calls)]
        self.by_time = sorted(self.programs, key=lambda program: -program.total_ns)

    @property
    def main(self) -> ProgramTables:
        """The program with the most time in all."""
        if not self.programs:
            raise InputError("Nothing was recorded. Call a model, or a compiled model, inside the profile.")
        return self.by_time[0]

    @cached_property
    def unmodelled_ops(self) -> list[str]:
        ops = self.trace.tables["ops"].select(["op", "modelled", "time_ns"]).to_pandas()
        times_ns = ops[~ops["modelled"]].groupby("op")["time_ns"].sum()
        return list(times_ns.sort_values(ascending=False, kind="stable").index)

    @cached_property
    def ops(self) -> pd.DataFrame:
        parts = [program.ops[PUBLIC_COLUMNS] for program in self.programs]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=PUBLIC_COLUMNS)

    @cached_property
    def executions(self) -> pd.DataFrame:
        """Every call, one after another on the emulated clock."""
        records = [program.record for program in self.programs]
        latency_ns = np.array([record.latency_ns for record in records], dtype=np.int64)[self._order]
        return pd.DataFrame(
            {
                "program": np.array([record.name for record in records], dtype=object)[self._order],
                "start_s": (np.cumsum(latency_ns) - latency_ns) / NS_PER_S,
                "latency_s": np.where(all(record.knows_host for record in records), latency_ns / NS_PER_S, np.nan),
                "device_time_s": np.array([record.device_ns for record in records])[self._order] / NS_PER_S,
            }
        )

    def to_json(self) -> str:
        main = self.main
        document: dict[str, Any] = {
            "format": JSON_FORMAT,
            "origin": self.trace.manifest.origin,
            "instance": main.record.hardware.instance,
            "summary": asdict(main.summary),
            "programs": [
                {"name": item.record.name, "calls": item.calls, "summary": asdict(item.summary)}
                for item in self.programs
            ],
            "ops": records_of(self.ops),
            "findings": msgspec.to_builtins(main.record.findings or ()),
            "memory_by_kind_bytes": None if main.record.measured else main.peak.bytes_by_kind,
            "busy_shares": main.busy_shares,
            "precision": msgspec.to_builtins(main.record.precision),
            "error_band_basis": main.record.error_band_basis,
            "notes": [str(note) for note in main.record.notes],
        }
        if generation := self.trace.manifest.generation:
            document |= msgspec.to_builtins(generation, enc_hook=encode_note) | {"speed_up": generation.speed_up}
            document["notes"] = [str(note) for note in (*generation.notes, *main.record.notes)]
        if found := self.trace.manifest.debugging:
            document |= msgspec.to_builtins(found, enc_hook=encode_note) | {
                "passed": found.passed,
                "modules_to_spare": records_of(modules_to_spare(found.drift)),
                "supported_share": main.support.share,
                "supported_operators": main.support.supported,
                "unsupported_operators": records_of(main.support.unsupported),
                "notes": [str(note) for note in (*found.notes, SUPPORT_CAVEAT, *main.record.notes)],
            }
        return json.dumps(document, allow_nan=False)


def records_of(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows as plain Python values, with None for unknown."""
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))
