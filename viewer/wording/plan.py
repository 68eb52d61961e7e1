"""A service's plan in words."""

from neuronscope.profiler.analysis.plan import Measure, Miss, PlanRow, ServicePlan, Targets
from neuronscope.traces.notes import Note
from neuronscope.traces.units import format_number, format_seconds, format_share, format_usd, plural
from neuronscope.viewer.wording import contest as contest_wording
from neuronscope.viewer.wording import prices
from neuronscope.viewer.wording.sweep import Caveat, SetupNames

MEASURE_NAMES: dict[Measure, str] = {
    "ttft_s": "time to first token",
    "tpot_s": "time for each token",
    "latency_s": "latency",
}


def describe_targets(targets: Targets) -> str:
    parts = [f"{MEASURE_NAMES[measure]} {format_seconds(time_s)}" for measure, time_s in targets.given.items()]
    return f"p99 {', '.join(parts)}" if parts else ""


def name_of(plan: ServicePlan, row: PlanRow) -> str:
    """Name a set-up with its number of instances, as in "2 × inf2.48xlarge, TP 8, max-batch 16"."""
    name = SetupNames(plan.rows).name(row)
    return f"{row.instances:,} × {name}" if row.instances else name


def describe_rate(rate_per_s: float | None) -> str:
    return f"{format_number(rate_per_s)} requests/s"


def describe_cost(plan: ServicePlan, row: PlanRow) -> str:
    if row.usd_per_hour is None:
        return "no known price"
    return f"{format_usd(row.usd_per_hour)} an hour, {format_usd(row.usd_per_million)} per million {plan.unit}"


def describe_band(row: PlanRow) -> str:
    return contest_wording.describe_band(row.error_band, is_bound=row.is_roofline_bound)


def describe_headroom(row: PlanRow) -> str:
    return "-" if row.headroom is None else f"{row.headroom:,.0%}"


def describe_miss(miss: Miss) -> str:
    times = f"{format_seconds(miss.p99_s)}, against {format_seconds(miss.target_s)}"
    if miss.is_alone:
        return f"p99 {MEASURE_NAMES[miss.measure]} would be {times}, even with a replica for each request"
    return f"p99 {MEASURE_NAMES[miss.measure]} is {times}"


def describe_obstacle(row: PlanRow) -> str:
    """Say what stops a set-up. The text is empty for one that serves the load."""
    if row.reason:
        return row.reason
    if row.miss:
        return f"Its {describe_miss(row.miss)}."
    if row.is_overloaded:
        return f"It is overloaded: it answers at most {describe_rate(row.saturated_rate_per_s)}."
    if row.is_tp_supported is False:
        return "AWS's runtime does not support its --tp."
    return ""


def describe_slow_end(row: PlanRow) -> str:
    if row.is_roofline_bound:
        return f"Its times and cost are {contest_wording.ONLY_A_BOUND}."
    if row.error_band is None:
        return "Its times are not validated against hardware, so it has no error band."
    slow_end = f"at the slow end of its error band, where steps are up to {row.error_band:.0%} slower"
    if row.holds_at_slow_end:
        return f"It still holds {slow_end}."
    if row.instances_at_slow_end is None:
        return f"It does not hold {slow_end}, and more instances would not help."
    return f"It does not hold {slow_end}. There it needs {row.instances_at_slow_end:,} instances{_slow_cost(row)}."


def _slow_cost(row: PlanRow) -> str:
    usd_per_hour = row.usd_per_hour_at_slow_end
    return "" if usd_per_hour is None else f", at {format_usd(usd_per_hour)} an hour"


def slow_end_cell(row: PlanRow) -> str:
    """Say in a table's cell how a set-up fares at the slow end of its error band."""
    if row.meets_target is False or row.is_overloaded:
        return "-"
    if row.holds_at_slow_end is None:
        return "no band"
    if row.holds_at_slow_end:
        return "holds"
    return f"needs {row.instances_at_slow_end:,}" if row.instances_at_slow_end else "fails"


def verdict(plan: ServicePlan) -> str:
    """Name the cheapest plan, or the nearest and what stops it."""
    if not plan.rows:
        return "No set-up was finished."
    best = plan.best
    if best is None:
        return _describe_failure(plan)
    name = name_of(plan, best)
    if not plan.targets.given:
        answer = f"{name} serves {describe_rate(best.requests_per_s)}: {describe_cost(plan, best)}."
    elif best.usd_per_hour is None:
        answer = f"No plan that meets the targets has a known price. The most headroom comes from {name}."
    else:
        answer = f"The cheapest plan is {name}: {describe_cost(plan, best)}."
    if best.price_kind == "Capacity Block":
        answer += " That is at a Capacity Block price."
    if best.requests and best.refused_requests:
        share = format_share(best.refused_requests / (best.requests + best.refused_requests))
        answer += f" It refuses {share} of the requests, as too long."
    if plan.contest:
        answer += f" {contest_wording.describe_contest(plan.contest, f'million {plan.unit}', 'for this load')}"
    return answer


