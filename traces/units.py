"""Figures as people read them. Unknown stays unknown."""

import re
from collections.abc import Sequence

from neuronscope.traces.errors import InputError

NS_PER_S = 1_000_000_000
KIB, MIB, GIB = 2**10, 2**20, 2**30
UNKNOWN = "unknown"


def is_unknown(value: float | None) -> bool:
    """Tables hold unknown as NaN, and records hold it as None."""
    return value is None or value != value


def format_number(value: float | None) -> str:
    """Three significant digits, and never an exponent for everyday sizes."""
    if value is None or is_unknown(value):
        return UNKNOWN
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


def format_value(value: float | None) -> str:
    """A tensor's value or an error, which may be of any size."""
    if value is None or is_unknown(value):
        return UNKNOWN
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value:.3g}"


def _scaled(value: float | None, step: int, units: Sequence[str]) -> str:
    if value is None or is_unknown(value):
        return UNKNOWN
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    number = format_number(value) if power else f"{value:.0f}"
    return f"{number} {units[power]}".rstrip()


def format_seconds(seconds: float | None) -> str:
    return _scaled(None if seconds is None else seconds * NS_PER_S, 1000, ("ns", "µs", "ms", "s"))


def format_bytes(size_bytes: float | None) -> str:
    return _scaled(size_bytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_flops(flops: float | None) -> str:
    return _scaled(flops, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def format_bandwidth(bytes_per_s: float | None) -> str:
    return _scaled(bytes_per_s, 1000, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def format_count(count: float | None) -> str:
    return _scaled(count, 1000, ("", "k", "M", "B", "T"))


def format_share(fraction: float | None) -> str:
    if fraction is None or is_unknown(fraction):
        return UNKNOWN
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return f"{fraction:.1%}" if abs(fraction) < 0.0995 else f"{fraction:.0%}"


def format_usd(usd: float | None) -> str:
    return UNKNOWN if is_unknown(usd) else f"${format_number(usd)}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


_SECONDS_IN = {"us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "msec": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60}


def parse_seconds(flag: str, text: str, *, bare_unit: str = "") -> float:
    """Such as `30ms`, `30 ms` or `0,5 s`. A comma before three digits could as well part thousands."""
    found = re.fullmatch(r"([0-9]*(?:\.|,(?![0-9]{3}))?[0-9]+)\s*(\D*)", text.strip().lower())
    seconds = float(found[1].replace(",", ".")) * _SECONDS_IN.get(found[2] or bare_unit, 0) if found else 0
    if not 0 < seconds <= 86_400:
        raise InputError(f"{flag} takes a time with its unit, such as 30ms or 1.5s, and not '{text}'.")
    return seconds


def parse_share(flag: str, text: str, largest: float = 1) -> float:
    """Such as `0.7` or `70%`."""
    found = re.fullmatch(r"([0-9]*[.,]?[0-9]+(?:e[+-]?[0-9]{1,2})?)\s*(%?)", text.strip().lower())
    share = float(found[1].replace(",", ".")) / (100 if found[2] else 1) if found else -1
    if not 0 <= share <= largest:
        raise InputError(f"{flag} takes a share from 0 to {largest:g}, such as 0.05 or 5%, and not '{text}'.")
    return share
