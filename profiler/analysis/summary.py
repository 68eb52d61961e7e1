"""The headline figures of one program."""

from dataclasses import dataclass

import pandas as pd

from neuronscope.profiler.analysis.operators import CAUSES, UNCLASSIFIED
from neuronscope.traces.schema import WHOLE_GRAPH_ROW, Hardware, ProgramRecord
from neuronscope.traces.units import NS_PER_S

S_PER_HOUR = 3600


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """For one execution on one replica. docs/reference.md defines each figure."""

    latency_s: float | None
    device_time_s: float
    interval_s: float | None
    throughput_per_s: float | None
    throughput_unit: str | None
    usd_per_million: float | None
    error_band: float | None
    time_by_cause_s: dict[str, float | None]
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
    return None if hardware.usd_per_hour is None else hardware.usd_per_hour * seconds / S_PER_HOUR


def _time_by_cause_s(program: ProgramRecord, ops: pd.DataFrame) -> dict[str, float | None]:
    """A cause without time is unknown, rather than zero, if the unclassified time may hide it."""
    times_ns = dict.fromkeys(CAUSES, 0) | ops.groupby("cause")["time_ns"].sum().to_dict()
    times_ns["overhead"] += program.host_ns
    hidden = CAUSES if (ops["op"] == WHOLE_GRAPH_ROW).any() else CAUSES[:2] if times_ns.get(UNCLASSIFIED) else ()
    return {cause: None if cause in hidden and not ns else int(ns) / NS_PER_S for cause, ns in times_ns.items()}


def _mfu(program: ProgramRecord, ops: pd.DataFrame, core_seconds: float) -> float | None:
    """Each product is credited at its own type's peak, without padding, repeated work or tiles that were skipped."""
    if program.measured and program.measured.tool == "aws":
        return program.measured.mfu
    peaks = program.hardware.peak_flops_per_s.get("tensor", {})
    credited = (ops[["model_flops", "tensor_flops"]].min(axis=1) * ops["ranks"]).groupby(ops["dtype"]).sum()
    credited = credited[credited > 0]
    if not (core_seconds and peaks and set(credited.index) <= peaks.keys()) or program.model_flops is None:
        return None
    return float(sum(flops / peaks[dtype] for dtype, flops in credited.items()) / core_seconds)


def summarize(program: ProgramRecord, ops: pd.DataFrame, peak_memory_bytes: int) -> Summary:
    hardware, device_s, measured = program.hardware, program.device_ns / NS_PER_S, program.measured
    throughput, bandwidth = program.throughput_per_s, hardware.bandwidth_bytes_per_s
    hbm_bytes = measured.hbm_bytes if measured else int((ops["hbm_bytes"] * ops["ranks"]).sum())
    core_seconds = program.ranks * program.stages * device_s
    return Summary(
        latency_s=program.latency_ns / NS_PER_S if program.knows_host else None,
        device_time_s=device_s,
        interval_s=None if measured else program.interval_ns / NS_PER_S,
        throughput_per_s=throughput,
        throughput_unit=program.unit,
        usd_per_million=usd_for(hardware, 1e6 / throughput) if throughput else None,
        error_band=program.error_band,
        time_by_cause_s=_time_by_cause_s(program, ops),
        model_flops=program.model_flops,
        parameters=program.parameters,
        weight_bytes=program.weight_bytes,
        hbm_bytes=hbm_bytes,
        peak_memory_bytes=None if measured else peak_memory_bytes,
        memory_capacity_bytes=hardware.memory_bytes,
        mfu=_mfu(program, ops, core_seconds),
        mbu=hbm_bytes / bandwidth / core_seconds if core_seconds and bandwidth and hbm_bytes is not None else None,
        unmodelled_ops=sorted(set(ops.loc[~ops["modelled"], "op"])),
    )
