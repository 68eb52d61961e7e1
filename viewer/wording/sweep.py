"""A sweep in words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from neuronscope.profiler.analysis.plan import PlanRow
from neuronscope.profiler.analysis.sweep import (
    beaten_kind,
    best_of_each_cluster,
    best_on_demand_row,
    best_row,
    best_with_whole_weights,
    contest_among,
    crossing_of,
    finalists,
    leading_bound,
    may_cost_accuracy,
    may_miss_target,
    mixes_price_kinds,
    price_sources,
    quickest_row,
    slower_rows,
    unpriced_instances,
    unsupported_rows,
)
from neuronscope.profiler.sweep.layouts import SEARCHED_OPTIONS
from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.traces.notes import Note, Severity
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.units import format_number, format_seconds, format_usd, plural
from neuronscope.viewer.wording import contest as contest_wording
from neuronscope.viewer.wording import layouts, prices
from neuronscope.viewer.wording.contest import BOUND_MARK, KIND_NAMES, ONLY_A_BOUND
from neuronscope.viewer.wording.training import RUN_ASSUMPTION, describe_run, describe_tokens

# The values of these options, such as "int8" or "decode", are clear without the option's name.
_SELF_EXPLANATORY = ("quantize", "dtype", "phase", "attention")
_ABBREVIATIONS = ("tp", "ep", "pp", "lnc")


class SetupNames:
    """The names of a sweep's set-ups. Each is named by its instance, and by the options that differ among the rows."""

    def __init__(self, rows: Sequence[SweepRow | PlanRow]) -> None:
        self._shared = _shared_options(rows)
        flags = {name: value for name, value in self._shared.items() if name not in ("instance", "dp")}
        self.common = as_flags(flags)
        """All the set-ups have these flags in common."""

    def options(self, row: SweepRow | PlanRow, *without: str) -> str:
        """List the options that set a row apart, other than those named in `without`."""
        hidden = {*self._shared, "instance", "price", "dp", *without}
        shown = {name: value for name, value in row.options.items() if name not in hidden and value != "none"}
        return ", ".join(_describe_option(name, value) for name, value in shown.items())

    def name(self, row: SweepRow | PlanRow, *without: str) -> str:
        parts = (row.options["instance"], self.options(row, *without))
        name = ", ".join(part for part in parts if part)
        return f"{name} ({BOUND_MARK})" if row.is_roofline_bound else name


