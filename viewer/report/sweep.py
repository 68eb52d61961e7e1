"""A sweep as a page."""

from typing import Any

from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.traces.units import format_number, format_seconds, format_usd
from neuronscope.viewer.report.page import render_page
from neuronscope.viewer.wording import sweep as sweep_wording
from neuronscope.viewer.wording.sweep import Labels, ranked_groups

MAX_CURVES = 5


def render_sweep(sweep: Sweep, command: str) -> str:
    labels = Labels(sweep.rows)

    def point(row: SweepRow) -> dict[str, Any]:
        figures = f"{format_seconds(row.latency_s)}, {format_number(row.throughput_per_s)} {row.throughput_unit}/s"
        return {
            "name": labels.name(row),
            "figures": f"{figures}, {format_usd(row.usd_per_million)} per million",
            "latency_ms": (row.latency_s or 0) * 1000,
            "usd": row.usd_per_million,
            "throughput": row.throughput_per_s,
            "batch": row.options.get("batch"),
            "bound": row.bound or "unknown",
            "meets": row.meets_target is not False,
        }

    curves = sweep.batch_curves[:MAX_CURVES]
    best = [row for row in sweep.eligible[:1] if row.usd_per_million is not None]
    charts = {
        "points": [point(row) for row in sweep.rows if row.usd_per_million],
        "frontier": [*map(point, sweep.frontier)],
        "best": [*map(point, best)],
        "curves": [{"name": labels.name(curve[0], "batch"), "points": [*map(point, curve)]} for curve in curves],
        "target_ms": sweep.max_latency_s and sweep.max_latency_s * 1000,
        "unit": " or ".join(sorted({row.throughput_unit for row in sweep.rows if row.throughput_unit})),
    }
    values = {"names": labels, "says": sweep_wording, "groups": ranked_groups(sweep), "curves": curves}
    return render_page("sweep.html", sweep=sweep, charts=charts, command=command, **values)
