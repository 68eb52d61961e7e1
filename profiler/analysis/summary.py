"""The headline figures of one program."""

from dataclasses import dataclass

import pandas as pd

from neuronscope.profiler.analysis.modules import bound_or_limiter
from neuronscope.profiler.analysis.operators import CAUSES, UNCLASSIFIED, is_whole_graph
from neuronscope.profiler.analysis.stages import bubble_ns
from neuronscope.traces.schema import WHOLE_GRAPH_ROW, Hardware, ProgramRecord
from neuronscope.traces.units import NS_PER_S

S_PER_HOUR = 3600


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """The figures of one execution on one replica. docs/reference.md defines each figure."""

    latency_s: float | None
    device_time_s: float
    interval_s: float | None
    throughput_per_s: float | None
    throughput_unit: str | None
    usd_per_million: float | None
    error_band: float | None
    time_by_cause_s: dict[str, float | None]
    time_by_bound_s: dict[str, float | None]
    model_flops: int | None
    parameters: int | None
    weight_bytes: int | None
    hbm_bytes: int | None
    peak_memory_bytes: int | None
    memory_capacity_bytes: int | None
    mfu: float | None
    mbu: float | None
    unmodelled_ops: list[str]


def usd_for(hardware: Hardware, seconds: float) -> float | None:
    """Return what it costs to rent the instance for this long, or None if its price is unknown."""
    if hardware.usd_per_hour is None:
        return None
    return hardware.usd_per_hour * seconds / S_PER_HOUR


def summarize(program: ProgramRecord, ops: pd.DataFrame, peak_memory_bytes: int) -> Summary:
    hardware, measured = program.hardware, program.measured
    device_s = program.device_ns / NS_PER_S
    core_seconds = program.ranks * program.stages * device_s
    throughput_per_s = program.throughput_per_s
    hbm_bytes = measured.hbm_bytes if measured else int((ops["hbm_bytes"] * ops["ranks"]).sum())
    return Summary(
        latency_s=program.latency_ns / NS_PER_S if program.knows_host else None,
        device_time_s=device_s,
        interval_s=None if measured else program.interval_ns / NS_PER_S,
        throughput_per_s=throughput_per_s,
        throughput_unit=program.unit,
        usd_per_million=usd_for(hardware, 1e6 / throughput_per_s) if throughput_per_s else None,
        error_band=program.error_band,
        time_by_cause_s=_total_times_s(program, ops, ops["cause"], program.host_ns),
        time_by_bound_s=_total_times_s(program, ops, _bounds(ops), host_ns=0),
        model_flops=program.model_flops,
        parameters=program.parameters,
        weight_bytes=program.weight_bytes,
        hbm_bytes=hbm_bytes,
        peak_memory_bytes=measured.peak_memory_bytes if measured else peak_memory_bytes,
        memory_capacity_bytes=hardware.memory_bytes,
        mfu=_mfu(program, ops, core_seconds),
        mbu=stated_mbu(program) or _mbu(hardware, hbm_bytes, core_seconds),
        unmodelled_ops=sorted(set(ops.loc[~ops["modelled"], "op"])),
    )


def _bounds(ops: pd.DataFrame) -> pd.Series:
    """Return each row's bound as the summary keys it, in which time on the host counts as overhead."""
    bounds = bound_or_limiter(ops).replace("host", "overhead")
    return bounds.mask(ops["op"] == WHOLE_GRAPH_ROW, UNCLASSIFIED)


def _total_times_s(
    program: ProgramRecord, ops: pd.DataFrame, kinds: pd.Series, host_ns: int
) -> dict[str, float | None]:
    """Total the rows' time by kind. A kind without time is unknown, and not zero, if unclassified time may hide it."""
    # A pipeline's times are averaged over its stages, whose idle time counts as overhead.
    mean_ns = ops["time_ns"].groupby(kinds).sum() / program.concurrent_stages
    times_ns: dict[str, float] = dict.fromkeys(CAUSES, 0.0) | mean_ns.to_dict()
    times_ns["overhead"] += host_ns + bubble_ns(program, ops)

    may_be_hidden: tuple[str, ...] = ()
    if is_whole_graph(ops):
        may_be_hidden = CAUSES
    elif times_ns.get(UNCLASSIFIED):
        may_be_hidden = ("compute", "memory")

    times_s: dict[str, float | None] = {}
    for cause, time_ns in times_ns.items():
        is_unknown = not time_ns and cause in may_be_hidden
        times_s[cause] = None if is_unknown else time_ns / NS_PER_S
    return times_s


def _mfu(program: ProgramRecord, ops: pd.DataFrame, core_seconds: float) -> float | None:
    """Return the model FLOPs utilization.

    Each matmul is credited at its own type's peak, without padding, repeated work or tiles that were skipped.
    """
    if program.measured and program.measured.tool == "aws":
        return program.measured.mfu
    peaks = program.hardware.peak_flops_per_s.get("tensor", {})
    if not core_seconds or not peaks or program.model_flops is None:
        return None
    credited_flops = ops[["model_flops", "tensor_flops"]].min(axis=1) * ops["ranks"]
    flops_by_dtype = credited_flops.groupby(ops["dtype"]).sum()
    flops_by_dtype = flops_by_dtype[flops_by_dtype > 0]
    if any(dtype not in peaks for dtype in flops_by_dtype.index):
        return None
    seconds_at_peak = sum(flops / peaks[dtype] for dtype, flops in flops_by_dtype.items())
    return float(seconds_at_peak / core_seconds)


def stated_mbu(program: ProgramRecord) -> float | None:
    """Return the MBU that AWS's profiler gave, which is against a whole HBM stack and not against a core's rate."""
    share = program.measured.metrics.get("mbu_estimated_percent") if program.measured else None
    return None if isinstance(share, str) else share


def core_mbu(program: ProgramRecord, summary: Summary) -> float | None:
    """Return the share of its cores' own bandwidth that a program uses, whatever MBU its profiler gave."""
    return _mbu(program.hardware, summary.hbm_bytes, program.ranks * program.stages * summary.device_time_s)


def _mbu(hardware: Hardware, hbm_bytes: int | None, core_seconds: float) -> float | None:
    """Return the memory bandwidth utilization."""
    if not core_seconds or not hardware.bandwidth_bytes_per_s or hbm_bytes is None:
        return None
    return hbm_bytes / hardware.bandwidth_bytes_per_s / core_seconds
