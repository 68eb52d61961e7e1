"""A sweep as a page."""

from typing import Any

from neuronscope.profiler.analysis.sweep import finalists, memory_share, refused_rows
from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.viewer.report.page import render_page
from neuronscope.viewer.wording import sweep as sweep_wording
from neuronscope.viewer.wording.sweep import SetupNames

MAX_CURVES = 5
_MS_PER_S = 1000


def render_sweep(sweep: Sweep, command: str) -> str:
    names = sweep_wording.names_of(sweep)
    curves = sweep.batch_curves[:MAX_CURVES]
    return render_page(
        "layouts.html" if sweep.global_batch else "sweep.html",
        sweep=sweep,
        command=command,
        names=names,
        finalists=finalists(sweep),
        refused=refused_rows(sweep),
        curves=curves,
        charts=_chart_data(sweep, curves, names),
        sweep_wording=sweep_wording,
        memory_share=memory_share,
    )


def _chart_data(sweep: Sweep, curves: list[list[SweepRow]], names: SetupNames) -> dict[str, Any]:
    def points(rows: list[SweepRow]) -> list[dict[str, Any]]:
        return [_point(row, names) for row in rows]

    priced_best = [row for row in finalists(sweep) if row.usd_per_million]
    units = {row.work_unit for row in sweep.rows if row.work_unit}
    return {
        "points": points([row for row in sweep.deployable + sweep.bounds_apart if row.usd_per_million]),
        "frontier": points(sweep.frontier),
        "best": points(priced_best),
        "curves": [{"name": names.name(curve[0], "batch"), "points": points(curve)} for curve in curves],
        "target_ms": None if sweep.max_latency_s is None else sweep.max_latency_s * _MS_PER_S,
        "unit": " or ".join(sorted(units)),
    }


def _point(row: SweepRow, names: SetupNames) -> dict[str, Any]:
    return {
        "name": names.name(row),
        "figures": f"{sweep_wording.describe_speed(row)}, {sweep_wording.describe_cost(row)} per million",
        "latency_ms": (row.latency_s or 0) * _MS_PER_S,
        "usd": row.work_usd,
        "throughput": row.work_per_s,
        "batch": row.options.get("batch"),
        "bound": row.bound or "unknown",
        "core_kind": row.core_kind,
        "meets": row.meets_target is not False,
    }
