"""Tell from their names which columns of a file of requests hold the time and the lengths."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from neuronscope.traces.errors import InputError

_UNITS_S = {
    "ms|msecs?|millis|milliseconds?": 1e-3,
    "us|μs|usecs?|micros|microseconds?": 1e-6,
    "ns|nanos?|nanoseconds?": 1e-9,
    "s|secs?|seconds?": 1.0,
    "mins?|minutes?": 60.0,
    "hours?": 3600.0,
    "days?": 86400.0,
}
_UNIT = "|".join(_UNITS_S)
_COUNT = "(?:tokens?|toks?|length|len|count|size|num|number|of|n|total|seq|sequence|usage)"
_WHEN = "(?:time|stamp|date|at|on|request|utc|unix|epoch|offset|relative|since|start|in)"


def _length_patterns(words: str, only_with_count: str) -> tuple[str, ...]:
    either = f"(?:{words}|{only_with_count})"
    return f"{_COUNT}*{either}{_COUNT}+|{_COUNT}+{either}", words


# The patterns match names with their underscores removed. Where several columns match, the earlier pattern wins.
_TIME = tuple(
    f"{_WHEN}*?(?:{words}){_WHEN}*?(?P<unit>{_UNIT})?"
    for words in ("arrival|arrived", "timestamp|datetime|ts|start|started|created|sent|received", "time|t", "date|")
)
_PROMPT = _length_patterns("prompt|input|context|prefill|isl|in", "request")
_OUTPUT = _length_patterns("output|generated|completion|decode|response|osl|out", "gen|generation|new|answer")


class Columns(NamedTuple):
    """The names of the columns that describe a request."""

    time: str
    prompt: str
    output: str
    unit_s: float | None
    """The time's unit is this many seconds, if its name gives one."""


def _matches(names: Sequence[str], patterns: tuple[str, ...]) -> list[tuple[str, re.Match[str]]]:
    for pattern in patterns:
        found = [(name, match) for name in names if name and (match := re.fullmatch(pattern, name.replace("_", "")))]
        if found:
            return found
    return []


def names_requests(names: Sequence[str]) -> bool:
    return all(_matches(names, patterns) for patterns in (_TIME, _PROMPT, _OUTPUT))


def find_columns(path: Path, names: Sequence[str]) -> Columns:
    """Pick the columns from names for which `names_requests` holds."""
    times, prompts, outputs = (_matches(names, patterns) for patterns in (_TIME, _PROMPT, _OUTPUT))
    for what, found in (("time", times), ("prompt's length", prompts), ("output's length", outputs)):
        if len(found) > 1:
            raise InputError(f"{path}: either {found[0][0]} or {found[1][0]} could be the {what}. Remove one column.")
    time, match = times[0]
    unit_s = next((size for unit, size in _UNITS_S.items() if re.fullmatch(unit, match["unit"] or "")), None)
    return Columns(time, prompts[0][0], outputs[0][0], unit_s)
