"""The layouts of a training step that a sweep tried, in words."""

from collections.abc import Sequence

from neuronscope.profiler.analysis.sweep import memory_share
from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.traces.units import describe_nodes, format_bytes, format_number, format_seconds, format_share, plural
from neuronscope.viewer.wording import prices
from neuronscope.viewer.wording.training import describe_days, describe_run_usd


def describe_rented(row: SweepRow) -> str:
    return describe_nodes(row.options["instance"], row.options.get("nodes", 1))


def compares_hardware(sweep: Sweep) -> bool:
    return len({describe_rented(row) for row in sweep.rows}) > 1


def describe_degrees(row: SweepRow) -> str:
    degrees = [f"{name.upper()} {row.options[name]}" for name in ("tp", "ep", "pp", "dp") if name in row.options]
    return " × ".join(degrees)


def _describe_savings(row: SweepRow) -> str:
    """List what a layout does to save memory, in the short words that `EXPLAIN_SAVINGS` explains."""
    options = row.options
    savings = []
    if options.get("zero"):
        savings.append(f"Z{options['zero']}")
    if options.get("sequence_parallel"):
        savings.append("SP")
    if options.get("recompute", "none") != "none":
        savings.append(options["recompute"])
    return " ".join(savings)


def _describe_batches(row: SweepRow, sweep: Sweep) -> str:
    """Give the batch and the accumulated batches. A model that cannot change its batch has no such option."""
    accumulated = row.options["grad_accum"]
    return f"{(sweep.global_batch or 0) // (row.options['dp'] * accumulated)}×{accumulated}"


def describe_layout(row: SweepRow, sweep: Sweep) -> str:
    """Name a row's layout. One that stands for a search that could not start has none."""
    if "dp" not in row.options:
        return ""
    parts = (describe_degrees(row), f"batch {_describe_batches(row, sweep)}", _describe_savings(row))
    return ", ".join(filter(None, parts))


EXPLAIN_SAVINGS = (
    "Batch is --batch × --grad-accum. Z1 and Z3 are --zero, SP is --sequence-parallel, and selective and full are "
    "--recompute."
)


def describe_pace(row: SweepRow) -> str:
    rate = f"{format_number(row.work_per_s)} {row.work_unit}/s"
    return f"{format_seconds(row.latency_s)} a step, {rate}, {format_share(row.mfu)} MFU"


def describe_search(sweep: Sweep) -> str:
    return (
        f"The search moved from layout to neighbouring layout, and tried {plural(len(sweep.rows), 'layout')}. "
        "Name values, as in --pp 4,8, to search among those only."
    )


def describe_too_large(rows: Sequence[SweepRow], sweep: Sweep) -> str:
    nearest = min(rows, key=memory_share)
    where = f" on {describe_rented(nearest)}" if compares_hardware(sweep) else ""
    excess = format_bytes((nearest.peak_memory_bytes or 0) - (nearest.memory_capacity_bytes or 0))
    return (
        f"{plural(len(rows), 'more layout')} did not fit. "
        f"The nearest, {describe_layout(nearest, sweep)}{where}, is {excess} over."
    )


def table_rows(sweep: Sweep, rows: Sequence[SweepRow], others: Sequence[str]) -> list[dict[str, str]]:
    """Return each row's cells by their headers. `others` names the other options that set each row apart."""
    table = []
    for row, other in zip(rows, others, strict=True):
        options = row.options
        cells = {}
        if compares_hardware(sweep):
            cells["On"] = describe_rented(row)
        if any(others):
            cells["With"] = other
        cells |= {name.upper(): str(options[name]) for name in ("tp", "pp", "dp")}
        cells["Batch"] = _describe_batches(row, sweep)
        cells["Savings"] = _describe_savings(row) or "-"
        cells["Step"] = format_seconds(row.latency_s)
        cells[f"{row.work_unit}/s".capitalize()] = format_number(row.work_per_s)
        cells["MFU"] = format_share(row.mfu)
        cells["Memory"] = format_share(memory_share(row))
        if row.run_days is not None:
            cells["Run"] = describe_days(row.run_days)
            cells["Cost"] = describe_run_usd(row.run_usd) + prices.mark_of(row.price_kind)
        elif compares_hardware(sweep):
            cells[f"$/M {row.work_unit}"] = format_number(row.work_usd) + prices.mark_of(row.price_kind)
        table.append(cells)
    return table
