"""The sentences that a sweep's terminal output and report share."""

from collections.abc import Sequence
from typing import Any

from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.units import format_number, format_seconds, format_usd, plural


class Labels:
    """A row is named by its instance, and by the options that differ among the rows."""

    def __init__(self, rows: Sequence[SweepRow]) -> None:
        first = rows[0].options if rows else {}
        self._shared = {
            name: value for name, value in first.items() if all(row.options.get(name) == value for row in rows)
        }
        self.common = as_flags({name: value for name, value in self._shared.items() if name not in ("instance", "dp")})

    def options(self, row: SweepRow, *without: str) -> str:
        hidden = {*self._shared, "instance", "price", "dp", *without}
        return ", ".join(
            _option(name, value) for name, value in row.options.items() if name not in hidden and value != "none"
        )

    def name(self, row: SweepRow, *without: str) -> str:
        return ", ".join(filter(None, (row.options["instance"], self.options(row, *without))))


def _option(name: str, value: Any) -> str:
    if name in ("quantize", "dtype", "phase", "attention"):
        return str(value)
    return f"{name.upper() if name in ('tp', 'pp', 'lnc') else name.replace('_', '-')} {value}"


def answer(sweep: Sweep) -> str:
    labels, fitting = Labels(sweep.rows), [row for row in sweep.rows if row.fits]
    within = "" if sweep.max_latency_s is None else f" within {format_seconds(sweep.max_latency_s)}"
    if not fitting:
        return "No set-up could be run." if sweep.rows else "No set-up was finished."
    if not sweep.eligible:
        row = min(fitting, key=lambda row: row.latency_s or 0)
        return f"No set-up answers{within}. The quickest is {labels.name(row)}, at {format_seconds(row.latency_s)}."
    row = sweep.eligible[0]
    speed = f"{format_seconds(row.latency_s)}, {format_number(row.throughput_per_s)} {row.throughput_unit}/s"
    if row.usd_per_million is None:
        return f"No set-up{within} has a known price. The most throughput comes from {labels.name(row)}: {speed}."
    cost = f"{format_usd(row.usd_per_million)} per million {row.throughput_unit}"
    return f"The cheapest set-up{within} is {labels.name(row)}: {cost}, {speed}."


def caveats(sweep: Sweep) -> list[str]:
    """What a reader should know before acting on the answer."""
    notes = (
        [] if sweep.is_complete else [f"Interrupted: these are the {plural(len(sweep.rows), 'set-up')} that were done."]
    )
    if sweep.rows and not any(row.fits for row in sweep.rows):
        notes.append("Try --instance all, which finds the parallel degrees by itself.")
    for row in sweep.eligible[:1]:
        if row.error_band is None:
            notes.append("Its time is not validated against hardware; `run` with these options says why.")
        elif sweep.max_latency_s and (row.latency_s or 0) * (1 + row.error_band) > sweep.max_latency_s:
            notes.append(f"It meets the target by less than its error band of ±{row.error_band:.0%}.")
        if any(row.options.get(name, "none") != "none" for name in ("quantize", "kv_dtype", "auto_cast")):
            notes.append("It may cost accuracy; `run` with real weights measures that.")
        notes += [f"Warning: {warning}" for warning in row.warnings]
    if unpriced := sorted({row.options["instance"] for row in sweep.eligible if row.usd_per_million is None}):
        notes.append(
            f"No price is known for {', '.join(unpriced)}, which may be cheaper. Add --price {unpriced[0]}=USD."
        )
    return notes


def price_basis(sweep: Sweep) -> str:
    priced = [row for row in sweep.rows if row.usd_per_hour is not None]
    dates = sorted({row.price_date for row in priced if row.price_date})
    own = sorted({row.options["instance"] for row in priced if not row.price_date})
    parts = [f"on-demand rates of {date}" for date in dates] + [f"your own for {', '.join(own)}"] * bool(own)
    return "Throughput and cost are those of the whole instance." + f" Prices are {' and '.join(parts)}." * bool(parts)


def describe_crossing(curve: Sequence[SweepRow]) -> str:
    turn = next((index for index, row in enumerate(curve) if row.bound == "compute"), None)
    batches = [row.options["batch"] for row in curve]
    if turn is None:
        return f"It stays memory-bound up to batch {batches[-1]}."
    if turn == 0:
        return f"It is compute-bound already at batch {batches[0]}."
    return f"It turns from memory-bound to compute-bound between batch {batches[turn - 1]} and {batches[turn]}."


def ranked_groups(sweep: Sweep) -> dict[str, list[SweepRow]]:
    if sweep.max_latency_s is None:
        return {"Cheapest first": sweep.eligible}
    target = format_seconds(sweep.max_latency_s)
    slower = [row for row in sweep.rows if row.fits and not row.meets_target]
    return {f"Within {target}, cheapest first": sweep.eligible, f"Slower than {target}": slower}
