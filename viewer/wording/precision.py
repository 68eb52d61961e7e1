"""What quantizing or casting saves, and what it costs in accuracy, in words."""

from neuronscope.profiler.analysis.comparisons import precision_savings
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.debugging import OutputError
from neuronscope.traces.schema import Precision
from neuronscope.traces.units import format_bytes, format_seconds, format_share
from neuronscope.viewer.wording.figures import ComparedFigure, compared_figure


def figure_rows(precision: Precision, program: ProgramTables) -> list[ComparedFigure]:
    """Return the figures at full precision and in this run. A figure that was zero to begin with is left out."""
    savings = precision_savings(precision, program)
    rows = [
        compared_figure("Latency", savings.latency_s, format_seconds),
        compared_figure("Weights", savings.weight_bytes, format_bytes),
        compared_figure("Memory", savings.peak_memory_bytes, format_bytes),
    ]
    return [row for row in rows if row.change]


def describe_output_error(error: OutputError | None) -> str:
    if error is None:
        return "The outputs' error is unknown: it needs real weights, and the model itself to compare with."
    if error.relative_error is None:
        return "The outputs hold NaN or Inf."
    agreement = "" if error.top1_agreement is None else f", top-1 agreement {format_share(error.top1_agreement)}"
    return f"Outputs: relative error {error.relative_error:.3g}, cosine {error.cosine:.5f}{agreement}."
