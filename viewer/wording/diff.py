"""The comparison of two programs, in words."""

from neuronscope.profiler.analysis.diff import HOST_ROW, OVERLAP_ROW, Diff
from neuronscope.traces.units import (
    NS_PER_S,
    format_bytes,
    format_flops,
    format_number,
    format_seconds,
    format_share,
    format_usd,
    plural,
)
from neuronscope.viewer.wording.breakdowns import Breakdown, breakdowns
from neuronscope.viewer.wording.figures import ComparedFigure, Formatter, compared_figure
from neuronscope.viewer.wording.labels import LANE_NAMES
from neuronscope.viewer.wording.prices import NOT_COMPARABLE, describe_price

# An emulated cause is a kind of limiter, and must not be taken for the bound of the same name.
_EMULATED_CAUSES = {"compute": "the engines' time", "memory": "waiting for DMA", "overhead": "host and idle time"}
_ROW_MEANINGS = {
    HOST_ROW: "is the launch, and the copies of inputs and outputs",
    OVERLAP_ROW: "takes off the time in which a pipeline's stages work at once",
}


def verdict(diff: Diff) -> str:
    subject = "Latency" if diff.knows_host else "Device time"
    before_ns, after_ns = diff.times_ns
    before = format_seconds(before_ns / NS_PER_S)
    after = format_seconds(after_ns / NS_PER_S)
    if not diff.latency_change:
        return f"{subject} is the same: {after}."

    direction = "higher" if diff.latency_change > 0 else "lower"
    cause = diff.main_cause
    if cause and not diff.has_measurement:
        cause = _EMULATED_CAUSES.get(cause, cause)
    mostly = f", mostly in {cause}" if cause else ""
    sentence = f"{subject} is {format_share(abs(diff.latency_change))} {direction}, {before} to {after}{mostly}."
    before_steps, after_steps = diff.steps
    if before_steps != after_steps:
        sentence += f" They are not alike: A holds {plural(before_steps, 'step')}, and B {after_steps}."
    return sentence


def describe_origins(diff: Diff) -> str:
    first, second = diff.before.origin, diff.after.origin
    return f"both {first}" if first == second else f"{first} against {second}"


def describe_change(change_s: float) -> str:
    """Give a change in time with its sign."""
    size = format_seconds(abs(change_s))
    if change_s > 0:
        return f"+{size}"
    if change_s < 0:
        return f"-{size}"
    return size


def describe_time(time_s: float | None) -> str:
    """Give an operator's time on one side, or a dash if that side lacks the operator."""
    return "-" if time_s is None else format_seconds(time_s)


def explain_matching(diff: Diff) -> str | None:
    """Explain why operators are not listed module by module, if they are not."""
    if not diff.has_operators:
        return "A summary has no operators. AWS's Parquet export has, and is compared by kind of operator."
    if diff.is_by_type:
        return "The two name their modules differently, so operators are matched by kind."
    if diff.ops.empty:
        return "No operator's time or bound changed."
    return None


def explain_total(diff: Diff) -> str | None:
    """Say what the rows add up to, and what those that are not operators stand for."""
    if diff.ops.empty:
        return None
    sentences = [f"The changes add up to {describe_change(diff.change_s)}."]
    for name, meaning in _ROW_MEANINGS.items():
        if (diff.ops["op"] == name).any():
            sentences.append(f"{name} {meaning}.")
    return " ".join(sentences)


def paired_breakdowns(diff: Diff) -> list[tuple[str, Breakdown]]:
    """Return the bars of both sides with their side's name, so that bars of one kind lie together."""
    bars = [("Before", bar) for bar in breakdowns(diff.before)] + [("After", bar) for bar in breakdowns(diff.after)]
    titles = [bar.title for _, bar in bars]
    return sorted(bars, key=lambda item: titles.index(item[1].title))


def explain_prices(diff: Diff) -> str | None:
    """Say what the costs rest on, if any are shown."""
    sides = diff.before.record.hardware, diff.after.record.hardware
    rates = dict.fromkeys(
        f"{side.instance} at {describe_price(side)}" for side in sides if side.usd_per_hour is not None
    )
    if diff.has_measurement or not rates:
        return None
    sentence = f"Costs are for {', and '.join(rates)}."
    return f"{sentence} {NOT_COMPARABLE}" if diff.mixes_price_kinds else sentence


def figure_rows(diff: Diff) -> list[ComparedFigure]:
    """Return the headline figures. Where a side is measured, the lanes' busy times follow them."""
    unit = diff.unit or "items"
    names_and_formatters: dict[str, tuple[str, Formatter]] = {
        "latency_s": ("Latency", format_seconds),
        "device_time_s": ("Device time", format_seconds),
        "model_flops": ("Model FLOPs", format_flops),
        "hbm_bytes": ("HBM traffic", format_bytes),
        "throughput_per_s": (f"{unit.capitalize()} a second", format_number),
        "usd_per_million": ("Cost per million", format_usd),
        "mfu": ("MFU", format_share),
        "mbu": ("MBU", format_share),
        "peak_memory_bytes": ("Memory", format_bytes),
    }
    rows = []
    for figure, comparison in diff.figures.items():
        name, formatter = names_and_formatters[figure]
        rows.append(compared_figure(name, comparison, formatter))
    if diff.has_measurement:
        for lane, comparison in diff.busy_times_s.items():
            rows.append(compared_figure(f"{LANE_NAMES[lane]} busy", comparison, format_seconds))
    return rows
