"""Figures as people read them. Unknown stays unknown."""

import re
from collections.abc import Sequence

from neuronscope.traces.errors import InputError

NS_PER_S = 1_000_000_000
NS_PER_US = 1_000
KIB, MIB, GIB = 2**10, 2**20, 2**30
UNKNOWN = "unknown"


def is_unknown(value: float | None) -> bool:
    """Say whether a figure is unknown. Tables hold that as NaN, and records hold it as None."""
    return value is None or value != value


def format_number(value: float | None) -> str:
    """Write a figure with three significant digits, and with no exponent for everyday sizes."""
    if value is None or is_unknown(value):
        return UNKNOWN
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


def format_value(value: float | None) -> str:
    """Write a tensor's value or an error, which may be of any size."""
    if value is None or is_unknown(value):
        return UNKNOWN
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value:.3g}"


def _scaled(value: float | None, step: int, units: Sequence[str]) -> str:
    """Write a figure in the first unit that keeps it under 1,000. Each unit is `step` times the one before."""
    if value is None or is_unknown(value):
        return UNKNOWN
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value /= step
        power += 1
    number = format_number(value) if power else f"{value:.0f}"
    return f"{number} {units[power]}".rstrip()


def format_seconds(seconds: float | None) -> str:
    return _scaled(None if seconds is None else seconds * NS_PER_S, 1000, ("ns", "µs", "ms", "s"))


def format_bytes(size_bytes: float | None) -> str:
    return _scaled(size_bytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_flops(flops: float | None) -> str:
    return _scaled(flops, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"))


def format_bandwidth(bytes_per_s: float | None) -> str:
    return _scaled(bytes_per_s, 1000, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def format_count(count: float | None) -> str:
    return _scaled(count, 1000, ("", "k", "M", "B", "T"))


def format_share(fraction: float | None) -> str:
    if fraction is None or is_unknown(fraction):
        return UNKNOWN
    if 0 < fraction < 0.0005:
        return "<0.1%"
    # A share just short of the whole keeps a decimal, or it would read as 100% beside a remainder of 0.3%.
    needs_decimal = abs(fraction) < 0.0995 or 0.995 <= fraction < 0.9995
    return f"{fraction:.1%}" if needs_decimal else f"{fraction:.0%}"


def format_usd(usd: float | None) -> str:
    return UNKNOWN if is_unknown(usd) else f"${format_number(usd)}"


def plural(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 batch` or `1,024 batches`."""
    if count == 1:
        return f"{count:,} {noun}"
    ending = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{ending}"


def describe_nodes(instance: str, nodes: int) -> str:
    """Name what is rented, as in `trn1.32xlarge` or `32 × trn1.32xlarge`."""
    return instance if nodes == 1 else f"{nodes:,} × {instance}"


_SECONDS_IN = {"us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "msec": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60}


def parse_seconds(flag: str, text: str, *, bare_unit: str = "") -> float:
    """Read a time such as `30ms`, `30 ms` or `0,5 s`. A number alone is in `bare_unit`, if one is given.

    A comma before three digits is refused, since it could just as well separate thousands.
    """
    found = re.fullmatch(r"([0-9]*(?:\.|,(?![0-9]{3}))?[0-9]+)\s*(\D*)", text.strip().lower())
    seconds = 0.0
    if found:
        number, unit = found.groups()
        seconds = float(number.replace(",", ".")) * _SECONDS_IN.get(unit or bare_unit, 0)
    if not 0 < seconds <= 86_400:
        raise InputError(f"{flag} takes a time with its unit, such as 30ms or 1.5s, and not '{text}'.")
    return seconds


_COUNT_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
MAX_COUNT = 10**18


def parse_count(flag: str, text: str) -> int:
    """Read a count such as `1.5T`, `300 B`, `2e12` or `1,000,000`. A comma before three digits separates thousands."""
    plain = re.sub(r"_|,(?=[0-9]{3}(?![0-9]))", "", text.strip().lower()).replace(",", ".")
    found = re.fullmatch(r"([0-9]{0,19}\.?[0-9]{1,19}(?:e\+?[0-9]{1,2})?)\s*([kmbgt]?)", plain)
    count = round(float(found[1]) * _COUNT_SUFFIXES[found[2]]) if found else 0
    if not 0 < count <= MAX_COUNT:
        raise InputError(f"{flag} takes a count up to 1e18, such as 300B, 1.5T or 2e12, and not '{text}'.")
    return count


def parse_share(flag: str, text: str, largest: float = 1) -> float:
    """Read a share such as `0.7` or `70%`."""
    found = re.fullmatch(r"([0-9]*[.,]?[0-9]+(?:e[+-]?[0-9]{1,2})?)\s*(%?)", text.strip().lower())
    share = None
    if found:
        number, percent_sign = found.groups()
        share = float(number.replace(",", "."))
        if percent_sign:
            share /= 100
    if share is None or not 0 <= share <= largest:
        raise InputError(f"{flag} takes a share from 0 to {largest:g}, such as 0.05 or 5%, and not '{text}'.")
    return share
