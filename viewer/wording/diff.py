"""The sentences of a comparison, for the terminal and the page."""

from neuronscope.profiler.analysis.diff import Diff
from neuronscope.profiler.analysis.operators import CAUSES, UNCLASSIFIED
from neuronscope.traces.schema import LANES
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
from neuronscope.viewer.wording.labels import LANE_NAMES
from neuronscope.viewer.wording.summary import describe_ratio


def signed_seconds(change_s: float) -> str:
    return ("+" if change_s > 0 else "-" if change_s < 0 else "") + format_seconds(abs(change_s))


def describe_origins(diff: Diff) -> str:
    first, second = diff.before.origin, diff.after.origin
    return f"both {first}" if first == second else f"{first} against {second}"


def diff_verdict(diff: Diff) -> str:
    (before_s, after_s), what = (ns / NS_PER_S for ns in diff.times_ns), "Latency" if diff.knows_host else "Device time"
    if not diff.latency_change:
        return f"{what} is the same: {format_seconds(after_s)}."
    before, after = diff.before.summary.time_by_cause_s, diff.after.summary.time_by_cause_s
    changes_s = {cause: (after[cause] or 0) - (before[cause] or 0) for cause in CAUSES}
    cause = max(changes_s, key=lambda cause: changes_s[cause] * diff.latency_change)
    is_explained = diff.knows_host and UNCLASSIFIED not in before | after
    steps = [(side.record.measured and side.record.measured.steps) or 1 for side in (diff.before, diff.after)]
    caveat = f" They are not alike: A holds {plural(steps[0], 'step')}, and B {steps[1]}." * (steps[0] != steps[1])
    return (
        f"{what} is {format_share(abs(diff.latency_change))} {'higher' if diff.latency_change > 0 else 'lower'}, "
        f"{format_seconds(before_s)} to {format_seconds(after_s)}{f', mostly in {cause}' * is_explained}.{caveat}"
    )


def describe_matching(diff: Diff) -> str | None:
    """Why operators are not listed module by module, if they are not."""
    if not diff.has_operators:
        return "A summary has no operators. AWS's Parquet export has, and is compared by kind of operator."
    if diff.is_by_type:
        return "The two name their modules differently, so operators are matched by kind."
    return "No operator's time or bound changed." if diff.ops.empty else None


def diff_figures(diff: Diff) -> list[tuple[str, str, str, str, int]]:
    """Name, before, after, the change, and whether that is better (1), worse (-1) or neither."""
    sides = diff.before, diff.after
    unit = sides[1].record.unit if sides[1].record.unit == sides[0].record.unit else None
    is_measured = any(side.record.measured for side in sides)
    fields = [
        ("Latency", "latency_s", format_seconds, -1),
        *[
            ("Device time", "device_time_s", format_seconds, -1),
            ("Model FLOPs", "model_flops", format_flops, 0),
            ("HBM traffic", "hbm_bytes", format_bytes, -1),
        ]
        * is_measured,
        *[
            (f"{(unit or 'items').capitalize()} a second", "throughput_per_s", format_number, 1),
            ("Cost per million", "usd_per_million", format_usd, -1),
        ]
        * (not is_measured),
        ("MFU", "mfu", format_share, 0),
        ("MBU", "mbu", format_share, 0),
        *[("Memory", "peak_memory_bytes", format_bytes, -1)] * (not is_measured),
    ]
    figures = [
        (name, [getattr(side.summary, field) for side in sides], show, sign, field)
        for name, field, show, sign in fields
    ]
    for lane in LANES if is_measured else ():
        if all(lane in side.busy_shares for side in sides):
            busy_s = [side.busy_shares[lane] * side.summary.device_time_s for side in sides]
            figures.append((f"{LANE_NAMES[lane]} busy", busy_s, format_seconds, -1, ""))
    rows = []
    for name, (old, new), show, sign, field in figures:
        is_comparable = old and new is not None and (unit or field not in ("throughput_per_s", "usd_per_million"))
        better = sign * ((new > old) - (new < old)) if is_comparable else 0
        rows.append((name, show(old), show(new), describe_ratio(new / old) if is_comparable else "", better))
    return rows
