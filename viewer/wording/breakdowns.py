"""The bars of the first screen, and the table of a pipeline's stages, as every view shows them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from neuronscope.profiler.analysis.causes import Part, bound_times, limiter_times, step_part_times
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import OVERHEAD_ROW
from neuronscope.traces.units import format_bytes, format_seconds, format_share
from neuronscope.traces.vocabulary import Vocabulary, vocabulary_of
from neuronscope.viewer.wording import labels

_BOUND_NAMES = labels.BOUND_NAMES | {"overhead": "no bound"}
_ALSO_LIMITERS = ("communication", "overhead")
"""The limiter's bar gives these times as shares of the latency, so the bound's bar gives them no second share."""
_LEAST_LISTED_SHARE = 0.02


class Segment(NamedTuple):
    label: str
    colour: str
    time_s: float
    share: float
    shows_share: bool = True


class Breakdown(NamedTuple):
    """A bar, whose segments add up to one time."""

    title: str
    remark: str
    """The remark says what the bar shows, and what its shares are taken of."""
    segments: list[Segment]


def breakdowns(program: ProgramTables) -> list[Breakdown]:
    """Return the bars that a program has the figures for."""
    if not program.has_operators:
        return []
    words = vocabulary_of(program.record)
    device = f"{format_seconds(program.summary.device_time_s)} on the device"
    whole = f"{format_seconds(program.whole_s)} in all"
    # In PyTorch's traces, the only time without a bound or a kernel is that in which nothing ran.
    bound_names = _BOUND_NAMES | {"overhead": "idle"} if program.record.is_from_pytorch else _BOUND_NAMES
    bounds = [
        Segment(
            bound_names[part.name],
            labels.BOUND_COLOURS[part.name],
            part.time_s,
            part.share,
            shows_share=part.name not in _ALSO_LIMITERS,
        )
        for part in bound_times(program)
    ]
    bars = [Breakdown("Time by bound", f"each operator against its ridge; {device}", bounds)]
    if program.ops.loc[program.ops["op"] != OVERHEAD_ROW, "limiter"].notna().all():
        limiters = _segments(limiter_times(program), labels.LIMITER_COLOURS, words)
        bars.append(Breakdown("Time by limiter", f"what each operator waited for most; {whole}", limiters))
    colours = labels.LIMITER_COLOURS | labels.STEP_PART_COLOURS
    step_parts = [
        Segment(labels.describe_step_part(part.name), colours[part.name], part.time_s, part.share)
        for part in step_part_times(program)
    ]
    if program.record.measured:  # A recording also has work outside the passes, such as loading a batch.
        names = {"overhead": "other work, or idle"}
        step_parts = [part._replace(label=names.get(part.label, part.label)) for part in step_parts if part.time_s]
    bars.insert(0, Breakdown("Time by part of the step", whole, step_parts))
    return [bar for bar in bars if bar.segments]


def _segments(parts: Sequence[Part], colours: Mapping[str, str], words: Vocabulary) -> list[Segment]:
    return [
        Segment(labels.describe_limiter(part.name, words), colours[part.name], part.time_s, part.share)
        for part in parts
    ]


def activity_shares(program: ProgramTables) -> list[tuple[str, str]]:
    """List an emulated program's activities with their shares of the latency. The small ones are taken together."""
    if program.record.measured:
        return []
    words = vocabulary_of(program.record)
    shares = {words.activity(activity.value): program.activity_share(activity) for activity in program.activities}
    listed = {name: share for name, share in shares.items() if share >= _LEAST_LISTED_SHARE}
    if len(shares) > len(listed) + 1:
        shares = listed | {"the rest": sum(share for name, share in shares.items() if name not in listed)}
    return [(name, format_share(share)) for name, share in shares.items()]


def stage_rows(program: ProgramTables) -> list[dict[str, str]]:
    """Return a row for each stage of a pipeline, with its cells by their headers."""
    rows = []
    for stage in program.stages:
        first, last = labels.describe_module(stage.first_module), labels.describe_module(stage.last_module)
        row = {
            "Stage": str(stage.stage),
            "Busy": format_seconds(stage.busy_s),
            "Idle": format_seconds(stage.idle_s),
            "Memory": format_bytes(stage.peak_memory_bytes),
            "Operators": f"{stage.operators:,}",
            "Modules": first if first == last else f"{first} to {last}",
        }
        rows.append(row)
    return rows


def explain_stages(program: ProgramTables) -> str:
    device = format_seconds(program.summary.device_time_s)
    return f"Each stage's busy and idle times add up to {device}. The bars above average the stages."
