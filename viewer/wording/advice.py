"""What a finding's change would give, in words."""

from neuronscope.profiler.analysis.comparisons import finding_outcome
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import Finding
from neuronscope.traces.units import format_number, format_seconds
from neuronscope.viewer.wording.figures import ComparedFigure, compared_figure


def describe_target(program: ProgramTables) -> str | None:
    """Say whether the run meets the user's latency target, if there is one."""
    record = program.record
    if record.max_latency_s is None:
        return None
    outcome = "meets" if record.meets_target else "misses"
    return f"It {outcome} the target of {format_seconds(record.max_latency_s)}."


def figure_rows(finding: Finding, program: ProgramTables) -> list[ComparedFigure]:
    """Return the latency and the throughput, without and with a finding's change."""

    def format_throughput(per_s: float | None) -> str:
        return f"{format_number(per_s)} {program.summary.throughput_unit}/s"

    outcome = finding_outcome(finding, program)
    return [
        compared_figure("Latency", outcome.latency_s, format_seconds),
        compared_figure("Throughput", outcome.throughput_per_s, format_throughput),
    ]
