"""What a trace holds. Times are whole nanoseconds, from the start of the device's work on one execution."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from neuronscope.traces.debugging import Debugging, OutputError
from neuronscope.traces.jobs import CallForm, JobOutcome, Loop
from neuronscope.traces.kinds import CoreKind, PriceKind
from neuronscope.traces.notes import Note
from neuronscope.traces.recordings import Collective, Rank, Step
from neuronscope.traces.settings.options import Options
from neuronscope.traces.settings.workload import Workload
from neuronscope.traces.units import NS_PER_S

FORMAT = 2
OVERHEAD_ROW = "(overhead)"
ENGINES = ("tensor", "vector", "scalar", "gpsimd")
WHOLE_GRAPH_ROW = "(whole graph)"
LANES = (*ENGINES, "kernels", "dma", "link", "host")
STEP_PARTS = ("forward", "backward", "recomputation", "optimizer", "collective")
CONDENSED_ACTIVITIES = {"forward": "a whole forward pass", "backward": "a whole backward pass"}
"""An interval with one of these activities sums up a lane's work in one batch of a long training step."""
BACKGROUND_TRANSFER = "background transfer"
"""The replicas' exchanges have this activity. They go on beside kernels and other collectives."""
BACKGROUND_WAIT = "wait for the replicas"
"""After the row's kernel, the core waits for such an exchange. This is on the link's lane, but is not busy time."""
HOST_ACTIVITIES = ("copy to host", "compute", "copy to device", "launch")


class Hardware(Struct, frozen=True, kw_only=True):
    """The hardware of a run. Rates and sizes are those of one logical core, and a measurement may lack any."""

    instance: str
    core_kind: CoreKind | None = None
    """The kind is None for a measurement of an unknown device."""
    chip: str | None = None
    core: str | None = None
    cores: int | None = None
    lnc: int = 1
    peak_flops_per_s: dict[str, dict[str, float]] = {}
    """The peaks are keyed by engine, and then by dtype."""
    bandwidth_bytes_per_s: float | None = None
    chip_bandwidth_bytes_per_s: float | None = None
    memory_stacks: int = 1
    memory_bytes: int | None = None
    sbuf_bytes: int | None = None
    link: str | None = None
    """GPUs are joined by "NVLink" or by "PCIe"."""
    host_memory_bytes: int | None = None
    usd_per_hour: float | None = None
    price_date: str | None = None
    price_kind: PriceKind | None = None
    """A user's own price has neither a date nor a kind."""
    constants: dict[str, float | None] = {}


class Measured(Struct, frozen=True, kw_only=True):
    """Where a measurement came from, and the figures that it gives only for the whole."""

    tool: Literal["pytorch", "aws"]
    steps: int | None = None
    mfu: float | None = None
    hbm_bytes: int | None = None
    busy_shares: dict[str, float] | None = None
    metrics: dict[str, float | int | str] = {}
    """The metrics are AWS's summary, as it was read."""
    marked_steps: tuple[Step, ...] = ()
    collectives: tuple[Collective, ...] = ()
    ranks: tuple[Rank, ...] = ()
    straggler: int | None = None
    """The rest of a folder's trace describes this rank or, without a straggler, the first."""
    peak_memory_bytes: int | None = None
    reserved_memory_bytes: int | None = None


class Finding(Struct, frozen=True, kw_only=True):
    """A piece of advice, with the evidence for it."""

    title: str
    evidence: str
    change: str | None = None
    """The change is a set of options to add. They were compiled and emulated, and gave the figures below."""
    latency_s: float | None = None
    throughput_per_s: float | None = None
    gain: float | None = None
    """The gain is the larger of the speed-up and the growth in throughput."""
    caveat: str | None = None
    activity: str | None = None
    """The finding speaks to the time of this activity, such as "streaming weights", if to any one."""
    job: JobOutcome | None = None
    """With several programs, the change was tried on all, and `gain` is the job's. `latency_s` is the main one's."""


class Precision(Struct, frozen=True, kw_only=True):
    """The same program without quantizing or casting, and what those cost in accuracy."""

    full_latency_s: float
    full_weight_bytes: int
    full_peak_memory_bytes: int
    error: OutputError | None
    """The error is None where no outputs were computed."""


