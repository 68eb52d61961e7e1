"""A figure before and after a change: a finding's options, lower precision, or another run."""

from typing import Literal, NamedTuple

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import Finding, Precision

Direction = Literal["better", "worse", "neither"]

_LEAST_CHANGE = 0.001
"""A finding's figure counts as unchanged if it moves by a smaller share than this."""


class Comparison(NamedTuple):
    before: float | None
    after: float | None
    ratio: float | None = None
    """The ratio is `after` over `before`. It is None where the two cannot be compared."""
    direction: Direction = "neither"


def compare(before: float | None, after: float | None, *, prefer: Literal["lower", "higher"] | None) -> Comparison:
    """Compare two values of a figure. `prefer` says which way is better, if either is."""
    if not before or after is None:
        return Comparison(before, after)
    ratio = after / before
    if prefer is None or after == before:
        return Comparison(before, after, ratio)
    is_better = after < before if prefer == "lower" else after > before
    return Comparison(before, after, ratio, "better" if is_better else "worse")


class FindingOutcome(NamedTuple):
    """A program as it is, against the same program with a finding's change."""

    latency_s: Comparison
    throughput_per_s: Comparison


def finding_outcome(finding: Finding, program: ProgramTables) -> FindingOutcome:
    """Compare a program with the figures that a finding's change gave. Without a change, they are unknown."""
    return FindingOutcome(
        latency_s=_compare_finding(program.whole_s, finding.latency_s, prefer="lower"),
        throughput_per_s=_compare_finding(program.summary.throughput_per_s, finding.throughput_per_s, prefer="higher"),
    )


def _compare_finding(before: float | None, after: float | None, *, prefer: Literal["lower", "higher"]) -> Comparison:
    comparison = compare(before, after, prefer=prefer)
    if comparison.ratio is not None and abs(comparison.ratio - 1) < _LEAST_CHANGE:
        return comparison._replace(direction="neither")
    return comparison


def findings_in_reading_order(program: ProgramTables) -> list[Finding]:
    """Put the findings on the largest activity first. Otherwise they keep their order, which is by gain."""
    findings = program.record.findings or ()
    if any(finding.job for finding in findings):  # The largest activity of one program says little about a job.
        return list(findings)
    return sorted(findings, key=lambda finding: finding.activity != program.largest_activity.value)


class PrecisionSavings(NamedTuple):
    """A program at full precision, against the same program as it was quantized or cast."""

    latency_s: Comparison
    weight_bytes: Comparison
    peak_memory_bytes: Comparison


def precision_savings(precision: Precision, program: ProgramTables) -> PrecisionSavings:
    summary = program.summary
    return PrecisionSavings(
        latency_s=compare(precision.full_latency_s, program.whole_s, prefer="lower"),
        weight_bytes=compare(precision.full_weight_bytes, summary.weight_bytes or 0, prefer="lower"),
        peak_memory_bytes=compare(precision.full_peak_memory_bytes, summary.peak_memory_bytes or 0, prefer="lower"),
    )
