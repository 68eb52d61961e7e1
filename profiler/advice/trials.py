"""Compile and emulate each suggested change, so that a finding states what it really gives."""

from functools import cache, cached_property

from msgspec.structs import replace

from neuronscope.profiler.advice.diagnoses import DIAGNOSES
from neuronscope.profiler.advice.subject import Change, Diagnosis, Subject
from neuronscope.profiler.analysis.tables import ProgramTables
from neuronscope.profiler.running.estimate import compile_program, record_of
from neuronscope.profiler.running.loading import Recapture
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import DoesNotFitError, NeuronscopeError
from neuronscope.traces.schema import Finding, ProgramRecord, Trace
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.units import NS_PER_S

LEAST_GAIN = 1.02


class _Trials:
    def __init__(self, graph: Graph, program: Program, recapture: Recapture | None) -> None:
        self._graph, self._program = graph, program
        self._recapture = cache(recapture) if recapture else None

    def can_try(self, change: Change) -> bool:
        return self._recapture is not None or change.keys().isdisjoint(("batch", "microbatches"))

    def run(self, change: Change) -> ProgramRecord:
        options = parse_options(
            {name: value for name, value in change.items() if name != "batch"}, self._program.options
        )
        graph, batch = self._graph, change.get("batch", self._graph.workload.batch)
        if self._recapture and (batch, options.microbatches) != (graph.workload.batch, graph.microbatches):
            graph = self._recapture(batch, options.microbatches)
        if change.keys() == {"dp"} and graph.workload.phase != "train":  # Replicas run the same program.
            program = replace(self._program, options=options)
        else:
            program = compile_program(graph, options)
        if not program.fits:
            raise DoesNotFitError
        return record_of(program)


def _finding(diagnosis: Diagnosis, base: ProgramRecord, trials: _Trials) -> Finding | None:
    untried = Finding(title=diagnosis.title, evidence=diagnosis.evidence)
    if diagnosis.change is None or not trials.can_try(diagnosis.change):
        return untried
    change = as_flags(diagnosis.change)
    try:
        tried = trials.run(diagnosis.change)
    except DoesNotFitError:
        return replace(untried, caveat=f"{change} was tried, and does not fit in memory.")
    except NeuronscopeError:
        return untried
    speed_up, more = base.latency_ns / tried.latency_ns, (tried.throughput_per_s or 0) / (base.throughput_per_s or 1)
    if (more if diagnosis.must_raise_throughput else max(speed_up, more)) < LEAST_GAIN:
        return replace(untried, caveat=f"{change} was tried, and gains nothing.") if diagnosis.stands_alone else None
    caveats = [
        speed_up < 1 / LEAST_GAIN and "It trades latency for throughput.",
        more < 1 / LEAST_GAIN and "It trades throughput for latency.",
        diagnosis.costs_accuracy and "It may cost accuracy.",
    ]
    return replace(
        untried,
        change=change,
        latency_s=tried.latency_ns / NS_PER_S,
        throughput_per_s=tried.throughput_per_s,
        gain=max(speed_up, more),
        caveat=" ".join(caveat for caveat in caveats if isinstance(caveat, str)) or None,
    )


def with_findings(graph: Graph, program: Program, trace: Trace, recapture: Recapture | None = None) -> Trace:
    """Findings are ranked by gain. Those without a change that helps come last."""
    tables = ProgramTables(trace, 0, 1)
    subject, trials = Subject(tables, program.options, graph.workload), _Trials(graph, program, recapture)
    diagnoses = [diagnosis for diagnose in DIAGNOSES if tables.record.latency_ns for diagnosis in diagnose(subject)]
    findings = [finding for diagnosis in diagnoses if (finding := _finding(diagnosis, tables.record, trials))]
    ranked = tuple(sorted(findings, key=lambda finding: -(finding.gain or 0)))
    return trace.with_program(findings=ranked)


class Advised:
    """An emulated program whose findings are worked out when first asked for."""

    def __init__(self, graph: Graph, program: Program, trace: Trace) -> None:
        self.graph, self.program, self.trace = graph, program, trace

    @property
    def record(self) -> ProgramRecord:
        return self.trace.manifest.programs[0]

    @cached_property
    def advised_trace(self) -> Trace:
        return with_findings(self.graph, self.program, self.trace)
