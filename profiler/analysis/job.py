"""The figures of a job, which is all the calls of a trace, one after another."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from msgspec.structs import replace

from neuronscope.profiler.analysis.buckets import Bucketing, recommend_buckets
from neuronscope.profiler.analysis.loops import LoopFigures, loop_figures
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.summary import usd_for
from neuronscope.traces.errors import InputError
from neuronscope.traces.schema import Manifest, ProgramRecord
from neuronscope.traces.units import NS_PER_S


@dataclass(frozen=True, slots=True)
class ModuleCalls:
    """The programs of one module, which has one for each shape that it was called with."""

    name: str
    programs: Sequence[ProgramTables]
    phase: str | None = None
    """If this is given, the programs are only those of one phase."""

    @property
    def shapes(self) -> int:
        return count_shapes(self.programs)

    @property
    def calls(self) -> int:
        return sum(program.calls for program in self.programs)

    @property
    def time_s(self) -> float:
        return sum(program.total_ns for program in self.programs) / NS_PER_S

    @property
    def latency_range_s(self) -> tuple[float, float]:
        latencies_s = [program.whole_s for program in self.programs]
        return min(latencies_s), max(latencies_s)

    @property
    def heaviest(self) -> ProgramTables:
        return max(self.programs, key=lambda program: program.total_ns)

    @property
    def by_phase(self) -> list["ModuleCalls"]:
        """The phases come in the order of their first calls."""
        programs_by_phase: dict[str, list[ProgramTables]] = {}
        for program in self.programs:
            programs_by_phase.setdefault(phase_of(program.record), []).append(program)
        return [ModuleCalls(self.name, programs, phase) for phase, programs in programs_by_phase.items()]


def count_shapes(programs: Sequence[ProgramTables]) -> int:
    """Count the programs. One that also ran on other numbers of replicas is still one shape, and one compilation."""
    replicas_by_shape: dict[Hashable, Counter[tuple[int, bool]]] = defaultdict(Counter)
    for position, program in enumerate(programs):
        form, options = program.record.form, program.record.options
        shape = (form.module, *form.inputs.items(), replace(options, dp=1)) if form and options else position
        replicas_by_shape[shape][program.record.replicas, program.record.replicas_share_job] += 1
    return sum(max(counts.values()) for counts in replicas_by_shape.values())


def phase_of(record: ProgramRecord) -> str:
    return record.workload.phase if record.workload else "forward"


def module_of(record: ProgramRecord, manifest: Manifest) -> str:
    """Name the module that a program is a shape of. A trace that does not say has it in the program's name."""
    if record.form:
        return record.form.module
    if manifest.generation:
        return record.name.rpartition(": ")[0] or record.name
    return re.sub(r" #\d+$", "", record.name)


def mean_error_band(programs: Sequence[ProgramTables]) -> float | None:
    """Return the mean of the programs' bands, weighted by their time, or None if one of them has none."""
    time_s = sum(program.total_s for program in programs)
    if not time_s or any(program.record.error_band is None for program in programs):
        return None
    return sum((program.record.error_band or 0) * program.total_s for program in programs) / time_s


