"""A figure before and after a change: a finding's options, lower precision, or another run."""

from typing import Literal, NamedTuple

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import Finding, Precision

Direction = Literal["better", "worse", "neither"]

# A finding's figure counts as unchanged while its gain lies between these.
_LEAST_GAIN = 1.001
_LEAST_LOSS = 0.999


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
    """Compare a program with the figures that a finding's change gave. The finding must have a change."""
    latency_s = finding.latency_s or 0
    latency_ratio = latency_s / program.whole_s
    old_throughput = program.summary.throughput_per_s
    new_throughput = finding.throughput_per_s or 0
    throughput_ratio = new_throughput / (old_throughput or 1)
    return FindingOutcome(
        latency_s=Comparison(program.whole_s, latency_s, latency_ratio, _direction_of(1 / latency_ratio)),
        throughput_per_s=Comparison(old_throughput, new_throughput, throughput_ratio, _direction_of(throughput_ratio)),
    )


def _direction_of(gain: float) -> Direction:
    if gain > _LEAST_GAIN:
        return "better"
    if gain < _LEAST_LOSS:
        return "worse"
    return "neither"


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
