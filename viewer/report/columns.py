"""The compact form in which a table's columns reach the report's scripts."""

from collections.abc import Iterable
from typing import Any


def encode_column(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Store each distinct value once, and each cell as its position among them. Repeated layers repeat their text."""
    positions: dict[Any, int] = {}
    codes = [positions.setdefault(value, len(positions)) for value in values]
    return {"values": list(positions), "codes": codes}
