"""What `debug` found, in words and in the terminal."""

import math
from bisect import bisect_left
from typing import Any

from neuronscope.profiler.analysis.tables import ProgramTables
from neuronscope.traces.debugging import Debugging, OutputError, Site
from neuronscope.traces.units import format_seconds, format_share, format_value, plural
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording import summary as wording

TOP_ROWS = 8
DRIFT_LEGEND = (
    "Errors are relative to FP32. Own is what the operator adds, with the rounding of its weights; inherited is what "
    "its operands bring. Share is its estimated part of the outputs' error."
)


def place(site: Site) -> str:
    return f"{labels.short_op(site.op)} in {site.module}" if site.module else labels.short_op(site.op)


def verdict(found: Debugging) -> str:
    if found.error is None:
        return "No value was checked."
    if cause := found.cause:
        culprit = f"a bad {cause.kind}, first read by " * (cause.kind in ("weight", "input"))
        return f"The outputs hold {'NaN' if found.symptom else 'Inf'}. The cause is {culprit}{place(cause)}."
    if not found.drift:
        return "The outputs are finite, and nothing is rounded below FP32."
    size = f"The outputs are finite, and {format_value(found.error.relative_error)} from FP32 in relative error"
    if found.tolerance is None:
        return f"{size}."
    return f"{size}: {'within' if found.passed else 'over'} the tolerance of {found.tolerance:g}."


def sites(found: Debugging) -> list[tuple[str, Site]]:
    """Each under its role, and each once."""
    roles = {
        "Cause": found.cause,
        "Symptom": found.symptom,
        "First Inf, harmless" if found.is_first_inf_harmless else "First Inf": found.first_inf,
        "First NaN, elsewhere" if found.cause else "First NaN, harmless": found.first_nan,
    }
    distinct: dict[int, tuple[str, Site]] = {}
    for role, site in roles.items():
        if site:
            distinct.setdefault(site.position, (role, site))
    return list(distinct.values())


def operand_rows(site: Site) -> list[tuple[str, str, str, str]]:
    """Name, type and shape, range, and faults."""
    rows = []
    for item in (*site.inputs[:TOP_ROWS], site.output):
        span = "nothing finite" if item.low is None else f"{format_value(item.low)} to {format_value(item.high)}"
        rows.append((item.name, f"{item.dtype}{list(item.shape)}", span, ", ".join(item.faults)))
    return rows


def drift_rows(found: Debugging, limit: int) -> list[dict[str, str]]:
    """Overflows first, then by their part in the outputs' error."""
    worst = sorted(found.drift, key=lambda row: (-row.overflow_share, -row.output_share, -(row.own_error or 0)))
    return [
        {
            "Operator": labels.short_op(row.op),
            "Module": row.module or "(top level)",
            "Own": format_value(row.own_error),
            "Inherited": format_value(row.inherited_error),
            "Share": "-" if found.cause else format_share(row.output_share),
            "Overflowed": format_share(row.overflow_share) if row.overflow_share else "-",
            "Flushed": format_share(row.flushed_share) if row.flushed_share else "-",
        }
        for row in worst[:limit]
    ]


def trial_rows(found: Debugging, latency_s: float) -> list[tuple[str, str, str, str]]:
    """What is spared, the error, the latency, and the options to add."""

    def error_text(error: OutputError | None) -> str:
        if error is None or error.relative_error is None:
            return "NaN or Inf"
        return format_value(error.relative_error) + " (passes)" * (found.tolerance is not None and found.accepts(error))

    rows = [("nothing", error_text(found.error), format_seconds(latency_s), "")]
    for trial in found.keep_trials:
        latency = f"{format_seconds(trial.latency_s)} ({wording.describe_ratio(trial.latency_s / latency_s)})"
        rows.append((plural(len(trial.modules), "module"), error_text(trial.error), latency, trial.change))
    return rows


def describe_support(program: ProgramTables) -> str:
    support = program.support
    if support.unsupported.empty:
        return f"Every one of the {plural(support.total, 'operator')} runs on the device (100%)."
    host_s = support.unsupported["time_s"].sum()
    return (
        f"{sum(support.supported.values()):,} of {plural(support.total, 'operator')} run on the device "
        f"({math.floor(support.share * 1000) / 10:g}%). Falling back to the host takes {format_seconds(host_s)}, or "
        f"{format_share(host_s / program.whole_s)} of the latency."
    )


def chart_data(found: Debugging) -> dict[str, Any]:
    names = ("op", "module", "own_error", "error", "overflow_share")
    marks = [(role.partition(",")[0], site.position) for role, site in sites(found)]
    positions = [row.position for row in found.drift]
    return {name: [getattr(row, name) for row in found.drift] for name in names} | {
        "marks": [{"label": role, "depth": bisect_left(positions, position)} for role, position in marks]
    }
