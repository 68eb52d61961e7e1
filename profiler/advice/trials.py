"""Compile and emulate each suggested change, so that a finding states what it really gives."""

from functools import cache, cached_property
from math import floor
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.profiler.advice.diagnoses import DIAGNOSES
from neuronscope.profiler.advice.diagnoses.largest import largest_activity
from neuronscope.profiler.advice.subject import Change, Diagnosis, Subject
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.training import global_batch, is_training
from neuronscope.profiler.running.estimate import compile_program, record_of
from neuronscope.profiler.running.least_change import Recapture
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.compiler.quantize import shipped_formats
from neuronscope.runtime.compiler.shard.experts import common_experts
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import DoesNotFitError, NeuronscopeError
from neuronscope.traces.schema import Finding, ProgramRecord, Trace
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.units import NS_PER_S, format_seconds

LEAST_GAIN = 1.02
"""A change must improve latency or throughput by this factor to count as a gain."""
LEAST_TRADED_GAIN = 1.05
"""A change that improves one of the two at the cost of the other must gain this much."""
_MAX_BATCH_RETRIES = 3


class Trials:
    """A program that can be compiled and emulated again with a change."""

    def __init__(self, graph: Graph, program: Program, recapture: Recapture | None) -> None:
        self._graph = graph
        self._program = program
        self.batch = graph.workload.batch
        self.microbatches = program.options.microbatches
        self._recapture = cache(recapture) if recapture else None

    def can_try(self, change: Change) -> bool:
        """A change to the batch or its microbatches can only be tried if the model can be captured again."""
        changes_shapes = "batch" in change or "microbatches" in change
        return self._recapture is not None or not changes_shapes

    def emulate(self, change: Change) -> ProgramRecord:
        return record_of(self.compile(change))

    def compile(self, change: Change) -> Program:
        """Return the changed program. Raise `DoesNotFitError` if it is too large for the device."""
        changed_options = {name: value for name, value in change.items() if name != "batch"}
        options = parse_options(changed_options, self._program.options)
        graph = self._graph
        batch = change.get("batch", graph.workload.batch)
        if self._recapture and (batch != graph.workload.batch or options.microbatches != graph.microbatches):
            graph = self._recapture(batch, options.microbatches)
        if change.keys() == {"dp"} and graph.workload.phase != "train":  # Replicas run the same program.
            program = replace(self._program, options=options)
        else:
            program = compile_program(graph, options)
            if self._program.resident_bytes:  # Other programs' weights are taken not to shrink with the change.
                program = replace(program, resident_bytes=(max(self._program.resident_bytes),) * options.pp)
        if not program.fits:
            raise DoesNotFitError
        return program


class Gains(NamedTuple):
    """A change makes the latency this many times shorter, and the throughput this many times higher."""

    latency: float
    throughput: float


