"""The comparison of two programs or jobs, in words."""

import math

from neuronscope.profiler.analysis.diff import HOST_ROW, OVERLAP_ROW, Diff, is_roofline_bound, steps_in
from neuronscope.profiler.analysis.job_diff import JobDiff
from neuronscope.profiler.analysis.like_for_like import is_device_profile, origin_of, unlike_flops_ratio
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.recorded import uncounted_matmuls_s
from neuronscope.profiler.analysis.step_diff import StepDiff
from neuronscope.traces.units import (
    NS_PER_S,
    UNKNOWN,
    format_bytes,
    format_flops,
    format_number,
    format_seconds,
    format_share,
    format_usd,
    plural,
)
from neuronscope.traces.vocabulary import NEURON, NEUTRAL, Vocabulary, vocabulary_of
from neuronscope.viewer.wording.breakdowns import Breakdown, breakdowns
from neuronscope.viewer.wording.contest import BOUND_MARK, ONLY_A_BOUND, describe_band, describe_contest
from neuronscope.viewer.wording.figures import ComparedFigure, Formatter, compared_figure, describe_ratio
from neuronscope.viewer.wording.job import describe_calls, name_modules
from neuronscope.viewer.wording.prices import NOT_COMPARABLE, describe_price
from neuronscope.viewer.wording.settings import describe_workload

_ROW_MEANINGS = {
    HOST_ROW: "is the launch, and the copies of inputs and outputs",
    OVERLAP_ROW: "takes off the time in which a pipeline's stages work at once",
}


def _sides(diff: Diff) -> dict[str, ProgramTables]:
    return {"A": diff.before, "B": diff.after}


def name_sides(diff: Diff, usual: tuple[str, str]) -> tuple[str, str]:
    """Name an estimate and a measurement as such. Any other pair keeps a view's `usual` names."""
    first, second = ("Measured" if origin_of(side) == "measured" else "Estimated" for side in _sides(diff).values())
    return usual if first == second else (first, second)


def _describe_run(side: ProgramTables) -> str:
    is_export = side.record.measured is not None and origin_of(side) == "emulated"
    return "exported from an estimate" if is_export else describe_workload(side)


def describe_sides(diff: Diff) -> list[tuple[str, ProgramTables, str]]:
    """Return what each side ran, with its main program and the words for its workload."""
    if not isinstance(diff, JobDiff):
        return [(side.record.name, side, _describe_run(side)) for side in _sides(diff).values()]
    return [(name_modules(job), job.main, describe_calls(job)) for job in diff.jobs]


def subject_of(diff: Diff) -> str:
    """Name the time that is compared."""
    if isinstance(diff, JobDiff):
        return "the job's time" if diff.knows_host else "the job's device time"
    if isinstance(diff, StepDiff):
        return "the mean step" if diff.knows_host else "the mean step's device time"
    return "latency" if diff.knows_host else "device time"


def _words(diff: Diff) -> Vocabulary:
    before, after = vocabulary_of(diff.before.record), vocabulary_of(diff.after.record)
    return before if before.core_title == after.core_title else NEUTRAL


def _describe_emulated_cause(cause: str, words: Vocabulary) -> str:
    """Name a cause as the kind of limiter that it is, so that it is not taken for the bound of the same name."""
    names = {
        "compute": f"{words.all_engines}' time",
        "memory": f"waiting for {words.parts['dma']}",
        "overhead": "host and idle time",
    }
    return names.get(cause, cause)


def verdict(diff: Diff) -> str:
    """Say how the time changed, and what keeps the two sides from being compared as they stand."""
    sentence = _describe_time_change(diff)
    bounds = [side for side in _sides(diff).values() if is_roofline_bound(side)]
    if len(bounds) == 1:
        return f"{sentence} The time on {bounds[0].record.hardware.instance} is only {ONLY_A_BOUND}."
    if diff.latencies_overlap:
        return f"{sentence} The error bands of the two latencies overlap too much to tell."
    if ratio := unlike_flops_ratio(diff.before, diff.after):
        larger = diff.after if ratio > 1 else diff.before
        side, other = ("profile", "estimate") if is_device_profile(larger) else ("estimate", "profile")
        return (
            f"{sentence} They may not be the same graph: the {side} has {format_number(max(ratio, 1 / ratio))} times "
            f"the {other}'s FLOPs on a core. Check the model, its shapes and --tp."
        )
    return sentence


