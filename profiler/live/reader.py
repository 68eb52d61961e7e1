"""Turn the snapshots of all processes into a reading. Rates are on each process's emulated clock."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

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

_CPU_FIELDS = {
    "user": "user",
    "nice": "nice",
    "system": "system",
    "idle": "idle",
    "io_wait": "iowait",
    "irq": "irq",
    "soft_irq": "softirq",
}
_ERRORS = {
    "generic": None,
    "numerical": "completed_with_num_err",
    "transient": None,
    "model": "completed_with_err",
    "runtime": None,
    "hardware": None,
}


def percentiles(counted: Sequence[tuple[float, int]]) -> dict[int, float] | None:
    """By nearest rank, of values that each occurred so many times."""
    ordered = sorted(pair for pair in counted if pair[1])
    ranks = list(accumulate(times for _, times in ordered))
    return (
        {percentile: ordered[bisect_left(ranks, ranks[-1] * percentile / 100)][0] for percentile in PERCENTILES}
        if ranks
        else None
    )


class LiveReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._earlier: dict[tuple[int, float], Snapshot] = {}
        self._cpu_s: dict[int, tuple[float, float, float]] = {}
        self._system_cpu = psutil.cpu_times()
        self._read_s: float | None = None

    def read(self) -> Reading:
        snapshots, now_s = read_snapshots(self._folder), time.monotonic()
        copies = {(claim.machine, claim.copy) for snapshot in snapshots for claim in snapshot.claims}
        instances: dict[tuple[Machine, int], Instance] = {}
        for machine, copy in sorted({(machine, number) for machine, last in copies for number in range(last + 1)}):
            instances[machine, copy] = Instance(
                name=machine.instance,
                copy=copy,
                chip=machine.chip,
                generation=machine.generation or None,
                lnc=machine.lnc,
                first_core=sum(instance.cores for instance in instances.values()),
                cores=machine.cores,
                cores_per_chip=machine.cores_per_chip,
                core_memory_bytes=machine.core_memory_bytes,
            )
        processes = [
            self._process(snapshot, [instances[claim.machine, claim.copy].first_core for claim in snapshot.claims])
            for snapshot in snapshots
        ]
        self._earlier = {(snapshot.pid, snapshot.started_s): snapshot for snapshot in snapshots}
        self._cpu_s = {snapshot.pid: self._cpu_s[snapshot.pid] for snapshot in snapshots if snapshot.pid in self._cpu_s}
        period_s, self._read_s = None if self._read_s is None else now_s - self._read_s, now_s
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
        earlier, now = self._system_cpu, psutil.cpu_times()
        spent_s = {
            name: max(getattr(now, field) - getattr(earlier, field), 0)
            for name, field in _CPU_FIELDS.items()
            if hasattr(now, field)
        }
        if sum(spent_s.values()) < 0.05:  # Too short to tell.
            return None
        self._system_cpu = now
        return {name: time_s / sum(spent_s.values()) for name, time_s in spent_s.items()}

    def _host_use(self, snapshot: Snapshot) -> tuple[dict[str, int] | None, dict[str, float] | None]:
        """The real process's, emulator included. At first sight, its CPU use is the average since it started."""
        with suppress(psutil.Error):
            process = psutil.Process(snapshot.pid)
            times, resident_bytes, now_s = process.cpu_times(), process.memory_info().rss, time.time()
            then_s, user_s, system_s = self._cpu_s.get(snapshot.pid, (snapshot.started_s, 0, 0))
            self._cpu_s[snapshot.pid] = now_s, times.user, times.system
            capacity_s = max(now_s - then_s, 0.01) * (psutil.cpu_count() or 1)
            weight_bytes = sum({program.model_id: program.weight_bytes for program in snapshot.programs}.values())
            constant_bytes = weight_bytes if weight_bytes < resident_bytes else 0  # A shape-only model holds none.
            memory = {"constants": constant_bytes, "application_memory": resident_bytes - constant_bytes}
            return memory, {
                "user": (times.user - user_s) / capacity_s,
                "system": (times.system - system_s) / capacity_s,
            }
        return None, None

    def _process(self, snapshot: Snapshot, first_cores: list[int]) -> Process:
        earlier, programs = self._earlier.get((snapshot.pid, snapshot.started_s)), snapshot.programs
        if earlier is None:
            period_s, outcomes = snapshot.recent_s, {name: snapshot.recent_outcomes.get(name, 0) for name in OUTCOMES}
        else:
            period_s = snapshot.clock_s - earlier.clock_s
            outcomes = {name: snapshot.outcomes.get(name, 0) - earlier.outcomes.get(name, 0) for name in OUTCOMES}

        def rate(program: ProgramState) -> float:
            return program.recent_calls / snapshot.recent_s if snapshot.recent_s else 0

        def cores_of(program: ProgramState) -> list[int]:
            return [first_cores[program.claim] + core for core in program.cores]

        models = []
        for model_id in dict.fromkeys(program.model_id for program in programs):
            own = [program for program in programs if program.model_id == model_id]
            largest = max(own, key=lambda program: sum(program.memory_bytes.values()))
            memory = dict.fromkeys(cores_of(largest), largest.memory_bytes)
            models.append(
                LoadedModel(name=largest.name, model_id=model_id, is_running=any(map(rate, own)), memory_bytes=memory)
            )
        cores = {}
        for core in (
            first + core for first, claim in zip(first_cores, snapshot.claims, strict=True) for core in claim.cores
        ):
            own = [program for program in programs if core in cores_of(program)]
            utilization = sum(rate(program) * program.device_s * program.core_share for program in own)
            cores[core] = CoreUse(
                utilization=utilization,
                flops_per_s=sum(rate(program) * program.model_flops / len(program.cores) for program in own),
                busy_shares=_busy_shares(own, utilization),
                memory_bytes=added([{}, *(model.memory_bytes.get(core) for model in models)]),
            )
        host_bytes, cpu_shares = self._host_use(snapshot)
        return Process(
            pid=snapshot.pid,
            tag=snapshot.tag,
            cores=cores,
            models=models,
            operators=[
                LiveOperator(program.name, group, rate(program) * group.time_s)
                for program in programs
                if rate(program)
                for group in program.operators
            ],
            unmodelled_ops=sorted({name for program in programs for name in program.unmodelled_ops}),
            host_bytes=host_bytes,
            cpu_shares=cpu_shares,
            period_s=period_s,
            outcomes=outcomes,
            errors={name: outcomes.get(outcome or "", 0) for name, outcome in _ERRORS.items()},
            totals={name: snapshot.outcomes.get(name, 0) for name in OUTCOMES},
            executions_per_s=sum(map(rate, programs)),
            latency_s=percentiles([(program.latency_s, program.recent_calls) for program in programs]),
            device_latency_s=percentiles([(program.device_s, program.recent_calls) for program in programs]),
        )


def _busy_shares(programs: Sequence[ProgramState], utilization: float) -> dict[str, float] | None:
    """Each lane's share of the clock, going by the programs whose lanes are known."""
    weights = [
        (program.recent_calls * program.device_s, program.busy_shares) for program in programs if program.busy_shares
    ]
    total = sum(weight for weight, _ in weights)
    if not total:
        return None if utilization else {}
    lanes = dict.fromkeys(lane for _, shares in weights for lane in shares)
    return {
        lane: utilization * sum(weight * shares.get(lane, 0) for weight, shares in weights) / total for lane in lanes
    }
