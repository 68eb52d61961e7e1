"""Turn the snapshots of all processes into a reading. Rates are on each process's emulated clock."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import psutil

from neuronscope.traces.live.reading import (
    OUTCOMES,
    PERCENTILES,
    CoreUse,
    Instance,
    LiveOperator,
    LoadedModel,
    Process,
    Reading,
    added,
)
from neuronscope.traces.live.snapshots import Machine, ProgramState, Snapshot, read_snapshots

# This maps the monitor's name for each kind of CPU time to psutil's.
_CPU_FIELDS = {
    "user": "user",
    "nice": "nice",
    "system": "system",
    "idle": "idle",
    "io_wait": "iowait",
    "irq": "irq",
    "soft_irq": "softirq",
}
# This maps each of the monitor's kinds of error to the outcome that counts as one. The emulator lacks the others.
_ERRORS = {
    "generic": None,
    "numerical": "completed_with_num_err",
    "transient": None,
    "model": "completed_with_err",
    "runtime": None,
    "hardware": None,
}


class _CpuSample(NamedTuple):
    """The CPU time that a process had used at one moment."""

    taken_s: float
    user_s: float
    system_s: float


def percentiles(counted: Sequence[tuple[float, int]]) -> dict[int, float] | None:
    """Return percentiles by nearest rank. Each pair is a value and the number of times that it occurred."""
    ordered = sorted((value, times) for value, times in counted if times)
    if not ordered:
        return None
    values = [value for value, _ in ordered]
    ranks = list(accumulate(times for _, times in ordered))
    return {percentile: values[bisect_left(ranks, ranks[-1] * percentile / 100)] for percentile in PERCENTILES}


class LiveReader:
    """Reads a folder of snapshots. Counts and CPU use in each reading cover the time since the one before."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._earlier: dict[tuple[int, float], Snapshot] = {}
        """These are the snapshots of the last reading, by the pid and the start of their processes."""
        self._cpu_samples: dict[int, _CpuSample] = {}
        self._system_cpu = psutil.cpu_times()
        self._read_s: float | None = None

    def read(self) -> Reading:
        snapshots = read_snapshots(self._folder)
        now_s = time.monotonic()
        period_s = None if self._read_s is None else now_s - self._read_s
        instances = _instances(snapshots)
        processes = [self._process(snapshot, instances) for snapshot in snapshots]

        self._read_s = now_s
        self._earlier = {(snapshot.pid, snapshot.started_s): snapshot for snapshot in snapshots}
        living = {snapshot.pid for snapshot in snapshots}
        self._cpu_samples = {pid: sample for pid, sample in self._cpu_samples.items() if pid in living}

        memory = psutil.virtual_memory()
        return Reading(
            origin="emulated",
            period_s=period_s,
            instances=list(instances.values()),
            processes=processes,
            cpu_shares=self._system_shares(),
            cpu_count=psutil.cpu_count(),
            host_bytes={"memory_total_bytes": memory.total, "memory_used_bytes": memory.total - memory.available},
        )

    def _system_shares(self) -> dict[str, float] | None:
        now = psutil.cpu_times()
        spent_s = {
            name: max(getattr(now, field) - getattr(self._system_cpu, field), 0)
            for name, field in _CPU_FIELDS.items()
            if hasattr(now, field)
        }
        total_s = sum(spent_s.values())
        if total_s < 0.05:  # Too little time has passed to tell.
            return None
        self._system_cpu = now
        return {name: time_s / total_s for name, time_s in spent_s.items()}

    def _host_use(self, snapshot: Snapshot) -> tuple[dict[str, int] | None, dict[str, float] | None]:
        """Return the memory and the CPU shares of the real process, emulator included.

        At first sight, its CPU use is the average since it started.
        """
        try:
            process = psutil.Process(snapshot.pid)
            times = process.cpu_times()
            resident_bytes = process.memory_info().rss
        except psutil.Error:
            return None, None
        earlier = self._cpu_samples.get(snapshot.pid, _CpuSample(snapshot.started_s, 0, 0))
        now = self._cpu_samples[snapshot.pid] = _CpuSample(time.time(), times.user, times.system)
        capacity_s = max(now.taken_s - earlier.taken_s, 0.01) * (psutil.cpu_count() or 1)
        cpu_shares = {
            "user": (now.user_s - earlier.user_s) / capacity_s,
            "system": (now.system_s - earlier.system_s) / capacity_s,
        }
        weight_bytes_by_model = {program.model_id: program.weight_bytes for program in snapshot.programs}
        weight_bytes = sum(weight_bytes_by_model.values())
        constant_bytes = weight_bytes if weight_bytes < resident_bytes else 0  # A shape-only model holds none.
        return {"constants": constant_bytes, "application_memory": resident_bytes - constant_bytes}, cpu_shares

    def _since_last_reading(self, snapshot: Snapshot) -> tuple[float, dict[str, int]]:
        """Return the emulated time and the outcomes since the last reading, or the recent ones at first sight."""
        earlier = self._earlier.get((snapshot.pid, snapshot.started_s))
        if earlier is None:
            return snapshot.recent_s, {name: snapshot.recent_outcomes.get(name, 0) for name in OUTCOMES}
        outcomes = {name: snapshot.outcomes.get(name, 0) - earlier.outcomes.get(name, 0) for name in OUTCOMES}
        return snapshot.clock_s - earlier.clock_s, outcomes

    def _process(self, snapshot: Snapshot, instances: dict[tuple[Machine, int], Instance]) -> Process:
        programs = snapshot.programs
        use = _DeviceUse(snapshot, instances)
        models = use.models()
        period_s, outcomes = self._since_last_reading(snapshot)
        host_bytes, cpu_shares = self._host_use(snapshot)
        return Process(
            pid=snapshot.pid,
            tag=snapshot.tag,
            cores=use.cores(models),
            models=models,
            operators=use.operators(),
            unmodelled_ops=sorted({name for program in programs for name in program.unmodelled_ops}),
            host_bytes=host_bytes,
            cpu_shares=cpu_shares,
            period_s=period_s,
            outcomes=outcomes,
            errors=_errors_among(outcomes),
            totals={name: snapshot.outcomes.get(name, 0) for name in OUTCOMES},
            error_totals=_errors_among(snapshot.outcomes),
            executions_per_s=sum(use.calls_per_s(program) for program in programs),
            latency_s=percentiles([(program.latency_s, program.recent_calls) for program in programs]),
            device_latency_s=percentiles([(program.device_s, program.recent_calls) for program in programs]),
        )


