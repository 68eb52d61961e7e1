"""What the publisher knows of each program that this process has called."""

import weakref
from dataclasses import dataclass
from typing import Protocol

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.records import records_of
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.live.snapshots import Machine, OperatorGroup, ProgramState
from neuronscope.traces.schema import Trace
from neuronscope.traces.units import NS_PER_S, describe_nodes

TOP_OPERATORS = 24


class Publishable(Protocol):
    """The publisher needs only this of an emulated program."""

    program: Program
    trace: Trace


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a script has put a program."""

    cores: tuple[int, ...]
    """These are positions among the cores of the process."""
    replicas_run_together: bool
    """Each call occupies every replica. Otherwise the replicas take calls in turn."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Figures:
    """The fields of a `ProgramState` that are cheap enough to work out at a program's first call."""

    name: str
    latency_s: float
    device_s: float
    model_flops: int
    core_share: float
    weight_bytes: int
    memory_bytes: dict[str, int]
    """This tells only weights from other tensors. The details have every kind."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Details:
    """The fields of a `ProgramState` that need the analysis tables, and so wait for the publisher's thread."""

    memory_bytes: dict[str, int]
    busy_shares: dict[str, float]
    operators: tuple[OperatorGroup, ...]
    unmodelled_ops: tuple[str, ...]


class PublishedProgram:
    """One program's entry in the snapshots. It does not keep the program alive."""

    def __init__(self, emulated: Publishable, model_id: int, placement: Placement | None = None) -> None:
        self.emulated = weakref.ref(emulated)
        self.model_id = model_id
        self.machine = _machine_of(emulated.program.device)
        self.placement = placement
        self.core_count = max(placement.cores) + 1 if placement else emulated.program.options.cores
        """The process must hold this many cores for it."""
        self.figures = _figures_of(emulated, is_on_all_replicas=bool(placement and placement.replicas_run_together))
        self.details: Details | None = None

    def state(self, claim: int, cores: tuple[int, ...], recent_calls: int) -> ProgramState:
        figures = self.figures
        details = self.details
        return ProgramState(
            name=figures.name,
            model_id=self.model_id,
            claim=claim,
            cores=cores,
            latency_s=figures.latency_s,
            device_s=figures.device_s,
            model_flops=figures.model_flops,
            core_share=figures.core_share,
            weight_bytes=figures.weight_bytes,
            recent_calls=recent_calls,
            memory_bytes=details.memory_bytes if details else figures.memory_bytes,
            busy_shares=details.busy_shares if details else None,
            operators=details.operators if details else (),
            unmodelled_ops=details.unmodelled_ops if details else (),
        )


def details_of(trace: Trace) -> Details:
    tables = ProgramTables(trace, 0, 1)
    operators = tuple(
        OperatorGroup(
            op=row["op"],
            module=row["module"],
            count=row["count"],
            time_s=row["total_s"],
            bound=row["bound"],
            intensity=row["intensity"],
            ridge=row["ridge"],
            roof_flops=row["roof_flops"],
            roof_bytes=row["roof_bytes"],
            fused_into=row["fused_into"],
        )
        for row in records_of(tables.groups.head(TOP_OPERATORS))
    )
    return Details(
        memory_bytes=tables.peak.bytes_by_kind,
        busy_shares=tables.busy_shares,
        operators=operators,
        unmodelled_ops=tuple(tables.summary.unmodelled_ops),
    )


def _machine_of(device: Device) -> Machine:
    generation = device.generation or ""
    if device.lnc > 1:  # The suffix marks a logical core that joins several physical ones, as in "v3d".
        generation += "d"
    return Machine(
        instance=describe_nodes(device.name, device.nodes),
        chip=device.chip,
        core_kind=device.core_kind,
        generation=generation,
        lnc=device.lnc,
        cores=device.cores,
        cores_per_chip=device.cores_per_chip,
        core_memory_bytes=device.memory_bytes,
        cores_per_bank=device.cores_per_bank,
    )


def _figures_of(emulated: Publishable, *, is_on_all_replicas: bool) -> Figures:
    (record,) = emulated.trace.manifest.programs
    assert record.model_flops is not None  # Only a measurement can lack it.
    working_ns = record.queued_ns or record.device_ns / record.stages
    working_share = min(working_ns / max(record.device_ns, 1), 1)
    working_replicas = record.replicas if is_on_all_replicas else 1
    peak_bytes = emulated.program.peak_memory_bytes
    core_weight_bytes = min(emulated.program.weight_bytes // (record.ranks * record.stages), peak_bytes)
    return Figures(
        name=record.name,
        latency_s=record.latency_ns / NS_PER_S,
        device_s=record.device_ns / NS_PER_S,
        model_flops=record.model_flops * working_replicas,
        core_share=working_share * working_replicas / record.replicas,
        weight_bytes=emulated.program.weight_bytes,
        memory_bytes={"weights": core_weight_bytes, "tensors": peak_bytes - core_weight_bytes},
    )
