"""A service's plan in the terminal."""

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from neuronscope.profiler.analysis.plan import Measure, PlanRow, ServicePlan
from neuronscope.traces.units import format_number, format_seconds, format_share, format_usd, plural
from neuronscope.viewer.terminal.blocks import bullets, figure_grid, make_table, number_column, plain, section
from neuronscope.viewer.terminal.summary import findings_section
from neuronscope.viewer.wording import plan as wording
from neuronscope.viewer.wording import plan_advice, plan_reasons, prices
from neuronscope.viewer.wording.contest import BOUND_MARK
from neuronscope.viewer.wording.sweep import SetupNames

ROWS_IN_A_SECTION = 8
_HEADERS: dict[Measure, str] = {"ttft_s": "p99 first", "tpot_s": "p99 each", "latency_s": "p99 latency"}
_SLOW_END_STYLES = {True: "green", False: "yellow", None: "dim"}


def print_plan(console: Console, plan: ServicePlan) -> None:
    question = "; ".join(filter(None, (plan.load, wording.describe_targets(plan.targets))))
    console.print(plain(plan.name, "bold") + plain(f"  {question}", "dim"))
    shown = next(iter(plan.deployable or plan.rows), None)
    origin = BOUND_MARK if shown and shown.is_roofline_bound else "emulated estimate"
    console.print(Text("\n") + plain(wording.verdict(plan), "bold") + Text(f"  ({origin})", "dim"))
    if shown is not None and shown.fits:
        console.print(plain(f"  {shown.args}", "cyan"), soft_wrap=True)
        console.print()
        console.print(figure_grid(_figures(plan, shown)))
        if not shown.is_overloaded:
            console.print(section("A request's times", _times_table(plan, shown)))
    if len(plan.rows) > 1:
        _print_rankings(console, plan)
    if plan.detail and not plan.rows[0].is_overloaded:  # There, the queue's share depends on how long one waits.
        mean, *_ = plan_reasons.request_breakdowns(plan, plan.detail.history.requests)
        shares = ", ".join(f"{segment.label} {format_share(segment.share)}" for segment in mean.segments)
        console.print(section("Where a request's time goes", Text(shares)))
    if plan.detail and plan.detail.findings:
        outcomes = [(finding, plan_advice.describe_outcome(finding, plan)) for finding in plan.detail.findings]
        console.print(findings_section(outcomes))
    lines = [
        plain(caveat.text, "yellow" if caveat.severity == "warning" else "dim") for caveat in wording.caveats(plan)
    ]
    console.print(section("Notes", bullets([*lines, plain(wording.describe_prices(plan), "dim")])))
    console.print()


def _figures(plan: ServicePlan, row: PlanRow) -> list[tuple[str, str, str]]:
    tokens = f"{format_number(row.output_tokens_per_s)} output tokens/s" if plan.generates else ""
    figures = [
        ("Replicas", f"{row.replicas:,}", f"each with up to {plural(row.options['max_batch'], 'request')} at once"),
        ("Serves", wording.describe_rate(row.requests_per_s), tokens),
    ]
    if plan.targets.given and row.highest_rate_per_s is not None:
        remark = f"within the targets: {wording.describe_headroom(row)} headroom"
        figures.append(("Sustains", wording.describe_rate(row.highest_rate_per_s), remark))
    has_headroom = not plan.targets.given and row.headroom is not None and not row.is_overloaded
    remark = f"{wording.describe_headroom(row)} headroom" if has_headroom else ""
    figures.append(("Saturates at", wording.describe_rate(row.saturated_rate_per_s), remark))
    return figures


def _times_table(plan: ServicePlan, row: PlanRow) -> Table:
    headers = ["Mean", "p50", "p90", "p99", *(["Target"] if plan.targets.given else [])]
    table = make_table(Column(""), *map(number_column, headers))
    for measure, name in wording.MEASURE_NAMES.items():
        spread = getattr(row, measure)
        if spread.mean is None:
            continue
        cells = [Text(format_seconds(time_s)) for time_s in (spread.mean, spread.p50, spread.p90)]
        cells.append(_p99_cell(plan, row, measure, "bold"))
        if measure in plan.targets.given:
            cells.append(Text(format_seconds(plan.targets.given[measure]), "dim"))
        table.add_row(name.capitalize(), *cells)
    return table


def _p99_cell(plan: ServicePlan, row: PlanRow, measure: Measure, style: str = "") -> Text:
    if row.is_overloaded:
        return Text("overloaded", "red")
    p99_s = getattr(row, measure).p99
    is_missed = p99_s is not None and p99_s > plan.targets.given.get(measure, p99_s)
    return Text(format_seconds(p99_s), "red" if is_missed else style)


def _print_rankings(console: Console, plan: ServicePlan) -> None:
    for title, rows in wording.rankings_by_title(plan).items():
        if rows:
            console.print(_shortened_section(title, _ranking_table(plan, rows[:ROWS_IN_A_SECTION]), len(rows)))
    refused = [row for row in plan.rows if not row.fits]
    if refused:
        most = 3 if plan.deployable else ROWS_IN_A_SECTION
        lines = [plain(wording.name_of(plan, row)) + plain(f": {row.reason}", "dim") for row in refused[:most]]
        console.print(_shortened_section("Not possible", bullets(lines), len(refused), most))


def _ranking_table(plan: ServicePlan, rows: list[PlanRow]) -> Table:
    usual: list[Measure] = ["ttft_s", "tpot_s"] if plan.generates else ["latency_s"]
    measures = list(plan.targets.given) or usual
    headers = ["$/hour", "$/million", *(_HEADERS[measure] for measure in measures), "Headroom", "Slow end"]
    table = make_table(Column("Set-up", overflow="fold"), *map(number_column, headers))
    names = SetupNames(plan.rows)
    for row in rows:
        mark = prices.mark_of(row.price_kind)
        table.add_row(
            plain(f"{row.instances:,} × {row.options['instance']}") + plain(f" {names.options(row)}", "dim"),
            Text(format_usd(row.usd_per_hour) + mark, "bold"),
            format_usd(row.usd_per_million) + mark,
            *(_p99_cell(plan, row, measure) for measure in measures),
            wording.describe_headroom(row),
            Text(wording.slow_end_cell(row), _SLOW_END_STYLES[row.holds_at_slow_end]),
        )
    return table


def _shortened_section(title: str, body: RenderableType, row_count: int, shown: int = ROWS_IN_A_SECTION) -> Group:
    if row_count > shown:
        return section(title, body, Text(f"and {row_count - shown} more, in the report", "dim"))
    return section(title, body)
