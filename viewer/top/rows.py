"""A row of an operator table, and the cells that the live view and the explorer both have."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.text import Text

from neuronscope.traces.units import format_number
from neuronscope.viewer.terminal.blocks import plain, shorten
from neuronscope.viewer.wording.labels import CAUSE_COLOURS, counted_op


class Cell(NamedTuple):
    value: Any
    """The table sorts by this value. None is unknown, and sorts last."""
    shown: str | Text
    """A plain string is a figure, and aligns right. A `Text` holds words, and aligns left."""

    @property
    def is_figure(self) -> bool:
        return isinstance(self.shown, str)


@dataclass(frozen=True, slots=True)
class Row:
    key: Hashable
    """The key identifies the row from one refresh to the next, so that the cursor can follow it."""
    cells: dict[str, Cell]
    """Each cell is stored under the name of its column."""

    def matches(self, words: list[str]) -> bool:
        """Return whether the row holds all of these lower-case words. Numbers are not searched."""
        searched = [f"{cell.value} {cell.shown}" for cell in self.cells.values() if isinstance(cell.value, str)]
        text = " ".join(searched).lower()
        return all(word in text for word in words)


def operator_cell(op: str, count: int) -> Cell:
    return Cell(op, shorten(plain(counted_op(op, count)), 18))


def bound_cell(bound: str) -> Cell:
    return Cell(bound, Text(bound, CAUSE_COLOURS.get(bound, "yellow")))


def ridge_cell(ridge: float | None) -> Cell:
    return Cell(ridge, "-" if ridge is None else format_number(ridge))
