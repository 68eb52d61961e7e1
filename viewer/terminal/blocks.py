"""Building blocks for everything that is printed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

MAX_WIDTH = 110
INDENT = 2
DIRECTION_STYLES = {"better": "green", "worse": "red", "neither": "dim"}

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_COLUMN_GAP = 2
_HEADER_LINES = 2
_LEAST_SHRUNK_WIDTH = 8


def plain(text: object, style: str = "") -> Text:
    """Wrap a user's text, so that it has no markup and no control characters that a terminal would obey."""
    return Text(_CONTROL_CHARACTER.sub(_escape, str(text)), style)


def _escape(match: re.Match[str]) -> str:
    """Spell a control character as Python does in a string literal."""
    return match[0].encode("unicode_escape").decode()


def make_console(*, stderr: bool = False, **settings: object) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False, **settings)  # type: ignore[arg-type]
    console.width = min(console.width, MAX_WIDTH) if console.is_terminal else MAX_WIDTH
    return console


def make_table(*columns: Column) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim", collapse_padding=True
    )


def number_column(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def indented(body: RenderableType) -> Padding:
    return Padding(body, (0, 0, 0, INDENT), expand=False)


def section(title: str, *body: RenderableType) -> Group:
    return Group(Text(), Text(title, "bold"), indented(Group(*body)))


def figure_grid(rows: Iterable[tuple[str, str, str]]) -> Padding:
    """Lay out rows that each hold a name, a figure and a remark."""
    grid = Table.grid(Column(no_wrap=True), Column(style="bold", no_wrap=True), Column(style="dim"), padding=(0, 2))
    for row in rows:
        grid.add_row(*map(plain, row))
    return indented(grid)


def bullets(lines: list[Text], marker: str = "•") -> Table:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for line in lines:
        grid.add_row(marker, line)
    return grid


def shorten(text: Text, width: int) -> Text:
    """Cut the start off a text that is too wide, because a module's path says most at its end."""
    if len(text) <= width:
        return text
    return Text("…", "dim") + text[len(text) - width + 1 :]


def fitted_table(rows: Sequence[Mapping[str, object]], width: int, *, shrink: str) -> Table:
    """Make a table with one line for each row. The column `shrink` is shortened so that the table fits `width`.

    Each row holds its cells by their headers. Plain strings are figures, and align right.
    """
    if not rows:
        return make_table()
    columns = []
    spare_width = width
    for header, first_cell in rows[0].items():
        columns.append(number_column(header) if isinstance(first_cell, str) else Column(header, no_wrap=True))
        if header != shrink:
            widest_cell = max(len(str(row[header])) for row in rows)
            spare_width -= max(len(header), widest_cell) + _COLUMN_GAP

    table = make_table(*columns)
    for row in rows:
        cells = {header: cell if isinstance(cell, Text) else Text(str(cell)) for header, cell in row.items()}
        cells[shrink] = shorten(cells[shrink], max(spare_width, _LEAST_SHRUNK_WIDTH))
        table.add_row(*cells.values())
    return table


@dataclass(frozen=True)
class RemarkedTable:
    """A table from `fitted_table`, in which each row may have a remark under it that runs across the columns."""

    table: Table
    remarks: Sequence[Text | None]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = console.render_lines(self.table, options.update(height=None), pad=False)
        for line, remark in zip(lines, [*[None] * _HEADER_LINES, *self.remarks], strict=False):
            yield from line
            yield Segment.line()
            if remark:
                yield remark