def _within_target(change: Change, baseline: ProgramRecord, trials: Trials) -> tuple[Change, ProgramRecord]:
    """Emulate a change. If it is a batch that misses the latency target, look for a smaller one that meets it."""
    tried = trials.emulate(change)
    target_s = baseline.max_latency_s
    if target_s is None or "batch" not in change:
        return change, tried
    own_batch, microbatches = trials.batch, trials.microbatches
    for _ in range(_MAX_BATCH_RETRIES):
        if tried.latency_ns / NS_PER_S <= target_s or tried.latency_ns == baseline.latency_ns:
            break
        # The latency is taken to lie on the line through the run and the last trial.
        samples_per_ns = (change["batch"] - own_batch) / (tried.latency_ns - baseline.latency_ns)
        batch = floor(own_batch + samples_per_ns * (target_s * NS_PER_S - baseline.latency_ns))
        batch = max(batch // microbatches, 1) * microbatches
        if batch == own_batch or batch >= change["batch"]:
            break
        change = change | {"batch": batch}
        tried = trials.emulate(change)
    return change, tried


def untried_finding(diagnosis: Diagnosis) -> Finding:
    activity = diagnosis.activity.value if diagnosis.activity else None
    return Finding(title=diagnosis.title, evidence=diagnosis.evidence, activity=activity)


def _try_diagnosis(diagnosis: Diagnosis, baseline: ProgramRecord, trials: Trials) -> Finding | None:
    """Return the finding with what its change gives, or None if the diagnosis turns out not to be worth telling."""
    untried = untried_finding(diagnosis)
    if diagnosis.change is None or not trials.can_try(diagnosis.change):
        return untried
    try:
        change, tried = _within_target(diagnosis.change, baseline, trials)
    except DoesNotFitError:
        return replace(untried, caveat=f"{as_flags(diagnosis.change)} was tried, and does not fit in memory.")
    except NeuronscopeError:
        return untried

    flags = as_flags(change)
    gains = Gains(
        latency=baseline.latency_ns / tried.latency_ns,
        throughput=(tried.throughput_per_s or 0) / (baseline.throughput_per_s or 1),
    )
    finding = judged(diagnosis, flags, gains, tried)
    if finding is None or finding.latency_s is None:
        return finding
    if baseline.max_latency_s is not None and finding.latency_s > baseline.max_latency_s:
        if gains.latency < LEAST_GAIN:
            return None
        latency = format_seconds(finding.latency_s)
        return replace(untried, caveat=f"{flags} was tried, and at {latency} still misses the target.")
    if is_training(tried) and global_batch(tried) != global_batch(baseline):
        batches = f"from {global_batch(baseline):,} to {global_batch(tried):,}"
        return replace(finding, caveat=f"The global batch goes {batches}, which can change how the model learns.")
    if change != diagnosis.change and baseline.meets_target:
        return replace(finding, caveat=f"The target limits the batch. {finding.caveat or ''}".strip())
    return finding


def judged(diagnosis: Diagnosis, flags: str, gains: Gains, tried: ProgramRecord) -> Finding | None:
    """Return the finding of a change that was tried. It recommends the change only if that gains enough."""
    untried = untried_finding(diagnosis)
    deciding_gain = gains.throughput if diagnosis.must_raise_throughput else max(gains)
    is_trade = min(gains) < 1 / LEAST_GAIN
    if deciding_gain < (LEAST_TRADED_GAIN if is_trade else LEAST_GAIN):
        if diagnosis.reported_without_gain:
            gain = "nothing" if deciding_gain < LEAST_GAIN else "too little for its cost"
            return replace(untried, caveat=f"{flags} was tried, and gains {gain}.")
        return None
    return replace(
        untried,
        change=flags,
        latency_s=tried.latency_ns / NS_PER_S,
        throughput_per_s=tried.throughput_per_s,
        gain=max(gains),
        caveat=_caveat(diagnosis, gains),
    )


def _caveat(diagnosis: Diagnosis, gains: Gains) -> str | None:
    sentences = []
    if gains.latency < 1 / LEAST_GAIN:
        sentences.append("It trades latency for throughput.")
    if gains.throughput < 1 / LEAST_GAIN:
        sentences.append("It trades throughput for latency.")
    if diagnosis.costs_accuracy:
        sentences.append("It may cost accuracy.")
    return " ".join(sentences) or None


def subject_of(graph: Graph, program: Program, tables: ProgramTables) -> Subject:
    return Subject(
        tables,
        program.options,
        graph.workload,
        program.device,
        frozenset(shipped_formats(graph)),
        graph.cache_format,
        experts=common_experts(program.graph),
    )


def with_findings(graph: Graph, program: Program, trace: Trace, recapture: Recapture | None = None) -> Trace:
    """Return the trace with its findings, ranked by gain. Those without a change that helps come last.

    At least one speaks to the largest activity. No change exceeds the record's latency target, if it has one.
    """
    tables = ProgramTables(trace, 0, 1)
    if not tables.record.latency_ns:
        return trace.with_program(findings=())
    subject = subject_of(graph, program, tables)
    diagnoses = [diagnosis for diagnose in DIAGNOSES for diagnosis in diagnose(subject)]
    trials = Trials(graph, program, recapture)
    tried = (_try_diagnosis(diagnosis, tables.record, trials) for diagnosis in diagnoses)
    findings = [finding for finding in tried if finding is not None]
    if all(finding.activity != tables.largest_activity.value for finding in findings):
        diagnosis = largest_activity(subject)
        findings.append(_try_diagnosis(diagnosis, tables.record, trials) or untried_finding(diagnosis))
    findings.sort(key=lambda finding: -(finding.gain or 0))
    return trace.with_program(findings=tuple(findings))


class Advised:
    """An emulated program whose findings are worked out when first asked for."""

    def __init__(self, graph: Graph, program: Program, trace: Trace) -> None:
        self.graph = graph
        self.program = program
        self.trace = trace

    @property
    def record(self) -> ProgramRecord:
        return self.trace.manifest.programs[0]

    @cached_property
    def advised_trace(self) -> Trace:
        return with_findings(self.graph, self.program, self.trace)
