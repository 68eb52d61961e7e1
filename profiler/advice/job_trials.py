"""Advise on a job. The programs with the most time suggest changes, and each is tried on the whole job.

A change is an option of the command, so it reaches every program: it may speed up a draft and slow down its target.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from neuronscope.profiler.advice.diagnoses import DIAGNOSES
from neuronscope.profiler.advice.diagnoses.largest import largest_activity
from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Change, Diagnosis
from neuronscope.profiler.advice.trials import Advised, Gains, Trials, judged, subject_of, untried_finding
from neuronscope.profiler.analysis.buckets import family_of
from neuronscope.profiler.analysis.job import Job, ModuleCalls, phase_of
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.running.estimate import record_of
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.compiler.sampling import has_logits
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import DoesNotFitError, NeuronscopeError
from neuronscope.traces.jobs import JobOutcome
from neuronscope.traces.schema import Finding, ProgramRecord, Trace
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.units import NS_PER_S

MOST_TRIED_PROGRAMS = 12
"""In a job with more programs than this, only a few shapes of each module are compiled again."""
_TRIED_SHAPES = 3
_MOST_DIAGNOSED_MODULES = 3
_CALL_NAMES = {"forward": "call", "prefill": "prefill", "decode": "step", "train": "training step"}


def job_findings(trace: Trace, emulated: Sequence[Advised]) -> Trace:
    """Return the trace with findings, which its main program holds. `emulated` has each of its programs, in order."""
    job = Analysis(trace).job
    main = job.programs.index(job.main)
    if len(emulated) == 1:
        findings = emulated[0].advised_trace.manifest.programs[0].findings
    else:
        findings = tuple(_findings(job, emulated)) if job.time_ns else ()
    records = list(trace.manifest.programs)
    records[main] = replace(records[main], findings=findings)
    return Trace(replace(trace.manifest, programs=tuple(records)), trace.tables)


def _findings(job: Job, emulated: Sequence[Advised]) -> list[Finding]:
    """Rank the findings by gain. A change or a title that several modules suggest is told once."""
    trials = _JobTrials(job, emulated)
    findings = []
    told: set[str] = set()
    parts = _diagnosed_parts(job)
    for part in parts:
        program = part.heaviest
        source = emulated[job.programs.index(program)]
        subject = subject_of(source.graph, source.program, program)
        own = []
        for diagnosis in (diagnosis for diagnose in DIAGNOSES for diagnosis in diagnose(subject)):
            topic = trials.topic_of(diagnosis)
            if topic not in told:
                told.add(topic)
                own.append(trials.finding_for(diagnosis))
        activities = {finding.activity for finding in own if finding}
        if part is parts[0] and program.largest_activity.value not in activities:
            diagnosis = largest_activity(subject)
            own.append(trials.finding_for(diagnosis) or untried_finding(diagnosis))
        call = _CALL_NAMES[phase_of(program.record)]
        findings += [replace(item, evidence=f"In one {call} of {part.name}: {item.evidence}") for item in own if item]
    return sorted(findings, key=lambda finding: -(finding.gain or 0))


def _diagnosed_parts(job: Job) -> list[ModuleCalls]:
    """Return the module and phase with the most time, and then the others with a notable share of it.

    The first need not hold the main program, since each step of a loop may be a program of its own.
    """
    parts = [part for module in job.modules for part in module.by_phase]
    first, *others = sorted(parts, key=lambda part: -part.time_s)
    notable = [part for part in others if job.share_of(part.time_s) >= NOTABLE_SHARE]
    return [first, *notable][:_MOST_DIAGNOSED_MODULES]


class _Tried(NamedTuple):
    main: ProgramRecord
    job: JobOutcome


class _JobTrials:
    """A job whose programs can be compiled and emulated again with a change."""

    def __init__(self, job: Job, emulated: Sequence[Advised]) -> None:
        self._job = job
        self._graphs = [item.graph for item in emulated]
        self._trials = [Trials(item.graph, item.program, None) for item in emulated]
        self._main = job.programs.index(job.main)
        families: dict[object, list[int]] = {}
        for number, program in enumerate(job.programs):
            families.setdefault(family_of(program.record), []).append(number)
        self._families = [sorted(family, key=self._size_of) for family in families.values()]

    def _size_of(self, number: int) -> tuple[int, int]:
        record = self._job.programs[number].record
        return record.model_flops or 0, record.latency_ns

    def topic_of(self, diagnosis: Diagnosis) -> str:
        """Return what a reader takes from a diagnosis: its change, or its title if no change can be tried."""
        change = diagnosis.change
        return as_flags(change) if change and self._can_try(change) else diagnosis.title

    def _can_try(self, change: Change) -> bool:
        """With another number of batches in each step, it would be another job."""
        return "grad_accum" not in change and self._trials[self._main].can_try(change)

    def finding_for(self, diagnosis: Diagnosis) -> Finding | None:
        """Return the finding with what its change gives, or None if it turns out not to be worth telling."""
        untried = untried_finding(diagnosis)
        change = diagnosis.change
        if change is None or not self._can_try(change):
            return untried
        flags = as_flags(change)
        try:
            main, outcome = self._try(change)
        except DoesNotFitError:
            return replace(untried, caveat=f"{flags} was tried, and the job does not fit in memory.")
        except NeuronscopeError as error:
            return replace(untried, caveat=f"{flags} was tried, and does not suit the whole job: {error}")
        speed_up = self._job.time_s / outcome.time_s
        gains = Gains(latency=speed_up, throughput=speed_up * outcome.replicas / self._job.replicas)
        finding = judged(diagnosis, flags, gains, main)
        return replace(finding, job=outcome) if finding and finding.change else finding

    def _try(self, change: Change) -> _Tried:
        job = self._job
        programs = {number: self._compile(number, change) for number in self._numbers_to_try()}
        if job.manifest.generation:
            self._check_fit_together(programs)
        records = {number: record_of(program) for number, program in programs.items()}
        latencies_ns = job.latencies_ns.astype(float)
        for family in self._families:
            places = [place for place, number in enumerate(family) if number in records]
            ratios = [records[family[place]].latency_ns / max(latencies_ns[family[place]], 1) for place in places]
            latencies_ns[family] *= np.interp(range(len(family)), places, ratios)
        latencies_ns = latencies_ns.round()
        ttft_s, tpot_s = job.token_times_with(latencies_ns)
        needs_all_replicas = any(program.record.replicas_share_job for program in job.programs)
        outcome = JobOutcome(
            time_s=float(latencies_ns[job.call_order].sum()) / NS_PER_S,
            replicas=1 if needs_all_replicas else min(record.replicas for record in records.values()),
            ttft_s=ttft_s,
            tpot_s=tpot_s,
            is_exact=len(records) == len(job.programs) or bool((latencies_ns == job.latencies_ns).all()),
        )
        return _Tried(records[self._main], outcome)

    def _compile(self, number: int, change: Change) -> Program:
        """A script's forward calls ignore the options for its training steps, and an encoder ignores --sampling."""
        record = self._job.programs[number].record
        assert record.options is not None  # Only a measurement lacks them.
        if phase_of(record) != "train":
            changed = parse_options(change, record.options)
            taken = changed.without_training
            change = {name: value for name, value in change.items() if getattr(taken, name) == getattr(changed, name)}
        if not has_logits(self._graphs[number]):
            change = {name: value for name, value in change.items() if name != "sampling"}
        return self._trials[number].compile(change)

    def _check_fit_together(self, programs: dict[int, Program]) -> None:
        """A draft shares its target's cores, so their memory must hold the largest program of each."""
        largest_bytes: dict[str, int] = {}
        for number, program in programs.items():
            module = self._job.module_names[number]
            largest_bytes[module] = max(largest_bytes.get(module, 0), program.peak_memory_bytes)
        if sum(largest_bytes.values()) > programs[self._main].memory_capacity_bytes:
            raise DoesNotFitError

    def _numbers_to_try(self) -> list[int]:
        if len(self._trials) <= MOST_TRIED_PROGRAMS:
            return list(range(len(self._trials)))
        numbers = {self._main}
        for family in self._families:
            numbers.update(family[place] for place in np.linspace(0, len(family) - 1, _TRIED_SHAPES, dtype=int))
        return sorted(numbers)
