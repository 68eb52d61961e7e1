"""One moment of a machine, emulated or real, as `neuron-top` shows it. None is unknown."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from neuronscope.traces.kinds import CoreKind
from neuronscope.traces.live.snapshots import OperatorGroup

PERCENTILES = (0, 1, 25, 50, 75, 99, 100)
# These are AWS's names for the ways in which a call can end.
OUTCOMES = (
    "completed",
    "completed_with_err",
    "completed_with_num_err",
    "timed_out",
    "incorrect_input",
    "failed_to_queue",
)
HARDWARE_GROUP = "neuron_hardware_info"
WHOLE_PROCESS = "process"
"""A failure under this name is that of all a process's metrics."""
# AWS's neuron-monitor-prometheus.py adds up the kinds of CPU time in this way.
_CPU_KINDS_BY_MODE = {"user": ("user", "nice"), "system": ("system", "io_wait", "irq", "soft_irq")}


class Instance(Struct, frozen=True, kw_only=True):
    name: str | None = None
    copy: int = 0
    """When an emulated instance is full, a further copy of it appears. This is that copy's number."""
    chip: str | None = None
    core_kind: CoreKind = "neuron"
    generation: str | None = None
    lnc: int | None = None
    first_core: int = 0
    """Cores are numbered through all the instances of a reading."""
    cores: int = 0
    cores_per_chip: int | None = None
    core_memory_bytes: int | None = None
    """This is a core's even share of the memory."""
    cores_per_bank: int = 1
    """This many neighbouring cores pool their shares."""

    def capacity_bytes(self, core: int, used_bytes: Sequence[int]) -> int | None:
        """Return what a core could hold if those of its bank grew alike, as a run's summary does.

        `used_bytes` has an entry for each core of the instance. A core that holds nothing has its even share.
        """
        if self.core_memory_bytes is None or not used_bytes[core]:
            return self.core_memory_bytes
        first = core - core % self.cores_per_bank
        bank_bytes = self.core_memory_bytes * self.cores_per_bank
        return bank_bytes * used_bytes[core] // sum(used_bytes[first : first + self.cores_per_bank])


class CoreUse(Struct, kw_only=True):
    """What one process does with one core."""

    utilization: float | None = None
    flops_per_s: float | None = None
    busy_shares: dict[str, float] | None = None
    memory_bytes: dict[str, int] | None = None


class LoadedModel(Struct, frozen=True, kw_only=True):
    name: str
    model_id: int | None
    is_running: bool
    memory_bytes: dict[int, dict[str, int]]
    """The sizes are keyed by core, and then by kind of memory."""


class LiveOperator(Struct, frozen=True):
    model: str
    group: OperatorGroup
    load: float
    """The operator took this share of the process's recent time."""


class Process(Struct, frozen=True, kw_only=True):
    """One process that uses Neuron cores."""

    pid: int | None = None
    tag: str = "unknown"
    cores: dict[int, CoreUse] = {}
    models: list[LoadedModel] = []
    operators: list[LiveOperator] | None = None
    unmodelled_ops: list[str] = []
    host_bytes: dict[str, int] | None = None
    cpu_shares: dict[str, float] | None = None
    period_s: float | None = None
    outcomes: dict[str, int] | None = None
    errors: dict[str, int] | None = None
    """`outcomes` and `errors` count the calls within the period."""
    totals: dict[str, int] | None = None
    error_totals: dict[str, int] | None = None
    """The totals count the outcomes and errors since the process started, or since a stream first showed it."""
    executions_per_s: float | None = None
    latency_s: dict[int, float] | None = None
    device_latency_s: dict[int, float] | None = None
    """Both latencies are keyed by percentile."""
    failures: dict[str, str] = {}
    """Each group of metrics that the monitor could not collect has its error here."""

    @property
    def has_known_cores(self) -> bool:
        return bool(self.cores) and "neuroncore_counters" not in self.failures


class Reading(Struct, frozen=True, kw_only=True):
    origin: str
    period_s: float | None = None
    instances: list[Instance] = []
    processes: list[Process] = []
    cpu_shares: dict[str, float] | None = None
    cpu_count: int | None = None
    host_bytes: dict[str, int] | None = None
    ecc_events: dict[int, dict[str, int]] = {}
    ecc_totals: dict[int, dict[str, int]] = {}
    """ECC events are keyed by chip and then by kind. They are those of the period, and of the stream so far."""
    failures: dict[str, str] = {}
    """Each group of the machine's metrics that the monitor could not collect has its error here."""
    problem: str | None = None
    """If it is unknown what runs on the cores, this says why."""


def cpu_share(cpu_shares: Mapping[str, float] | None, mode: str) -> float | None:
    """Return the share of the CPUs' time that counts as `user` or as `system` time."""
    if cpu_shares is None or mode not in cpu_shares:
        return None
    return sum(cpu_shares.get(kind, 0) for kind in _CPU_KINDS_BY_MODE[mode])


def added(parts: Iterable[Mapping[str, int] | None]) -> dict[str, int] | None:
    """Add up the known parts key by key, or return None if none is known."""
    known = [part for part in parts if part is not None]
    total: Counter[str] = Counter()
    for part in known:
        total.update(part)
    return dict(total) if known else None


def core_uses(processes: Iterable[Process]) -> dict[int, tuple[Process, CoreUse]]:
    """Find each core's owner. Real processes list the cores that they leave idle too, so the busiest claim wins."""
    claims = [(core, process, use) for process in processes for core, use in process.cores.items()]
    claims.sort(key=_busyness)
    return {core: (process, use) for core, process, use in claims}


def _busyness(claim: tuple[int, Process, CoreUse]) -> tuple[float, int]:
    """Rank a claim on a core by its utilization, and then by its memory."""
    _, _, use = claim
    memory_bytes = sum(use.memory_bytes.values()) if use.memory_bytes else 0
    return use.utilization or 0, memory_bytes