def _errors_among(outcomes: dict[str, int]) -> dict[str, int]:
    return {name: outcomes.get(outcome, 0) if outcome else 0 for name, outcome in _ERRORS.items()}


def _instances(snapshots: list[Snapshot]) -> dict[tuple[Machine, int], Instance]:
    """Return each copy of a machine up to the last that is claimed. Their cores are numbered in one sequence."""
    claims = [claim for snapshot in snapshots for claim in snapshot.claims]
    copies = {(claim.machine, copy) for claim in claims for copy in range(claim.copy + 1)}
    instances = {}
    first_core = 0
    for machine, copy in sorted(copies):
        instances[machine, copy] = Instance(
            name=machine.instance,
            copy=copy,
            chip=machine.chip,
            core_kind=machine.core_kind,
            generation=machine.generation or None,
            lnc=machine.lnc,
            first_core=first_core,
            cores=machine.cores,
            cores_per_chip=machine.cores_per_chip,
            core_memory_bytes=machine.core_memory_bytes,
            cores_per_bank=machine.cores_per_bank,
        )
        first_core += machine.cores
    return instances


class _DeviceUse:
    """How one process uses its cores, which are numbered as in the reading."""

    def __init__(self, snapshot: Snapshot, instances: dict[tuple[Machine, int], Instance]) -> None:
        self._snapshot = snapshot
        self._first_cores = [instances[claim.machine, claim.copy].first_core for claim in snapshot.claims]

    def calls_per_s(self, program: ProgramState) -> float:
        return program.recent_calls / self._snapshot.recent_s if self._snapshot.recent_s else 0

    def models(self) -> list[LoadedModel]:
        """Return the loaded models. The programs of one share its weights, so the largest stands for its memory."""
        programs_by_model: dict[int, list[ProgramState]] = {}
        for program in self._snapshot.programs:
            programs_by_model.setdefault(program.model_id, []).append(program)
        models = []
        for model_id, programs in programs_by_model.items():
            largest = max(programs, key=lambda program: sum(program.memory_bytes.values()))
            model = LoadedModel(
                name=largest.name,
                model_id=model_id,
                is_running=any(self.calls_per_s(program) for program in programs),
                memory_bytes=dict.fromkeys(self._cores_of(largest), largest.memory_bytes),
            )
            models.append(model)
        return models

    def cores(self, models: list[LoadedModel]) -> dict[int, CoreUse]:
        cores = {}
        for first_core, claim in zip(self._first_cores, self._snapshot.claims, strict=True):
            for core in claim.cores:
                cores[first_core + core] = self._core_use(first_core + core, models)
        return cores

    def operators(self) -> list[LiveOperator]:
        """Add up the load of each operator over the programs of one name. The busiest gives its other figures."""
        alike: dict[tuple[str | None, ...], list[LiveOperator]] = {}
        for program in self._snapshot.programs:
            if rate := self.calls_per_s(program):
                for group in program.operators:
                    key = program.name, group.op, group.module, group.fused_into
                    alike.setdefault(key, []).append(LiveOperator(program.name, group, rate * group.time_s))
        operators = []
        for items in alike.values():
            busiest = max(items, key=lambda item: item.load)
            operators.append(LiveOperator(busiest.model, busiest.group, sum(item.load for item in items)))
        return operators

    def _cores_of(self, program: ProgramState) -> list[int]:
        return [self._first_cores[program.claim] + core for core in program.cores]

    def _core_use(self, core: int, models: list[LoadedModel]) -> CoreUse:
        programs = [program for program in self._snapshot.programs if core in self._cores_of(program)]
        utilization = sum(self.calls_per_s(program) * program.device_s * program.core_share for program in programs)
        flops_per_s = sum(self.calls_per_s(program) * program.model_flops / len(program.cores) for program in programs)
        return CoreUse(
            utilization=utilization,
            flops_per_s=flops_per_s,
            busy_shares=_busy_shares(programs, utilization),
            # A core without a model is known to be empty.
            memory_bytes=added(model.memory_bytes.get(core) for model in models) or {},
        )


def _busy_shares(programs: Sequence[ProgramState], utilization: float) -> dict[str, float] | None:
    """Return each lane's share of the clock, going by the programs whose lanes are known."""
    total_s = 0.0
    busy_s: dict[str, float] = {}
    for program in programs:
        if not program.busy_shares:
            continue
        device_s = program.recent_calls * program.device_s
        total_s += device_s
        for lane, share in program.busy_shares.items():
            busy_s[lane] = busy_s.get(lane, 0) + device_s * share
    if not total_s:
        return None if utilization else {}
    return {lane: utilization * time_s / total_s for lane, time_s in busy_s.items()}