class LayoutNames(SetupNames):
    """The names of the layouts of a training step."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep.rows)
        self._sweep = sweep
        fixed = {name: value for name, value in self._shared.items() if name not in ("instance", "nodes", "dp")}
        self.common = as_flags({"global_batch": sweep.global_batch} | fixed)

    def others(self, row: SweepRow | PlanRow) -> str:
        """List what sets a row apart, other than its hardware and its layout."""
        return self.options(row, "nodes", *SEARCHED_OPTIONS)

    def name(self, row: SweepRow | PlanRow, *_without: str) -> str:
        assert isinstance(row, SweepRow)
        rented = layouts.describe_rented(row) if layouts.compares_hardware(self._sweep) else ""
        return ", ".join(filter(None, (rented, self.others(row), layouts.describe_layout(row, self._sweep))))


def names_of(sweep: Sweep) -> SetupNames:
    return LayoutNames(sweep) if sweep.global_batch else SetupNames(sweep.rows)


def _shared_options(rows: Sequence[SweepRow | PlanRow]) -> dict[str, Any]:
    if not rows:
        return {}
    shared = {}
    for name, value in rows[0].options.items():
        if all(row.options.get(name) == value for row in rows):
            shared[name] = value
    return shared


def _describe_option(name: str, value: Any) -> str:
    if name in _SELF_EXPLANATORY:
        return str(value)
    if name in _ABBREVIATIONS:
        return f"{name.upper()} {value}"
    if isinstance(value, bool):
        return f"{'' if value else 'no '}{name.replace('_', '-')}"
    return f"{name.replace('_', '-')} {value}"


def verdict(sweep: Sweep) -> str:
    """Give the answer: how Neuron and GPUs compare where both compete, and otherwise the best set-up."""
    answer = _describe_contest(sweep, finalists(sweep)) or _describe_best(sweep)
    remarks = (_describe_run(sweep), _describe_beaten_kind(sweep), _describe_leading_bound(sweep))
    return " ".join([answer, *filter(None, remarks)])


def _describe_run(sweep: Sweep) -> str | None:
    """Give the time and cost of `--tokens` on the best set-up, and on its rival if it has one."""
    runs = []
    for row in finalists(sweep):
        if row.run_days is not None:
            where = f" on {layouts.describe_rented(row)}" if layouts.compares_hardware(sweep) else ""
            runs.append(describe_run(row.run_days, row.run_usd) + where)
    if not runs or sweep.training_tokens is None:
        return None
    return f"{describe_tokens(sweep.training_tokens)} take {', or '.join(runs)}."


def _describe_best_layout(sweep: Sweep, best: SweepRow) -> str:
    """On one cluster the fastest layout is also the cheapest. Among several, both are named."""
    layout = f"{layouts.describe_degrees(best)}: {layouts.describe_pace(best)}"
    if not layouts.compares_hardware(sweep):
        return f"The fastest layout that fits on {layouts.describe_rented(best)} is {layout}."
    fastest = max(sweep.eligible, key=lambda row: row.work_per_s or 0)
    if fastest is best or best.usd_per_million is None:
        both = "fastest" if best.usd_per_million is None else "fastest and cheapest"
        return f"The {both} layout that fits is on {layouts.describe_rented(best)}, {layout}."
    return (
        f"The cheapest layout that fits is on {layouts.describe_rented(best)}, {layout}. The fastest is on "
        f"{layouts.describe_rented(fastest)}, at {format_seconds(fastest.latency_s)} a step."
    )


def layout_rows(sweep: Sweep, rows: Sequence[SweepRow]) -> list[dict[str, str]]:
    """Return the cells of a table of layouts."""
    names = LayoutNames(sweep)
    return layouts.table_rows(sweep, rows, [names.others(row) for row in rows])


def _describe_contest(sweep: Sweep, rows: Sequence[SweepRow]) -> str | None:
    contest = contest_among(rows)
    if contest is None:
        return None
    condition = "to train on" if rows[0].options.get("phase") == "train" else "with no limit on latency"
    if sweep.max_latency_s is not None:
        condition = f"at this latency, {format_seconds(sweep.max_latency_s)} or less"
    return contest_wording.describe_contest(contest, f"million {rows[0].work_unit}", condition)


def _describe_beaten_kind(sweep: Sweep) -> str | None:
    kind = beaten_kind(sweep)
    if kind is None:
        return None
    quickest = quickest_row(sweep, kind)
    if quickest is None:
        return f"No {KIND_NAMES[kind]} set-up could be run."
    name, latency = names_of(sweep).name(quickest), format_seconds(quickest.latency_s)
    return f"No {KIND_NAMES[kind]} set-up meets the target: the quickest is {name}, at {latency}."


def _describe_leading_bound(sweep: Sweep) -> str | None:
    bound = leading_bound(sweep)
    if bound is not None:
        return f"{bound.options['instance']} would come first, but it is only {ONLY_A_BOUND}."
    return None


def describe_finalist(row: SweepRow) -> str:
    """Give the figures of one side of a contest."""
    cost = "no known price" if row.usd_per_million is None else _describe_unit_cost(row)
    latency = f"{format_seconds(row.latency_s)} ({describe_band(row)})"
    return f"{KIND_NAMES[row.core_kind]}: {cost}, {latency}, {_describe_throughput(row)}"


def _describe_best(sweep: Sweep) -> str:
    """Name the best set-up, or say why there is none."""
    quickest = quickest_row(sweep)
    if quickest is None and unsupported_rows(sweep):
        return "No set-up that fits has a --tp that AWS's runtime supports."
    if quickest is None:
        return "No set-up could be run." if sweep.rows else "No set-up was finished."
    names = names_of(sweep)
    within = "" if sweep.max_latency_s is None else f" within {format_seconds(sweep.max_latency_s)}"
    best = best_row(sweep)
    if best is None:
        latency = format_seconds(quickest.latency_s)
        return f"No set-up answers{within}. The quickest is {names.name(quickest)}, at {latency}."
    if sweep.global_batch:
        return _describe_best_layout(sweep, best)
    speed = describe_speed(best)
    if best.usd_per_million is None:
        return f"No set-up{within} has a known price. The most throughput comes from {names.name(best)}: {speed}."
    answer = f"The cheapest set-up{within} is {names.name(best)}: {_describe_unit_cost(best)}, {speed}."
    if best.price_kind == "Capacity Block":
        against = ", ranked against on-demand ones" if mixes_price_kinds(sweep) else ""
        return f"{answer} That is at a Capacity Block price{against}."
    if mixes_price_kinds(sweep):
        return f"{answer} The ranking mixes on-demand and Capacity Block prices."
    return answer


def _describe_unit_cost(row: SweepRow) -> str:
    return f"{format_usd(row.work_usd)} per million {row.work_unit}"


def describe_cost(row: SweepRow) -> str:
    """Give a row's cost for a table, marked if it rests on a Capacity Block price."""
    return format_usd(row.work_usd) + prices.mark_of(row.price_kind)


