"""A row of an operator table."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from rich.text import Text

Cells = dict[str, tuple[Any, str | Text]]
"""By column: what it sorts by, and what is shown. A plain string is a figure, and aligns right."""


@dataclass(frozen=True, slots=True)
class Row:
    key: Hashable
    cells: Cells

    def matches(self, words: list[str]) -> bool:
        text = " ".join(f"{value} {shown}" for value, shown in self.cells.values() if isinstance(value, str)).lower()
        return all(word in text for word in words)
