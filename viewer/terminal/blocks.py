"""Building blocks for everything that is printed."""

import re
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

MAX_WIDTH = 110


def plain(text: object, style: str = "") -> Text:
    """Users' text, with no markup and no control characters that a terminal would obey."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], str(text)), style)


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


def section(title: str, *body: RenderableType) -> Group:
    return Group(Text(), Text(title, "bold"), Padding(Group(*body), (0, 0, 0, 2), expand=False))


def figure_grid(rows: Iterable[tuple[str, str, str]]) -> Padding:
    """Each is a name, a figure and a remark."""
    grid = Table.grid(Column(no_wrap=True), Column(style="bold", no_wrap=True), Column(style="dim"), padding=(0, 2))
    for row in rows:
        grid.add_row(*map(plain, row))
    return Padding(grid, (0, 0, 0, 2), expand=False)


def bullets(lines: list[Text], marker: str = "•") -> Table:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for line in lines:
        grid.add_row(marker, line)
    return grid


def shorten(text: Text, width: int) -> Text:
    """A module's path says most at its end."""
    return text if len(text) <= width else Text("…", "dim") + text[len(text) - width + 1 :]


def fitted_table(rows: Sequence[Mapping[str, object]], width: int, *, shrink: str) -> Table:
    """One line a row: the column `shrink` gives way. Plain strings are figures, and align right."""
    headers = list(rows[0]) if rows else []
    others = [max(len(header), *(len(str(row[header])) for row in rows)) + 2 for header in headers if header != shrink]
    table = make_table(
        *(number_column(name) if isinstance(rows[0][name], str) else Column(name, no_wrap=True) for name in headers)
    )
    for row in rows:
        cells = {name: cell if isinstance(cell, Text) else Text(str(cell)) for name, cell in row.items()}
        table.add_row(*(cells | {shrink: shorten(cells[shrink], max(width - sum(others), 8))}).values())
    return table