def _describe_failure(plan: ServicePlan) -> str:
    nearest = (plan.deployable or plan.rows)[0]
    name = name_of(plan, nearest)
    if not nearest.is_deployable:
        return f"No set-up can be deployed. {name}: {describe_obstacle(nearest)}"
    if not plan.targets.given:
        return (
            f"{name} is overloaded: it answers at most {describe_rate(nearest.saturated_rate_per_s)}, and "
            f"{format_number(plan.offered_rate_per_s)} arrive, so its queue grows without end."
        )
    return f"No set-up meets the targets. The nearest is {name}. {describe_obstacle(nearest)}"


def caveats(plan: ServicePlan) -> list[Caveat]:
    """List what a reader should know before acting on the verdict."""
    found = []
    if not plan.is_complete:
        found.append(
            Caveat(f"Interrupted: these are the {plural(len(plan.rows), 'set-up')} that were done.", "warning")
        )
    best = plan.best
    if best is not None:
        found.append(Caveat(describe_slow_end(best), "info" if best.holds_at_slow_end else "warning"))
        if _waits_without_limit(plan, best):
            wait = format_seconds(best.ttft_s.p99)
            found.append(
                Caveat(f"No target limits the time to first token, whose p99 is {wait}. Add --max-ttft.", "warning")
            )
        on_demand = next((row for row in plan.eligible if row.price_kind == "on-demand"), None)
        if best.price_kind == "Capacity Block" and on_demand is not None:
            found.append(
                Caveat(f"The cheapest on demand is {name_of(plan, on_demand)}: {describe_cost(plan, on_demand)}.")
            )
        safest = plan.safest
        if safest is not None and safest is not best:
            name = f"{safest.instances_at_slow_end:,} × {SetupNames(plan.rows).name(safest)}"
            found.append(Caveat(f"The cheapest of these that holds at its slow end is {name}{_slow_cost(safest)}."))
    elif plan.rows and not plan.targets.given:
        found.append(Caveat("Give a target, such as --max-latency 10s, to search the instances and their number."))
    notes = [*plan.notes, *(Note.warning(text) for row in plan.rows[:1] for text in row.warnings)]
    found += [Caveat(str(note), note.severity) for note in notes]
    if plan.detail and plan.detail.server.has_prefix_cache:
        share = format_share(plan.detail.history.cached_share)
        found.append(Caveat(f"In this plan, {share} of the prompts' tokens are found in the prefix cache."))
    if len({row.price_kind for row in plan.eligible if row.price_kind}) > 1:
        found.append(Caveat(prices.NOT_COMPARABLE, "warning"))
    unpriced = sorted({row.options["instance"] for row in plan.eligible if row.usd_per_hour is None})
    if unpriced:
        found.append(Caveat(f"No price is known for {', '.join(unpriced)}. Add --price {unpriced[0]}=USD."))
    return found


def _waits_without_limit(plan: ServicePlan, row: PlanRow) -> bool:
    """A small batch meets a target for each token by keeping requests in the queue, for most of their time."""
    if list(plan.targets.given) != ["tpot_s"] or row.ttft_s.p99 is None or row.latency_s.p99 is None:
        return False
    return row.ttft_s.p99 > row.latency_s.p99 / 2


def describe_prices(plan: ServicePlan) -> str:
    """Say what the costs cover, and where the prices come from."""
    priced = [row for row in plan.rows if row.usd_per_hour is not None]
    built_in = {(row.price_kind, row.price_date) for row in priced if row.price_kind and row.price_date}
    parts = prices.describe_rates(sorted(built_in, reverse=True))
    own = sorted({row.options["instance"] for row in priced if not row.price_date})
    if own:
        parts.append(f"your own for {', '.join(own)}")
    scope = "Costs are those of whole instances at this load, idle time included."
    return f"{scope} Prices are {' and '.join(parts)}." if parts else scope


def rankings_by_title(plan: ServicePlan) -> dict[str, list[PlanRow]]:
    """Return the set-ups that fit, under the titles of their tables. A table may be empty."""
    deployable, eligible = plan.deployable, plan.eligible
    others = [row for row in plan.rows if row.fits and row not in deployable]
    return {
        "Cheapest first": eligible,
        "Missing a target" if plan.targets.given else "Overloaded": [row for row in deployable if row not in eligible],
        "Roofline bounds, which real hardware does not reach": [row for row in others if row.is_deployable],
        "At a --tp that AWS's runtime does not support": [row for row in others if not row.is_deployable],
    }