def interval_between_results_ns(host_ns: int, device_ns: int, queued_ns: int | None) -> int:
    """Return the time between results. With requests queued, the host prepares one while another runs."""
    return host_ns + device_ns if queued_ns is None else max(queued_ns, host_ns)


class ProgramRecord(Struct, frozen=True, kw_only=True):
    """One program of a trace: its settings, its hardware, and the totals of one execution."""

    name: str
    hardware: Hardware
    options: Options | None = None
    workload: Workload | None = None
    """A measurement has neither options nor a workload."""
    form: CallForm | None = None
    """Only a program that a session recorded has a form."""
    items: int | None = None
    unit: str | None = None
    """One execution handles `items` of this unit."""
    ranks: int = 1
    stages: int = 1
    replicas: int = 1
    replicas_share_job: bool = False
    """The replicas each take a part of one job's batch, as in `DataParallel`. Otherwise, each runs a job of its own."""
    parameters: int | None = None
    trained_parameters: int | None = None
    """Only a training step has this count."""
    weight_bytes: int | None = None
    model_flops: int | None = None
    launch_ns: int = 0
    input_copy_ns: int = 0
    output_copy_ns: int = 0
    device_ns: int
    queued_ns: int | None = None
    """With requests queued, the device completes one this often. It is None if each needs the last one's result."""
    error_band: float | None = None
    error_band_basis: str = ""
    """The basis says what the band rests on, or why there is none."""
    refusal_codes: dict[str, str] = {}
    """AWS's compiler has these error codes for the reasons that operators are on the host."""
    notes: tuple[Note, ...] = ()
    findings: tuple[Finding, ...] | None = None
    """The findings are None where none were looked for."""
    max_latency_s: float | None = None
    """The findings' changes keep the latency within this target."""
    training_tokens: int | None = None
    """The user asked how long training on this many tokens takes."""
    precision: Precision | None = None
    measured: Measured | None = None
    has_critical_path_times: bool = False
    """The rows of a pipeline that was recorded in format 1 hold only their time on the critical path."""

    @property
    def concurrent_stages(self) -> int:
        """The operators' times are spread over this many stages, each of which has the device's whole time."""
        return 1 if self.has_critical_path_times else self.stages

    @property
    def used_cores(self) -> int:
        return self.ranks * self.stages * self.replicas

    @property
    def idle_cores(self) -> int:
        """This many of the rented cores are paid for, but not used."""
        return max((self.hardware.cores or 0) - self.used_cores, 0)

    @property
    def is_from_pytorch(self) -> bool:
        """PyTorch's profiler recorded the program."""
        return self.measured is not None and self.measured.tool == "pytorch"

    @property
    def knows_host(self) -> bool:
        """AWS's device profiles leave out the host, so their `latency_ns` is only the device's time."""
        return self.measured is None or self.measured.tool != "aws"

    @property
    def host_ns(self) -> int:
        return self.launch_ns + self.input_copy_ns + self.output_copy_ns

    @property
    def latency_ns(self) -> int:
        return self.host_ns + self.device_ns

    @property
    def meets_target(self) -> bool | None:
        return None if self.max_latency_s is None else self.latency_ns / NS_PER_S <= self.max_latency_s

    @property
    def interval_ns(self) -> int:
        return interval_between_results_ns(self.host_ns, self.device_ns, self.queued_ns)

    @property
    def throughput_per_s(self) -> float | None:
        if not self.interval_ns or not self.items:
            return None
        return self.replicas * self.items * NS_PER_S / self.interval_ns


class GuessCount(Struct, frozen=True, kw_only=True):
    """One pass of the target that checks this many guesses."""

    guesses: int
    is_chosen: bool
    pass_s: float
    intensity: float | None
    ridge: float | None
    """The intensity and the ridge are those of the pass's matmuls with weights."""
    tokens_per_pass: float
    speed_up: float


