"""Turn a column of dates and clock times into seconds. Where two readings give different gaps, neither is taken."""

import re
import unicodedata
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neuronscope.traces.errors import InputError

HOUR_S = 3600
DAY_S = 24 * HOUR_S
_STAMP = re.compile(
    r"(?P<date>.*?)[ t,:]*(?<!\d)(?P<first>\d\d?):(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d))?(?P<fraction>[.,]\d+)?"
    r" *(?P<half>[ap]\.?m\.?)? *(?:z|utc|gmt)? *(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?: utc)?"
)
_APACHE_YEAR = re.compile(r"(?<=/\d{4}):")
_DATE_FORMATS = (
    *("%Y %m %d", "%Y%m%d", "%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y", "%y %m %d"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%a %d %b %Y", "%A %B %d %Y", "%A %d %B %Y"),
)
_REMEDY = "Write times as seconds, or as 2024-01-31 18:15:46.680 (in a spreadsheet, yyyy-mm-dd hh:mm:ss.000)."


class _Stamp(NamedTuple):
    date: str
    """The date's parts have spaces between them. It is empty for a clock time alone."""
    clock_s: float
    has_hours: bool
    has_seconds: bool


def _stamp_of(cell: str) -> _Stamp | None:
    found = _STAMP.fullmatch(_APACHE_YEAR.sub(" ", unicodedata.normalize("NFKC", cell).lower()))
    if not found:
        return None
    date = " ".join(re.findall(r"[^\W_]+", found["date"]))
    first, second = int(found["first"]), int(found["second"])
    fraction = float((found["fraction"] or "0").replace(",", "."))
    if found["fraction"] and not found["third"]:
        # Excel shows a time with a fraction of a second as mm:ss.0, and saves what it shows.
        return _Stamp(date, 60 * first + second + fraction, has_hours=False, has_seconds=True)
    if found["half"]:
        first = first % 12 + (12 if found["half"].startswith("p") else 0)
    clock_s = HOUR_S * first + 60 * second + int(found["third"] or 0) + fraction
    if found["sign"]:
        offset_s = HOUR_S * int(found["hours"]) + 60 * int(found["minutes"] or 0)
        clock_s += -offset_s if found["sign"] == "+" else offset_s
    return _Stamp(date, clock_s, has_hours=True, has_seconds=bool(found["third"]))


def _day_of(date: str, date_format: str) -> int | None:
    try:
        return datetime.strptime(date, date_format).toordinal()
    except ValueError:
        return None


def _days(path: Path, cells: dict[int, str], stamps: dict[int, _Stamp]) -> dict[str, int]:
    """Number the dates from the first row's. One format must fit them all, and all that fit must agree."""
    first_lines: dict[str, int] = {}
    for line, stamp in stamps.items():
        first_lines.setdefault(stamp.date, line)
    readings: dict[str, list[int]] = {date_format: [] for date_format in _DATE_FORMATS}
    for date, line in first_lines.items():
        for date_format in list(readings):
            day = _day_of(date, date_format)
            if day is None:
                del readings[date_format]
            else:
                readings[date_format].append(day)
        if not readings:
            raise InputError(f"{path}, line {line}: '{cells[line]}' is not a date like the file's others. {_REMEDY}")
    days = {}
    for position, (date, line) in enumerate(first_lines.items()):
        days[date], *others = {reading[position] - reading[0] for reading in readings.values()}
        if others:
            raise InputError(f"{path}, line {line}: it is not clear which is the day in '{cells[line]}'. {_REMEDY}")
    return days


def _unwrapped(path: Path, cells: dict[int, str], times_s: np.ndarray, period_s: int) -> np.ndarray:
    """Carry times with no date past midnight, or those with no hour past the hour, where the rows run across it."""
    steps_s = np.abs(np.diff(times_s))
    unclear = np.flatnonzero((steps_s > period_s / 2) & (steps_s < period_s * 23 / 24))
    if unclear.size:
        line = list(cells)[unclear[0] + 1]
        missing = "day" if period_s == DAY_S else "hour"
        raise InputError(f"{path}, line {line}: it is not clear in which {missing} '{cells[line]}' lies. {_REMEDY}")
    return np.unwrap(times_s, period=period_s)


def clock_times_s(path: Path, cells: dict[int, str]) -> np.ndarray:
    """Return the seconds of each cell, from an arbitrary start. The cells are given by line."""
    stamps: dict[int, _Stamp] = {}
    for line, cell in cells.items():
        stamp = _stamp_of(cell)
        if stamp is None:
            raise InputError(f"{path}, line {line}: '{cell}' is not a time. {_REMEDY}")
        stamps[line] = stamp
    first_line, first = next(iter(stamps.items()))
    for line, stamp in stamps.items():
        if stamp.has_hours != first.has_hours or not (stamp.date or stamp.has_seconds):
            raise InputError(f"{path}, line {line}: '{cells[line]}' may start with hours or minutes. {_REMEDY}")

    times_s = np.array([stamp.clock_s for stamp in stamps.values()])
    if not any(stamp.date for stamp in stamps.values()):
        return _unwrapped(path, cells, times_s, DAY_S if first.has_hours else HOUR_S)
    days = _days(path, cells, stamps)
    times_s += [DAY_S * days[stamp.date] for stamp in stamps.values()]
    if not any(stamp.has_seconds for stamp in stamps.values()) and len(np.unique(times_s)) < len(times_s):
        raise InputError(
            f"{path}, line {first_line}: '{cells[first_line]}' has no seconds, so each minute's requests would "
            f"arrive at once. {_REMEDY}"
        )
    return times_s
