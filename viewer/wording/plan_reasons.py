"""Why a service behaves as it does, in words: where its requests' time goes, and what its steps spend theirs on."""

from typing import NamedTuple

import numpy as np

from neuronscope.profiler.analysis import request_time
from neuronscope.profiler.analysis.causes import bound_times
from neuronscope.profiler.analysis.plan import MEASURES, Measure, PlanDetail, PlanRow, ServicePlan
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.request_time import RequestTime
from neuronscope.traces.schema import OVERHEAD_ROW
from neuronscope.traces.units import format_number, format_seconds, format_share, format_usd, plural
from neuronscope.traces.vocabulary import vocabulary_of
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording import plan as plan_wording
from neuronscope.viewer.wording.breakdowns import Breakdown, Segment
from neuronscope.viewer.wording.plan_advice import P99_NAMES

TOP_OPERATORS = 6
_PART_NAMES = {"stalled": "stalled by others' prefills"}
_STEP_NAMES = {
    "prefill": "reads prompts",
    "decode": "decodes",
    "mixed": "does both in one step",
    "forward": "runs batches",
    "idle": "is idle",
}


class JudgedFigure(NamedTuple):
    name: str
    value: str
    remark: str
    is_bad: bool = False


def p99_figure(plan: ServicePlan, row: PlanRow, measure: Measure) -> JudgedFigure:
    """Give a time's 99th percentile, with its median and its target."""
    if row.is_overloaded:
        return JudgedFigure(P99_NAMES[measure], "overloaded", "the queue grows without end", is_bad=True)
    spread, target_s = getattr(row, measure), plan.targets.given.get(measure)
    remark = f"median {format_seconds(spread.p50)}"
    if target_s is None or spread.p99 is None:
        return JudgedFigure(P99_NAMES[measure], format_seconds(spread.p99), remark)
    remark = f"target {format_seconds(target_s)}; {remark}"
    return JudgedFigure(P99_NAMES[measure], format_seconds(spread.p99), remark, is_bad=spread.p99 > target_s)


def headline_figures(plan: ServicePlan) -> list[JudgedFigure]:
    """Return the main figures of the first row, which must fit."""
    row = plan.rows[0]
    unit_cost = "" if row.usd_per_million is None else f"{format_usd(row.usd_per_million)} per million {plan.unit}"
    batch = plural(row.options["max_batch"], "request")
    figures = [
        JudgedFigure("Cost an hour", format_usd(row.usd_per_hour), unit_cost),
        JudgedFigure("Replicas", f"{row.replicas:,}", f"each with up to {batch} at once"),
    ]
    if row.is_overloaded:
        figures.append(p99_figure(plan, row, "latency_s"))
    figures += [p99_figure(plan, row, measure) for measure in MEASURES if getattr(row, measure).p99 is not None]

    remarks = []
    if row.headroom is not None and not row.is_overloaded:
        remarks.append(f"{plan_wording.describe_headroom(row)} headroom")
    if plan.targets.given and row.highest_rate_per_s is not None:
        remark = ", ".join([*remarks, "within the targets"])
        return [*figures, JudgedFigure("Sustains", f"{format_number(row.highest_rate_per_s)}/s", remark)]
    if plan.offered_rate_per_s:
        remarks.append(f"{format_number(plan.offered_rate_per_s)}/s arrive")
    return [*figures, JudgedFigure("Saturates at", f"{format_number(row.saturated_rate_per_s)}/s", "; ".join(remarks))]


def request_breakdowns(plan: ServicePlan, requests: np.ndarray) -> list[Breakdown]:
    """Return a bar for the mean request, and bars for the requests that decide the 99th percentile."""
    times = {"The mean request": request_time.mean_request_time(requests)}
    if not plan.rows[0].is_overloaded:  # There, the slowest are merely the last to arrive.
        times["The slowest 1%"] = request_time.slowest_request_time(requests)
        if plan.generates:
            times["The slowest 1% of first tokens"] = request_time.slowest_first_token_time(requests)
    return [
        Breakdown(title, f"{format_seconds(time.total_s)} in all", _segments(time, plan))
        for title, time in times.items()
    ]


def _segments(time: RequestTime, plan: ServicePlan) -> list[Segment]:
    names = _PART_NAMES if plan.generates else {"prefill": "the model's call"}
    return [
        Segment(names.get(part.name, part.name), labels.REQUEST_PART_COLOURS[part.name], part.time_s, part.share)
        for part in time.parts
    ]


def explain_parts(plan: ServicePlan, detail: PlanDetail) -> str:
    """Say what the bars rest on, and what padding is."""
    requests = plural(len(detail.history.requests), "request")
    sentences = [f"The parts add up to a request's latency, in a simulation of {requests}."]
    if plan.rows[0].is_overloaded:
        sentences.append("The server is overloaded, so a longer simulation would show a longer queue.")
    if detail.server.has_static_shapes and plan.generates:
        sentences.append(
            "Padding is what compiled shapes add: a prefill pays for its whole bucket, and a decode step for its "
            "empty slots and its longest sequence's bucket."
        )
    elif detail.server.has_static_shapes:
        sentences.append("Padding is what compiled shapes add: a call pays for its whole bucket and its whole batch.")
    return " ".join(sentences)


def describe_replica(detail: PlanDetail) -> str:
    """Say how the first replica spends its time."""
    steps = request_time.steps_of_replica(detail.history, 0)
    shares = request_time.step_shares(steps)
    clauses = [f"{name} for {format_share(shares[kind])}" for kind, name in _STEP_NAMES.items() if shares.get(kind)]
    listed = ", ".join(clauses[:-1]) + " and " + clauses[-1] if len(clauses) > 1 else clauses[0]
    return f"Over {format_seconds(steps[-1].end_s - steps[0].start_s)}, the first replica {listed} of the time."


def describe_step(program: ProgramTables) -> str:
    """Give a step's time, and the bound that most of it is under."""
    largest = max(bound_times(program), key=lambda part: part.time_s)
    bound = labels.BOUND_NAMES[largest.name]
    return f"{format_seconds(program.whole_s)}; {format_share(largest.share)} of the device's time is {bound}."


class OperatorRow(NamedTuple):
    operator: str
    module: str
    time: str
    share: str
    bound: str
    intensity: str
    """This is the intensity against the ridge, in FLOP/byte."""
    limiter: str


def operator_rows(program: ProgramTables) -> list[OperatorRow]:
    """List the slowest groups of like operators in a step."""
    words = vocabulary_of(program.record)
    rows = []
    for group in records_of(program.groups[program.groups["op"] != OVERHEAD_ROW].head(TOP_OPERATORS)):
        bound = labels.describe_bound(group["bound"], group["limiter"])
        intensity = labels.describe_intensity(group["intensity"], group["ridge"], bound)
        row = OperatorRow(
            operator=labels.counted_op(group["op"], group["count"]),
            module=labels.describe_module(group["module"]),
            time=format_seconds(group["total_s"]),
            share=format_share(program.share_of_rows(group["total_s"])),
            bound=bound,
            intensity=intensity if group["ridge"] is None else f"{intensity} / {format_number(group['ridge'])}",
            limiter=labels.describe_limiter(group["limiter"], words),
        )
        rows.append(row)
    return rows