def describe_speed(row: SweepRow) -> str:
    return f"{format_seconds(row.latency_s)}, {_describe_throughput(row)}"


def _describe_throughput(row: SweepRow) -> str:
    return f"{format_number(row.work_per_s)} {row.work_unit}/s"


def describe_band(row: SweepRow) -> str:
    return contest_wording.describe_band(row.error_band, is_bound=row.is_roofline_bound)


class Caveat(NamedTuple):
    """Something that a reader should know before acting on the verdict.

    It has a `Note`'s severity, but its text is shown as it is, because an interruption is a warning without the label.
    """

    text: str
    severity: Severity = "info"


def caveats(sweep: Sweep) -> list[Caveat]:
    found = []
    if not sweep.is_complete:
        done = plural(len(sweep.rows), "set-up")
        found.append(Caveat(f"Interrupted: these are the {done} that were done.", "warning"))
    if sweep.global_batch and sweep.deployable:
        found += [Caveat(layouts.EXPLAIN_SAVINGS), Caveat(layouts.describe_search(sweep))]
    elif sweep.global_batch:
        found.append(Caveat("Try more --nodes, or an instance with more memory."))
    elif any(row.options.get("phase") == "train" for row in sweep.rows):
        found.append(
            Caveat("Add --global-batch N to search --pp, --zero and the rest for the fastest layout that fits.")
        )
    elif sweep.rows and not sweep.deployable:
        found.append(Caveat("Try --instance all or --instance gpu, which find the parallel degrees by themselves."))
    found += _caveats_of_finalists(sweep)
    best = best_row(sweep)
    if mixes_price_kinds(sweep):
        found.append(Caveat(prices.NOT_COMPARABLE, "warning"))
    on_demand = best_on_demand_row(sweep)
    if best is not None and best.price_kind == "Capacity Block" and on_demand is not None:
        name = names_of(sweep).name(on_demand)
        found.append(Caveat(f"The cheapest on demand is {name}: {_describe_unit_cost(on_demand)}."))
    unpriced = unpriced_instances(sweep)
    if unpriced:
        remedy = f"Add --price {unpriced[0]}=USD."
        found.append(Caveat(f"No price is known for {', '.join(unpriced)}, which may be cheaper. {remedy}"))
    return found


