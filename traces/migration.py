"""Bring a trace of format 1 up to format 2. Its recorded times stay as they are.

Format 1 gave each operator its kernel's busiest engine. It had no `cache_bytes` and no `step_part`, and a pipeline's
rows held only the time that lay on the critical path.
"""

import pandas as pd
import pyarrow as pa
from msgspec.structs import replace

from neuronscope.traces.kinds import CoreKind
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import OVERHEAD_ROW, TABLES, ProgramRecord, Trace
from neuronscope.traces.units import NS_PER_S

ADDED_IN_FORMAT_2 = ("cache_bytes", "step_part")

# These are the names that format 1 used, so they do not follow the operators' entries.
_UPDATES = ("neuronscope.adamw", "neuronscope.sgd", "neuronscope.momentum")
_LOSS_GRADIENT = "aten.ones"
_OLD_PIPELINE = Note(
    "An earlier version recorded this pipeline. Outside its slowest stage, an operator's time covers one microbatch "
    "and its FLOPs cover all. Run it again to see each stage's busy and idle time."
)


def from_format_1(trace: Trace) -> Trace:
    """Migrate a trace that has been checked, and whose added columns are still empty."""
    records = trace.manifest.programs
    manifest = replace(trace.manifest, programs=tuple(map(_migrated_record, records)))
    if manifest.origin == "measured":  # A measured operator always had its own engine.
        return Trace(manifest, trace.tables)
    ops = trace.tables["ops"].to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get).set_index(["program", "row"])
    intervals = trace.tables["intervals"].to_pandas()

    cache_transfers = intervals[intervals["activity"].isin(("load cache", "store cache"))]
    cache_bytes = cache_transfers.groupby(["program", "row"])["size_bytes"].sum().reindex(ops.index, fill_value=0)
    ops = _with_own_engines(ops, intervals, records).assign(
        cache_bytes=cache_bytes.astype("Int64"), step_part=_step_parts(ops, records)
    )
    table = pa.Table.from_pandas(ops.reset_index(), schema=TABLES["ops"], preserve_index=False)
    return Trace(manifest, trace.tables | {"ops": table.replace_schema_metadata()})


def _migrated_record(record: ProgramRecord) -> ProgramRecord:
    if record.hardware.price_date:  # Format 1 had no other built-in prices.
        record = replace(record, hardware=replace(record.hardware, price_kind="on-demand"))
    if record.hardware.core:  # Format 1 knew only NeuronCores, which have SBUF, and device files.
        core_kind: CoreKind = "neuron" if record.hardware.sbuf_bytes else "roofline"
        record = replace(record, hardware=replace(record.hardware, core_kind=core_kind))
    if record.stages == 1 or record.options is None or record.options.microbatches == 1:
        return record
    return replace(record, has_critical_path_times=True, notes=(*record.notes, _OLD_PIPELINE))


def _with_own_engines(ops: pd.DataFrame, intervals: pd.DataFrame, records: tuple[ProgramRecord, ...]) -> pd.DataFrame:
    """Give each operator Tensor if it multiplies matrices, and otherwise the engine that computes longest for it."""
    computing = intervals[(intervals["activity"] == "compute") & (intervals["lane"] != "host")]
    lengths_ns = computing["end_ns"] - computing["start_ns"]
    busy = computing.assign(busy_ns=lengths_ns).groupby(["program", "row", "lane"], as_index=False)["busy_ns"].sum()
    busiest = busy.sort_values("busy_ns", kind="stable").groupby(["program", "row"]).last().reindex(ops.index)

    is_matmul = ops["tensor_flops"].fillna(0) > 0
    engine = busiest["lane"].where(ops["flops"].fillna(0) > 0).mask(is_matmul, "tensor")
    keeps_engine = engine == ops["engine"]
    dtype = ops["engine_dtype"].where(keeps_engine, ops["dtype"]).where(engine.notna())

    # On another engine than its kernel's, an operator's FLOPs were not stored. Its busy time there bounds them.
    peaks = [
        records[program].hardware.peak_flops_per_s.get(name, {}).get(own_dtype, 0)
        for (program, _), name, own_dtype in zip(ops.index, engine, dtype, strict=True)
    ]
    most_flops = (busiest["busy_ns"].fillna(0) * peaks / NS_PER_S).clip(upper=ops["flops"].fillna(0).astype(float))
    flops = ops["engine_flops"].where(keeps_engine, most_flops.round().astype("Int64"))
    return ops.assign(engine=engine, engine_dtype=dtype, engine_flops=flops.mask(is_matmul, ops["tensor_flops"]))


def _step_parts(ops: pd.DataFrame, records: tuple[ProgramRecord, ...]) -> pd.Series:
    """Mark the parts of each training step, which format 1 listed in order."""
    training = [number for number, record in enumerate(records) if record.workload and record.workload.phase == "train"]
    starts_backward = ops["op"].str.endswith("_backward") | (ops["op"] == _LOSS_GRADIENT)
    parts = pd.Series("forward", index=ops.index, dtype=object)
    parts[starts_backward.groupby("program").cummax()] = "backward"
    parts[ops["op"].isin(_UPDATES).groupby("program").cummax()] = "optimizer"
    parts[ops["limiter"] == "link"] = "collective"
    return parts.where(ops.index.isin(training, level="program") & (ops["op"] != OVERHEAD_ROW))
