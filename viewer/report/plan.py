"""A service's plan as a page."""

from collections import Counter
from typing import Any

from neuronscope.profiler.analysis.plan import MEASURES, Measure, PlanDetail, PlanRow, ServicePlan
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.request_time import occupancy
from neuronscope.traces.units import format_seconds
from neuronscope.traces.vocabulary import vocabulary_of_kind
from neuronscope.viewer.report.page import render_page
from neuronscope.viewer.wording import plan as plan_wording
from neuronscope.viewer.wording import plan_advice, plan_reasons, prices
from neuronscope.viewer.wording.operators import explain_intensity
from neuronscope.viewer.wording.sweep import SetupNames

TIME_SLICES = 200
_MS_PER_S = 1000
_MOST_IN_MS_S = 2
"""A chart of longer times than this counts in seconds."""


def render_plan(plan: ServicePlan, command: str) -> str:
    detail = plan.detail
    measures = [measure for measure in MEASURES if _is_known(plan, measure)]
    charts = {
        "offered_rate": plan.offered_rate_per_s or (plan.rows[0].requests_per_s if plan.rows else None),
        "saturated_rate": plan.rows[0].saturated_rate_per_s if plan.offered_rate_per_s and plan.rows else None,
        "measures": [_measure_chart(plan, measure) for measure in measures],
        "replica": _replica_charts(plan, detail) if detail else None,
    }
    chosen = [measure for measure in measures if measure in plan.targets.given] or measures
    return render_page(
        "plan.html",
        plan=plan,
        detail=detail,
        command=command,
        names=SetupNames(plan.rows),
        measures=measures,
        first_measure=measures.index(chosen[-1]) if chosen else None,
        charts=charts,
        unplotted=_describe_unplotted(plan),
        programs={step.name: ProgramTables(step.trace, 0, 1) for step in detail.programs} if detail else {},
        explain_intensity=explain_intensity(vocabulary_of_kind(plan.rows[0].core_kind)) if detail else None,
        wording=plan_wording,
        reasons=plan_reasons,
        advice=plan_advice,
        prices=prices,
    )


def _is_known(plan: ServicePlan, measure: Measure) -> bool:
    entries = [*plan.rows, *(plan.detail.curve if plan.detail else ())]
    return any(getattr(entry, measure).p99 is not None for entry in entries)


def _why_unplotted(row: PlanRow) -> str | None:
    if not row.is_deployable:
        return "not possible"
    if row.is_overloaded:
        return "overloaded"
    return None if row.usd_per_hour else "without a price"


def _describe_unplotted(plan: ServicePlan) -> str:
    counts = Counter(filter(None, map(_why_unplotted, plan.rows)))
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


def _measure_chart(plan: ServicePlan, measure: Measure) -> dict[str, Any]:
    """Gather one time of a request, against the load of the first row and against the cost of every row."""
    curve = [point for point in (plan.detail.curve if plan.detail else ()) if getattr(point, measure).p99 is not None]
    rows = [row for row in plan.rows if not _why_unplotted(row) and getattr(row, measure).p99]
    target_s = plan.targets.given.get(measure)
    usual_s = target_s or next((getattr(entry, measure).p99 for entry in (*rows, *curve)), 0)
    unit, scale = ("s", 1) if usual_s >= _MOST_IN_MS_S else ("ms", _MS_PER_S)
    return {
        "name": plan_wording.MEASURE_NAMES[measure].capitalize(),
        "unit": unit,
        "target": target_s and target_s * scale,
        "rates": [point.requests_per_s for point in curve],
        "p50": [getattr(point, measure).p50 * scale for point in curve],
        "p99": [getattr(point, measure).p99 * scale for point in curve],
        "points": [_cost_point(plan, row, getattr(row, measure).p99, scale) for row in rows],
    }


def _cost_point(plan: ServicePlan, row: PlanRow, p99_s: float, scale: int) -> dict[str, Any]:
    has_neuron = any(other.core_kind == "neuron" for other in plan.rows)
    return {
        "name": plan_wording.name_of(plan, row),
        "instances": f"{row.instances:,} × {row.options['instance']}",
        "figures": f"{format_seconds(p99_s)}; {plan_wording.describe_cost(plan, row)}",
        "p99": p99_s * scale,
        "usd": row.usd_per_hour,
        "meets": row.meets_target is not False,
        "is_first": row is plan.rows[0],
        "is_bound": row.is_roofline_bound,
        "is_block_price": row.price_kind == "Capacity Block",
        "is_outlined": has_neuron and row.core_kind == "gpu",
    }


def _replica_charts(plan: ServicePlan, detail: PlanDetail) -> dict[str, Any]:
    levels = occupancy(detail.history, replica=0, slices=TIME_SLICES)
    series: list[tuple[str, str, Any, str, int | None]]
    series = [("In the batch", "Requests", levels.sequences, "forward", detail.server.max_batch)]
    if plan.generates:
        series.append(("In the cache", "Tokens", levels.cache_tokens, "cache", detail.server.cache_tokens))
    series.append(("In the queue", "Requests", levels.waiting, "compute", None))
    return {
        "time_s": levels.time_s.round(6).tolist(),
        "series": [
            {"name": name, "title": title, "values": values.round(2).tolist(), "shade": shade, "limit": limit}
            for name, title, values, shade, limit in series
        ],
    }