class Job:
    """All the calls of a trace. `call_order` gives the position of the program that each call ran."""

    def __init__(self, manifest: Manifest, programs: Sequence[ProgramTables], call_order: np.ndarray) -> None:
        self.manifest = manifest
        self.programs = programs
        self.call_order = call_order
        self.calls = len(call_order)
        self.latencies_ns = np.array([program.record.latency_ns for program in programs], dtype=np.int64)
        self.time_ns = sum(program.total_ns for program in programs)
        self.time_s = self.time_ns / NS_PER_S
        self.device_ns = sum(program.calls * program.record.device_ns for program in programs)
        self.device_time_s = self.device_ns / NS_PER_S
        self.launch_s = sum(program.calls * program.record.launch_ns for program in programs) / NS_PER_S
        self.copies_s = sum(program.calls * _copy_ns(program.record) for program in programs) / NS_PER_S
        self.knows_host = all(program.record.knows_host for program in programs)
        self.module_names = [module_of(program.record, manifest) for program in programs]
        """This names the module of each program."""

    @property
    def main(self) -> ProgramTables:
        """The main program is the one with the most time over all its calls."""
        if not self.programs:
            raise InputError("Nothing was recorded. Call a model, or a compiled model, inside the profile.")
        return max(self.programs, key=lambda program: program.total_ns)

    @cached_property
    def fullest(self) -> ProgramTables:
        """The cores have the least memory to spare while this program runs."""
        return max(self.programs, key=lambda program: program.memory_share)

    @property
    def peak_memory_bytes(self) -> int | None:
        """A core that holds every module, as a target and its draft are held, needs the largest program of each."""
        if self.manifest.origin == "measured" or self.manifest.diffusion:
            return self.fullest.summary.peak_memory_bytes  # A pipeline's peaks hold its other programs' weights.
        return sum(max(map(_unshared_bytes, module.programs)) for module in self.modules)

    @cached_property
    def modules(self) -> list[ModuleCalls]:
        """The module with the most time comes first."""
        programs_by_module: dict[str, list[ProgramTables]] = {}
        for name, program in zip(self.module_names, self.programs, strict=True):
            programs_by_module.setdefault(name, []).append(program)
        modules = [ModuleCalls(name, programs) for name, programs in programs_by_module.items()]
        return sorted(modules, key=lambda module: -module.time_s)

    def share_of(self, time_s: float) -> float:
        return time_s / self.time_s if self.time_s else 0

    @property
    def error_band(self) -> float | None:
        return mean_error_band(self.programs)

    @property
    def unvalidated_share(self) -> float:
        """Programs without an error band take this share of the time."""
        return self.share_of(sum(program.total_s for program in self.programs if program.record.error_band is None))

    @property
    def replicas(self) -> int:
        """This many jobs run at once, each on a replica of its own."""
        records = [program.record for program in self.programs]
        return min(1 if record.replicas_share_job else record.replicas for record in records)

    @property
    def usd(self) -> float | None:
        """This is the rent for the time of one job, shared among the replicas."""
        costs = [usd_for(program.record.hardware, program.total_s) for program in self.programs]
        if self.manifest.origin == "measured" or None in costs:
            return None
        return sum(cost or 0 for cost in costs) / self.replicas

    @property
    def usd_per_thousand(self) -> float | None:
        return None if self.usd is None else 1000 * self.usd

    @property
    def _compiled(self) -> list[ProgramTables]:
        """Neuron compiles a program for each shape. Other devices take any shape as it comes."""
        if self.manifest.origin == "measured":
            return []
        return [program for program in self.programs if program.record.hardware.core_kind == "neuron"]

    @property
    def compilations(self) -> int | None:
        return count_shapes(self._compiled) or None

    @cached_property
    def bucketings(self) -> list[Bucketing]:
        """`generate` pads to buckets itself, so it gets no recommendation."""
        return [] if self.manifest.generation else recommend_buckets(self._compiled)

    @property
    def bucketed_compilations(self) -> int:
        """This many compilations are left with the recommended buckets."""
        saved = sum(len(found.programs) - len(found.recommended.buckets) for found in self.bucketings)
        return count_shapes(self._compiled) - saved

    @property
    def padding_s(self) -> float:
        """The recommended buckets add this much to the job."""
        return sum(found.recommended.padding_s for found in self.bucketings)

    @cached_property
    def loops(self) -> list[LoopFigures]:
        """There is an entry for each module that plain code generated with, and the one with most steps is first."""
        return self._loops_with(self.latencies_ns)

    def _loops_with(self, latencies_ns: np.ndarray) -> list[LoopFigures]:
        records = [program.record for program in self.programs]
        return loop_figures(self.manifest.loops, records, self.module_names, latencies_ns, self.call_order)

    @property
    def token_times_s(self) -> tuple[float | None, float | None]:
        """These are the times to the first token and for each later one, if the job generates."""
        generated = self.manifest.generation or next(iter(self.loops), None)
        return (generated.ttft_s, generated.tpot_s) if generated else (None, None)

    def token_times_with(self, latencies_ns: np.ndarray) -> tuple[float | None, float | None]:
        """Return what `token_times_s` would be if the programs had these latencies."""
        generation = self.manifest.generation
        if generation is None:
            loops = self._loops_with(latencies_ns)
            return (loops[0].ttft_s, loops[0].tpot_s) if loops else (None, None)
        totals_s = latencies_ns * [program.calls for program in self.programs] / NS_PER_S
        is_prefill = np.array([phase_of(program.record) == "prefill" for program in self.programs])
        later_tokens = generation.new_tokens - 1
        tpot_s = float(totals_s[~is_prefill].sum()) / later_tokens if later_tokens else None
        return float(totals_s[is_prefill].sum()), tpot_s

    @cached_property
    def executions(self) -> pd.DataFrame:
        """The table lists every call, one after another on the emulated clock."""
        records = [program.record for program in self.programs]
        names = np.array([record.name for record in records], dtype=object)[self.call_order]
        latency_ns = self.latencies_ns[self.call_order]
        device_ns = np.array([record.device_ns for record in records])[self.call_order]
        return pd.DataFrame(
            {
                "program": names,
                "start_s": (np.cumsum(latency_ns) - latency_ns) / NS_PER_S,
                "latency_s": np.where(self.knows_host, latency_ns / NS_PER_S, np.nan),
                "device_time_s": device_ns / NS_PER_S,
            }
        )


def _unshared_bytes(program: ProgramTables) -> int:
    """Return a program's peak memory without the weights that a larger module holds too."""
    form = program.record.form
    if form is None or program.record.stages > 1:  # In a pipeline, that module may have them on another stage.
        return program.peak.size_bytes
    return program.peak.size_bytes - round(form.shared_weights * program.peak.bytes_by_kind.get("weights", 0))


def _copy_ns(record: ProgramRecord) -> int:
    return record.input_copy_ns + record.output_copy_ns
