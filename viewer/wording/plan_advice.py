"""What a change to a service would give, in words."""

from neuronscope.profiler.analysis.comparisons import compare
from neuronscope.profiler.analysis.plan import Measure, PlanFinding, ServicePlan
from neuronscope.traces.units import format_number, format_seconds, format_usd, plural
from neuronscope.viewer.wording.figures import ComparedFigure, compared_figure

P99_NAMES: dict[Measure, str] = {"ttft_s": "p99 first token", "tpot_s": "p99 each token", "latency_s": "p99 latency"}


def explain_trials(plan: ServicePlan) -> str:
    sizing = ", with as many instances as it needs" if plan.targets.given else ""
    return f"Each change was simulated on its own{sizing}. Add it to the options above, and you get these figures."


def figure_rows(finding: PlanFinding, plan: ServicePlan) -> list[ComparedFigure]:
    """Return the figures that a finding's change gave, against those of the first row. Unknown ones are left out."""
    before, after = plan.rows[0], finding.row
    if after is None:
        return []
    figures = []
    if after.instances != before.instances:
        figure = compared_figure(
            "Cost an hour", compare(before.usd_per_hour, after.usd_per_hour, prefer="lower"), format_usd
        )
        instances = compare(before.instances, after.instances, prefer="lower")
        if after.usd_per_hour is None:
            figure = compared_figure("Rent", instances, lambda count: plural(int(count or 0), "instance"))
        figures.append(figure)
    if before.miss and before.miss.is_alone and after.miss and after.miss.is_alone:
        # The change was judged by this time. The others also depend on the queue, and so on the number of instances.
        before_s = before.miss.p99_s if before.miss.measure == after.miss.measure else None
        alone_s = compare(before_s, after.miss.p99_s, prefer="lower")
        figures.append(compared_figure(f"{P99_NAMES[after.miss.measure]} when alone", alone_s, format_seconds))
    usual: list[Measure] = ["ttft_s", "tpot_s"] if plan.generates else ["latency_s"]
    for measure in list(plan.targets.given) or usual:
        times_s = compare(getattr(before, measure).p99, getattr(after, measure).p99, prefer="lower")
        if times_s.after is not None:
            figures.append(compared_figure(P99_NAMES[measure], times_s, format_seconds))
    rates = compare(before.highest_rate_per_s, after.highest_rate_per_s, prefer="higher")
    if rates.after is not None:
        figures.append(compared_figure("Highest rate", rates, lambda rate: f"{format_number(rate)}/s"))
    return figures


def describe_outcome(finding: PlanFinding, plan: ServicePlan) -> str:
    """List the figures that a change gave, within a sentence."""
    return ", ".join(
        f"{figure.name.lower()} {figure.after}" + (f" ({figure.change})" if figure.change else "")
        for figure in figure_rows(finding, plan)
    )
