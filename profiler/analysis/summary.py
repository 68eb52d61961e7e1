"""The headline figures of one program."""

from dataclasses import dataclass

import pandas as pd

from neuronscope.profiler.analysis.operators import CAUSES
from neuronscope.traces.schema import Hardware, ProgramRecord
from neuronscope.traces.units import NS_PER_S

S_PER_HOUR = 3600


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """For one execution on one replica. docs/reference.md defines each figure."""

    latency_s: float
    device_time_s: float
    interval_s: float
    throughput_per_s: float | None
    throughput_unit: str
    usd_per_million: float | None
    error_band: float | None
    time_by_cause_s: dict[str, float]
    model_flops: int
    parameters: int
    weight_bytes: int
    hbm_bytes: int
    peak_memory_bytes: int
    memory_capacity_bytes: int
    mfu: float | None
    mbu: float | None
    unmodelled_ops: list[str]


def usd_for(hardware: Hardware, seconds: float) -> float | None:
    return None if hardware.usd_per_hour is None else hardware.usd_per_hour * seconds / S_PER_HOUR


def summarize(program: ProgramRecord, ops: pd.DataFrame, peak_memory_bytes: int) -> Summary:
    hardware, device_s = program.hardware, program.device_ns / NS_PER_S
    throughput = program.throughput_per_s
    by_cause_ns = dict.fromkeys(CAUSES, 0) | ops.groupby("cause")["time_ns"].sum().to_dict()
    by_cause_ns["overhead"] += program.host_ns
    # Each product is credited at its own type's peak, without padding, repeated work or tiles that were skipped.
    credited = (ops[["model_flops", "tensor_flops"]].min(axis=1) * ops["ranks"]).groupby(ops["dtype"]).sum()
    at_peak_s = sum(flops / hardware.peak_flops_per_s["tensor"][dtype] for dtype, flops in credited.items() if flops)
    hbm_bytes = int((ops["hbm_bytes"] * ops["ranks"]).sum())
    core_seconds = program.ranks * program.stages * device_s
    return Summary(
        latency_s=program.latency_ns / NS_PER_S,
        device_time_s=device_s,
        interval_s=program.interval_ns / NS_PER_S,
        throughput_per_s=throughput,
        throughput_unit=program.unit,
        usd_per_million=usd_for(hardware, 1e6 / throughput) if throughput else None,
        error_band=program.error_band,
        time_by_cause_s={cause: int(ns) / NS_PER_S for cause, ns in by_cause_ns.items()},
        model_flops=program.model_flops,
        parameters=program.parameters,
        weight_bytes=program.weight_bytes,
        hbm_bytes=hbm_bytes,
        peak_memory_bytes=peak_memory_bytes,
        memory_capacity_bytes=hardware.memory_bytes,
        mfu=float(at_peak_s / core_seconds) if core_seconds else None,
        mbu=hbm_bytes / hardware.bandwidth_bytes_per_s / core_seconds if core_seconds else None,
        unmodelled_ops=sorted(set(ops.loc[~ops["modelled"], "op"])),
    )