class Generation(Struct, frozen=True, kw_only=True):
    """The result of `generate`. docs/reference.md defines each figure."""

    method: str
    prompt_tokens: int
    new_tokens: int
    token_ids: tuple[int, ...] | None
    text: str | None
    ttft_s: float
    tpot_s: float | None
    tokens_per_s: float | None
    usd_per_million: float | None
    usd_per_request: float | None
    target_passes: int
    draft_passes: int
    acceptance: float | None
    is_acceptance_assumed: bool
    greedy_tpot_s: float | None
    by_guesses: tuple[GuessCount, ...]
    notes: tuple[Note, ...]
    model: str | None = None
    draft: str | None = None
    """A trace of format 1 names neither model."""

    @property
    def speed_up(self) -> float | None:
        return self.greedy_tpot_s / self.tpot_s if self.greedy_tpot_s and self.tpot_s else None


class Diffusion(Struct, frozen=True, kw_only=True):
    """What the calls of a diffusion pipeline make, taken together."""

    model: str
    width: int
    height: int
    steps: int
    batch: int
    guidance: str
    """This is a value of `--guidance`, or `serial` where the pipeline makes two calls for the pair."""
    notes: tuple[Note, ...] = ()
    max_latency_s: float | None = None
    """This is the user's target for the time of all the calls."""


class Manifest(Struct, frozen=True, kw_only=True):
    """All of a trace that is not in its tables."""

    kind: str = "nstrace"
    format: int = FORMAT
    origin: Literal["emulated", "measured"] = "emulated"
    programs: tuple[ProgramRecord, ...]
    versions: dict[str, str] = {}
    command: str | None = None
    generation: Generation | None = None
    debugging: Debugging | None = None
    diffusion: Diffusion | None = None
    loops: tuple[Loop, ...] = ()


def _columns(*, text: Sequence[str] = (), whole: Sequence[str] = (), flag: Sequence[str] = ()) -> pa.Schema:
    """Make a table's schema. Every table starts with the position of the program that a row belongs to."""
    fields = [("program", pa.int64())]
    fields += [(name, pa.string()) for name in text]
    fields += [(name, pa.int64()) for name in whole]
    fields += [(name, pa.bool_()) for name in flag]
    return pa.schema(fields)


_FLOP_COLUMNS = ("model_flops", "flops", "engine_flops", "tensor_flops", "padded_flops")
_BYTE_COLUMNS = ("min_bytes", "hbm_bytes", "weight_bytes", "cache_bytes", "spill_bytes", "written_bytes")
COUNT_COLUMNS = _FLOP_COLUMNS + _BYTE_COLUMNS
OPTIONAL_TEXT_COLUMNS = ("source", "shapes", "dtype", "limiter", "engine", "engine_dtype", "host_reason", "step_part")
INFERRED_COLUMNS = ("inferred_kind", "inferred_bound")
"""Only a measurement fills these, and a stored trace need not have them."""

# docs/formats.md describes each column.
TABLES: dict[str, pa.Schema] = {
    "ops": _columns(
        text=["op", "module", *OPTIONAL_TEXT_COLUMNS, *INFERRED_COLUMNS],
        whole=["row", "kernel", "stage", "ranks", *COUNT_COLUMNS, "start_ns", "duration_ns", "time_ns"],
        flag=["modelled"],
    ),
    "intervals": _columns(
        text=["lane", "activity"],
        whole=["stage", "microbatch", "row", "start_ns", "end_ns", "size_bytes"],
    ),
    "buffers": _columns(
        text=["space", "kind", "name", "owner"],
        whole=["stage", "size_bytes", "start_ns", "end_ns"],
    ),
    "executions": _columns(),
}


def make_table(name: str, rows: list[dict[str, Any]]) -> pa.Table:
    return pa.Table.from_pylist(rows, schema=TABLES[name])


@dataclass(frozen=True)
class Trace:
    """The record of an emulated or measured run. It has one table for each of `TABLES`."""

    manifest: Manifest
    tables: dict[str, pa.Table]

    @cached_property
    def rows_by_program(self) -> dict[str, list[np.ndarray]]:
        """Return, for each table, the positions of each program's rows."""
        found = {}
        for name, table in self.tables.items():
            numbers = table["program"].to_numpy()
            ends = np.bincount(numbers, minlength=len(self.manifest.programs)).cumsum()
            found[name] = np.split(np.argsort(numbers, kind="stable"), ends[:-1])
        return found

    def with_program(self, **changes: Any) -> "Trace":
        """Copy a trace of one program, with these fields of its record changed."""
        (program,) = self.manifest.programs
        return Trace(replace(self.manifest, programs=(replace(program, **changes),)), self.tables)