def _describe_time_change(diff: Diff) -> str:
    subject = subject_of(diff).capitalize()
    before_ns, after_ns = diff.times_ns
    before = format_seconds(before_ns / NS_PER_S)
    after = format_seconds(after_ns / NS_PER_S)
    if not diff.latency_change:
        return f"{subject} is the same: {after}."

    direction = "higher" if diff.latency_change > 0 else "lower"
    cause = diff.main_cause
    if cause and not diff.has_measurement:
        cause = _describe_emulated_cause(cause, _words(diff))
    mostly = f", mostly in {cause}" if cause else ""
    size = format_share(abs(diff.latency_change))
    if diff.latency_change >= 1:  # From a doubling on, the table gives a factor too.
        size = describe_ratio(1 + diff.latency_change)
    change = f"{size} {direction}"
    first, second = name_sides(diff, ("A", "B"))
    if first == "A":
        sentence = f"{subject} is {change}, {before} to {after}{mostly}."
    else:
        sentence = (
            f"{subject} is {change} as {second.lower()} than as {first.lower()}, {after} against {before}{mostly}."
        )
        first, second = f"the {first.lower()} side", f"the {second.lower()} one"
    before_steps, after_steps = diff.steps
    if before_steps != after_steps and not isinstance(diff, StepDiff):
        sentence += f" They are not alike: {first} holds {plural(before_steps, 'step')}, and {second} {after_steps}."
    if isinstance(diff, JobDiff) and diff.new_tokens and diff.new_tokens[0] != diff.new_tokens[1]:
        sentence += f" They are not alike: A made {plural(diff.new_tokens[0], 'token')}, and B {diff.new_tokens[1]:,}."
    return sentence


def describe_origins(diff: Diff) -> str:
    first, second = (BOUND_MARK if is_roofline_bound(side) else origin_of(side) for side in _sides(diff).values())
    if first != second:
        pair = f"{first} against {second}"
        return pair.replace("emulated", "estimated") if "measured" in pair else pair
    return f"both {first}s" if first == BOUND_MARK else f"both {first}"


def compare_devices(diff: Diff) -> list[str]:
    """For two devices, say which is cheaper, how many operators gain and lose, and why bounds change."""
    if not diff.compares_devices:
        return []
    lines = []
    if diff.contest:
        lines.append(describe_contest(diff.contest, f"million {diff.unit}"))
        lines += [_describe_idle_cores(side) for side in _sides(diff).values() if side.record.idle_cores]
    if not diff.ops.empty:
        lines.append(_describe_tally(diff))
    return lines


def _describe_idle_cores(side: ProgramTables) -> str:
    hardware = side.record.hardware
    cores = plural(hardware.cores or 0, vocabulary_of(side.record).core)
    idle = side.record.idle_cores
    return f"{hardware.instance} is paid for whole, but leaves {idle} of its {cores} idle; --dp adds replicas."


def _describe_tally(diff: Diff) -> str:
    faster, slower, changed_bound = diff.tally
    instance = diff.after.record.hardware.instance
    sentence = (
        f"Operators on {instance}: {faster:,} faster, {slower:,} slower, and {changed_bound:,} with another bound."
    )
    before, after = diff.before.weight_matmuls, diff.after.weight_matmuls
    if changed_bound and before and after and before.ridge != after.ridge:
        sentence += (
            f" The matmuls' ridge moves from {format_number(before.ridge)} to {format_number(after.ridge)} FLOP/byte."
        )
    return sentence


def describe_change(change_s: float) -> str:
    """Give a change in time with its sign."""
    size = format_seconds(abs(change_s))
    if change_s > 0:
        return f"+{size}"
    if change_s < 0:
        return f"-{size}"
    return size


def describe_time(time_s: float | None) -> str:
    """Give an operator's time on one side, or a dash if that side lacks the operator."""
    return "-" if time_s is None else format_seconds(time_s)


def explain_matching(diff: Diff) -> str | None:
    """Explain why operators are not listed module by module, if they are not."""
    if not diff.has_operators:
        return "A summary has no operators. AWS's Parquet export has, and is compared by kind of operator."
    if diff.is_by_type:
        return "The two name their modules differently, so operators are matched by kind."
    if diff.ops.empty:
        return "No operator's time or bound changed."
    return None


def explain_terms(diff: Diff) -> str | None:
    """Say how an estimate was restated to stand beside AWS's profile, or a recording to stand beside one step."""
    if isinstance(diff, StepDiff):
        counts = " and ".join(map(str, diff.steps))
        return f"The sides hold {counts} steps, so each side's times and FLOPs are divided by its own number."
    sides = _sides(diff).values()
    if not any(map(is_device_profile, sides)) or all(side.record.measured for side in sides):
        return None
    (estimate,) = (side.record for side in sides if side.record.measured is None)
    core = "one core of the slowest stage" if estimate.stages > 1 else "one core"
    return (
        f"Both sides are as AWS's profiler counts: one call on {core}, without the host, with MFU against the BF16 "
        "peak and MBU against a whole HBM stack."
    )


