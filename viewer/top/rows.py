"""A row of an operator table, and the cells that the live view and the explorer both have."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.text import Text

from neuronscope.traces.units import format_bytes, format_flops
from neuronscope.viewer.terminal.blocks import plain, shorten
from neuronscope.viewer.wording.labels import BOUND_COLOURS, counted_op, describe_intensity, describe_ridge, short_op
from neuronscope.viewer.wording.operators import describe_fusion

_FUSED_MARK = "↳"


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


def operator_cell(group: Mapping[str, Any]) -> Cell:
    """A fused operator is marked, since a narrow screen has no room for the column that names its kernel."""
    name = plain(counted_op(group["op"], group["count"]).replace("_backward", "_bwd"))
    if group["fused_into"]:
        return Cell(group["op"], Text.assemble((_FUSED_MARK, "dim"), shorten(name, 17)))
    return Cell(group["op"], shorten(name, 18))


def bound_cell(bound: str) -> Cell:
    shown = "comms" if bound == "communication" else bound
    return Cell(bound, Text(shown, BOUND_COLOURS.get(bound, "yellow")))


def roofline_cells(group: Mapping[str, Any]) -> dict[str, Cell]:
    """Return the intensity and the ridge that it is compared with."""
    intensity, ridge = group["intensity"], group["ridge"]
    return {
        "Intensity": Cell(intensity, describe_intensity(intensity, ridge, group["bound"])),
        "Ridge": Cell(ridge, describe_ridge(ridge)),
    }


def work_cells(group: Mapping[str, Any]) -> dict[str, Cell]:
    """Return the two figures that the intensity divides, and the kernel that the operator rides in."""
    leader = short_op(group["fused_into"] or "")
    return {
        "FLOPs": Cell(group["roof_flops"], format_flops(group["roof_flops"]).removesuffix("FLOP").rstrip()),
        "Bytes": Cell(group["roof_bytes"], format_bytes(group["roof_bytes"])),
        "Fused into": Cell(describe_fusion(group), shorten(plain(leader), 14)),
    }
