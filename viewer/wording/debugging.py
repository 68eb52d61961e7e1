"""What `debug` found, in words."""

import math
from typing import NamedTuple

from neuronscope.profiler.analysis.comparisons import compare
from neuronscope.profiler.analysis.debugging import Role, best_trial, sites_by_role, worst_drift
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.debugging import Debugging, Operand, OutputError, Site
from neuronscope.traces.units import format_seconds, format_share, format_value, plural
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording.figures import describe_ratio

MAX_OPERANDS = 8
DRIFT_LEGEND = (
    "Errors are relative to FP32. Own is what the operator adds, with the rounding of its weights; inherited is what "
    "its operands bring. Share is its estimated part of the outputs' error."
)
ROLE_NAMES: dict[Role, str] = {
    "cause": "Cause",
    "symptom": "Symptom",
    "first inf": "First Inf",
    "first nan": "First NaN",
}


class SiteRow(NamedTuple):
    role: Role
    title: str
    site: Site


class OperandRow(NamedTuple):
    name: str
    dtype_and_shape: str
    value_range: str
    faults: str


class TrialRow(NamedTuple):
    spared: str
    error: str
    latency: str
    change: str
    """These options repeat the trial."""


class Conclusion(NamedTuple):
    text: str
    change: str
    """These options complete the sentence."""


def verdict(found: Debugging) -> str:
    if found.error is None:
        return "No value was checked."
    if found.cause:
        fault = "NaN" if found.symptom else "Inf"
        return f"The outputs hold {fault}. The cause is {_describe_cause(found.cause)}."
    if not found.drift:
        return "The outputs are finite, and nothing is rounded below FP32."
    size = f"The outputs are finite, and {format_value(found.error.relative_error)} from FP32 in relative error"
    if found.tolerance is None:
        return f"{size}."
    return f"{size}: {'within' if found.passed else 'over'} the tolerance of {found.tolerance:g}."


def _describe_cause(cause: Site) -> str:
    if cause.kind in ("weight", "input"):
        return f"a bad {cause.kind}, first read by {describe_site(cause)}"
    return describe_site(cause)


def describe_site(site: Site) -> str:
    op = labels.short_op(site.op)
    return f"{op} in {site.module}" if site.module else op


def site_rows(found: Debugging) -> list[SiteRow]:
    return [SiteRow(role, _describe_role(role, found), site) for role, site in sites_by_role(found).items()]


def _describe_role(role: Role, found: Debugging) -> str:
    name = ROLE_NAMES[role]
    if role == "first inf" and found.is_first_inf_harmless:
        return f"{name}, harmless"
    if role == "first nan":
        return f"{name}, elsewhere" if found.cause else f"{name}, harmless"
    return name


def operand_rows(site: Site) -> list[OperandRow]:
    """Return a row for each of a site's first few inputs, and one for its output."""
    return [_operand_row(operand) for operand in (*site.inputs[:MAX_OPERANDS], site.output)]


def _operand_row(operand: Operand) -> OperandRow:
    value_range = "nothing finite"
    if operand.low is not None:
        value_range = f"{format_value(operand.low)} to {format_value(operand.high)}"
    return OperandRow(operand.name, f"{operand.dtype}{list(operand.shape)}", value_range, ", ".join(operand.faults))


def drift_rows(found: Debugging, limit: int) -> list[dict[str, str]]:
    """Return the operators where the error begins, worst first. Each row holds its cells by their headers."""
    return [
        {
            "Operator": labels.short_op(row.op),
            "Module": labels.describe_module(row.module),
            "Own": format_value(row.own_error),
            "Inherited": format_value(row.inherited_error),
            "Share": "-" if found.cause else format_share(row.output_share),
            "Overflowed": format_share(row.overflow_share) if row.overflow_share else "-",
            "Flushed": format_share(row.flushed_share) if row.flushed_share else "-",
        }
        for row in worst_drift(found.drift, limit)
    ]


def trial_rows(found: Debugging, program: ProgramTables) -> list[TrialRow]:
    """Return a row for the program as it is, and one for each trial of `--keep`."""
    rows = [TrialRow("nothing", _describe_error(found.error, found), format_seconds(program.whole_s), change="")]
    for trial in found.keep_trials:
        latency = compare(program.whole_s, trial.latency_s, prefer="lower")
        row = TrialRow(
            spared=plural(len(trial.modules), "module"),
            error=_describe_error(trial.error, found),
            latency=f"{format_seconds(latency.after)} ({describe_ratio(latency.ratio)})",
            change=trial.change,
        )
        rows.append(row)
    return rows


def conclude_trials(found: Debugging) -> Conclusion:
    """Say which trial of `--keep` to follow. There must be at least one."""
    best = best_trial(found)
    if best is None:
        return Conclusion("It is not enough to add", found.keep_trials[-1].change)
    return Conclusion("For the least error, add", best.change)


def _describe_error(error: OutputError | None, found: Debugging) -> str:
    if error is None or error.relative_error is None:
        return "NaN or Inf"
    size = format_value(error.relative_error)
    if found.tolerance is not None and found.accepts(error):
        return f"{size} (passes)"
    return size


def describe_refusal(reason: str, code: str | None) -> str:
    return f"{reason} ({code})" if code else reason


def describe_support(program: ProgramTables) -> str:
    support = program.support
    operators = plural(support.total, "operator")
    if support.unsupported.empty:
        return f"Every one of the {operators} runs on the device (100%)."
    # The percentage is rounded down, so that a program with any fallback never shows 100%.
    percent = math.floor(support.share * 1000) / 10
    host_share = program.share_of_whole(support.host_s)
    return (
        f"{support.supported_count:,} of {operators} run on the device ({percent:g}%). "
        f"Falling back to the host takes {format_seconds(support.host_s)}, "
        f"or {format_share(host_share)} of the latency."
    )
