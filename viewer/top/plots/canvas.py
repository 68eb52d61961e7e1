"""A grid of characters to draw on, and the axes that go under it."""

from rich.text import Text

from neuronscope.traces.units import NS_PER_S, format_seconds

MARGIN = 10
"""This many columns at the left of a plot hold the labels of its vertical axis."""
_COLUMNS_PER_TIME_TICK = 20


class Canvas:
    """A grid of styled characters, whose row 0 is at the bottom."""

    def __init__(self, width: int, height: int) -> None:
        self.width = max(width, 10)
        self.height = max(height, 3)
        self._cells = [[(" ", "")] * self.width for _ in range(self.height)]

    def put(self, column: int, row: int, text: str, style: str = "") -> None:
        """Write text from this column to the right. Whatever falls outside the canvas is left out."""
        for at, character in enumerate(text, column):
            if 0 <= at < self.width and 0 <= row < self.height:
                self._cells[row][at] = character, style

    def lines(self, labels_by_row: dict[int, str]) -> list[Text]:
        """Return the lines from top to bottom, each after its part of the vertical axis."""
        return [
            Text.assemble(margin(labels_by_row.get(row, "")), *self._cells[row]) for row in reversed(range(self.height))
        ]


def margin(label: str) -> Text:
    """Return the start of a line: a label and the vertical axis."""
    return Text(f"{label:>{MARGIN - 1}}│", "dim")


def horizontal_axis(width: int, labels_by_column: dict[int, str]) -> Text:
    """Centre each label on its column. A label that would touch the one before it is left out."""
    line = ""
    for column, label in sorted(labels_by_column.items()):
        start = max(min(column - len(label) // 2, width - len(label)), 0)
        if not line or start > len(line):
            line = line.ljust(start) + label
    return Text(" " * MARGIN + line, "dim")


def time_axis(width: int, start_ns: float, end_ns: float) -> Text:
    steps = max(width // _COLUMNS_PER_TIME_TICK, 1)
    span_ns = end_ns - start_ns
    # Close up, the ticks would all round to the same figure, so they count from the first one.
    is_close_up = span_ns < start_ns / 10
    labels = {0: format_seconds(start_ns / NS_PER_S)}
    for step in range(1, steps + 1):
        offset_ns = span_ns * step / steps
        if is_close_up:
            label = "+" + format_seconds(offset_ns / NS_PER_S)
        else:
            label = format_seconds((start_ns + offset_ns) / NS_PER_S)
        labels[step * width // steps] = label
    return horizontal_axis(width, labels)