def _caveats_of_finalists(sweep: Sweep) -> list[Caveat]:
    rows = finalists(sweep)
    if len(rows) < 2:
        return _caveats_of_best(sweep, rows[0]) if rows else []
    found = [
        caveat._replace(text=f"{row.options['instance']}: {caveat.text}")
        for row in rows
        for caveat in _caveats_of_best(sweep, row)
    ]
    validated = finalists(sweep, with_band=True)
    comparison = _describe_contest(sweep, validated)
    if comparison and validated != rows:
        found.append(Caveat(f"Of the set-ups that have an error band, {comparison}"))
    return found


def _caveats_of_best(sweep: Sweep, best: SweepRow) -> list[Caveat]:
    found = []
    if best.is_roofline_bound:
        found.append(Caveat(f"Its time and cost are {ONLY_A_BOUND}.", "warning"))
    elif best.error_band is None:
        found.append(Caveat("Its time is not validated against hardware; `run` with these options says why."))
    elif may_miss_target(sweep, best):
        found.append(Caveat(f"It meets the target by less than its error band of {describe_band(best)}."))
    if may_cost_accuracy(best):
        found.append(Caveat("It may cost accuracy; `run` with real weights measures that."))
    for warning in best.warnings:
        note = Note.warning(warning)
        found.append(Caveat(str(note), note.severity))
    if sweep.global_batch and best.options.get("zero") == 3 and (safer := best_with_whole_weights(sweep, best)):
        layout = layouts.describe_layout(safer, sweep)
        found.append(Caveat(f"The best layout tried without --zero 3 is {layout}: {layouts.describe_pace(safer)}."))
    return found


def describe_prices(sweep: Sweep) -> str:
    """Say what the costs cover, and where the prices come from."""
    has_nodes = any(row.options.get("nodes", 1) > 1 for row in sweep.rows)
    scope = f"Throughput and cost are those of {'all the nodes' if has_nodes else 'the whole instance'}."
    if sweep.training_tokens:
        scope += f" A run is whole steps, {RUN_ASSUMPTION}."
    sources = price_sources(sweep)
    parts = prices.describe_rates(sources.kinds_and_dates)
    if sources.own_instances:
        parts.append(f"your own for {', '.join(sources.own_instances)}")
    return f"{scope} Prices are {' and '.join(parts)}." if parts else scope


def describe_crossing(curve: Sequence[SweepRow]) -> str:
    """Say at which batch a set-up turns compute-bound."""
    below, above = crossing_of(curve)
    if above is None:
        return f"It stays memory-bound up to batch {below}."
    if below is None:
        return f"It is compute-bound already at batch {above}."
    return f"It turns from memory-bound to compute-bound between batch {below} and {above}."


def rankings_by_title(sweep: Sweep) -> dict[str, list[SweepRow]]:
    """Return the set-ups that fit, under the titles of their tables. A table may be empty."""
    is_one_cluster = sweep.global_batch and not layouts.compares_hardware(sweep)
    tables = {"Fastest first" if is_one_cluster else "Cheapest first": sweep.eligible}
    if sweep.global_batch and not is_one_cluster:
        # One cluster's layouts would otherwise crowd out those of the dearer ones.
        leaders = best_of_each_cluster(sweep)
        others = [row for row in sweep.eligible if row not in leaders]
        tables = {"The best on each cluster, cheapest first": leaders, "Other layouts": others}
    if sweep.max_latency_s is not None:
        target = format_seconds(sweep.max_latency_s)
        tables = {f"Within {target}, cheapest first": sweep.eligible, f"Slower than {target}": slower_rows(sweep)}
    if sweep.bounds_apart:
        tables["Roofline bounds, which real hardware does not reach"] = sweep.bounds_apart
    return tables | {"At a --tp that AWS's runtime does not support": unsupported_rows(sweep)}


def describe_origin(sweep: Sweep) -> str:
    """Say what kind of figure the answer rests on."""
    return BOUND_MARK if any(row.is_roofline_bound for row in sweep.deployable) else "emulated estimate"
