"""The records in which figures are handed to the views."""

from collections.abc import Callable
from typing import NamedTuple

from neuronscope.profiler.analysis.comparisons import Comparison, Direction
from neuronscope.traces.units import format_share

Formatter = Callable[[float | None], str]


class Figure(NamedTuple):
    name: str
    value: str
    remark: str = ""


class ComparedFigure(NamedTuple):
    name: str
    before: str
    after: str
    change: str
    """The change is empty where the two values cannot be compared."""
    direction: Direction


def compared_figure(name: str, comparison: Comparison, format_value: Formatter) -> ComparedFigure:
    return ComparedFigure(
        name=name,
        before=format_value(comparison.before),
        after=format_value(comparison.after),
        change=describe_ratio(comparison.ratio),
        direction=comparison.direction,
    )


def describe_ratio(ratio: float | None) -> str:
    """Describe a large ratio as a factor, such as "3.5×", and any other as a change, such as "-20%"."""
    if ratio is None:
        return ""
    if ratio >= 100:
        return f"{ratio:,.0f}×"
    if ratio >= 2:
        return f"{ratio:.3g}×"
    if abs(ratio - 1) < 0.0005:
        return "same"
    sign = "+" if ratio > 1 else "-"
    return sign + format_share(abs(ratio - 1))