def explain_total(diff: Diff) -> str | None:
    """Say what the rows add up to, and what those that are not operators stand for."""
    if diff.ops.empty:
        return None
    sentences = [f"The changes add up to {describe_change(diff.change_s)}."]
    meanings = _ROW_MEANINGS
    if diff.has_measurement:
        meanings = meanings | {HOST_ROW: "is the time before the device's first work and after its last"}
    for name, meaning in meanings.items():
        if (diff.ops["op"] == name).any():
            sentences.append(f"{name} {meaning}.")
    return " ".join(sentences)


def paired_breakdowns(diff: Diff) -> list[tuple[str, Breakdown]]:
    """Return the bars of both sides with their side's name, so that bars of one kind lie together."""
    if isinstance(diff, JobDiff):  # The bars divide one call.
        return []
    sides = zip(name_sides(diff, ("Before", "After")), _sides(diff).values(), strict=True)
    bars = [
        (name, _of_mean_step(bar, steps_in(side)) if isinstance(diff, StepDiff) else bar)
        for name, side in sides
        for bar in breakdowns(side)
        if diff.knows_host or _is_of_device(bar, side)
    ]
    titles = [bar.title for _, bar in bars]
    if not diff.knows_host:
        bars = [(name, bar) for name, bar in bars if titles.count(bar.title) == 2]
    return sorted(bars, key=lambda item: titles.index(item[1].title))


def _of_mean_step(bar: Breakdown, steps: int) -> Breakdown:
    segments = [segment._replace(time_s=segment.time_s / steps) for segment in bar.segments]
    return Breakdown(bar.title, f"the mean of {steps} steps", segments) if steps > 1 else bar


def _is_of_device(bar: Breakdown, side: ProgramTables) -> bool:
    """Tell whether a bar divides the device's time alone, and holds none of the host's."""
    return math.isclose(sum(segment.time_s for segment in bar.segments), side.summary.device_time_s, rel_tol=1e-6)


def explain_prices(diff: Diff) -> str | None:
    """Say what the costs rest on, if any are shown."""
    sides = diff.before.record.hardware, diff.after.record.hardware
    rates = dict.fromkeys(
        f"{side.instance} at {describe_price(side)}" for side in sides if side.usd_per_hour is not None
    )
    if diff.has_measurement or not rates:
        return None
    sentence = f"Costs are for {', and '.join(rates)}."
    return f"{sentence} {NOT_COMPARABLE}" if diff.mixes_price_kinds else sentence


def module_rows(diff: Diff) -> list[ComparedFigure]:
    """Return the time of each module that two jobs called, if there are several."""
    modules = diff.modules if isinstance(diff, JobDiff) else {}
    return [compared_figure(name, comparison, describe_time) for name, comparison in modules.items()]


def _format_count(count: float | None) -> str:
    return UNKNOWN if count is None else f"{count:,}"


def figure_rows(diff: Diff) -> list[ComparedFigure]:
    """Return the headline figures. Where a side is measured, the lanes' busy times follow them."""
    unit = diff.unit or "items"
    words = _words(diff)
    names_and_formatters: dict[str, tuple[str, Formatter]] = {
        "time_s": ("Whole job", format_seconds),
        "latency_s": ("Latency", format_seconds),
        "ttft_s": ("First token", format_seconds),
        "tpot_s": ("Each token", format_seconds),
        "calls": ("Calls", _format_count),
        "compilations": ("Compilations", _format_count),
        "usd_per_thousand": ("Cost per 1,000 jobs", format_usd),
        "device_time_s": ("Device time", format_seconds),
        "model_flops": ("Model FLOPs", format_flops),
        "hbm_bytes": (f"{words.memory[0].upper()}{words.memory[1:]} traffic", format_bytes),
        "throughput_per_s": (f"{unit.capitalize()} a second", format_number),
        "usd_per_million": ("Cost per million", format_usd),
        "mfu": ("MFU", format_share),
        "mbu": ("MBU", format_share),
        "peak_memory_bytes": ("Memory", format_bytes),
    }
    rows = []
    for figure, comparison in diff.figures.items():
        name, formatter = names_and_formatters[figure]
        if figure in ("model_flops", "mfu") and any(map(uncounted_matmuls_s, _sides(diff).values())):
            name += " of matmuls with shapes"
        rows.append(compared_figure(name, comparison, formatter))
    if diff.compares_devices:
        before, after = (
            describe_band(band, is_bound=is_roofline_bound(side))
            for band, side in zip(diff.error_bands, _sides(diff).values(), strict=True)
        )
        rows.insert(1, ComparedFigure("Error band", before, after, change="", direction="neither"))
    if diff.has_measurement:
        for lane, comparison in diff.busy_times_s.items():
            rows.append(
                compared_figure(f"{words.lanes.get(lane, NEURON.lanes[lane])} busy", comparison, format_seconds)
            )
    return rows
