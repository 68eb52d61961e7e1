"""The table of operators, which the user can sort and search."""

from typing import Any, ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.coordinate import Coordinate
from textual.message import Message
from textual.widgets import DataTable, Input

from neuronscope.viewer.terminal.blocks import shorten
from neuronscope.viewer.top.rows import Row

_CELL_PADDING = 2
_WANTED_MODULE_WIDTH = 18
_LEAST_MODULE_WIDTH = 7


class _Column(NamedTuple):
    title: Text
    width: int


def _aligned(shown: str | Text, width: int) -> Text:
    """Align a figure to the right, or shorten words to fit their column."""
    if isinstance(shown, Text):
        return shorten(shown, width)
    return Text(shown, justify="right")


class OperatorTable(Vertical):
    """A table with a search box. On a narrow screen it drops columns from the right, and shortens module paths."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "clear_search", show=False)]

    class Changed(Message):
        """The table posts this message whenever the row under the cursor may have changed."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._rows: list[Row] = []
        self.shown: list[Row] = []
        """These are the rows that match the search, in the order in which they are shown."""
        self._headers: list[str] = []
        self._drawn_columns: list[_Column] = []
        self._drawn_cells: list[list[Text]] = []
        self._sort_column = 0
        self._is_reversed = False
        self.table: DataTable[Text] = DataTable(cursor_type="row", cursor_foreground_priority="renderable")
        self.search = Input(placeholder="Search; Enter keeps it, Esc clears it", compact=True)
        self.search.display = False

    def compose(self) -> ComposeResult:
        yield self.search
        yield self.table

    def show(self, rows: list[Row]) -> None:
        if rows != self._rows:
            self._rows = rows
            self._fill()

    @property
    def current(self) -> Row | None:
        """Return the row under the cursor."""
        if not self.shown:
            return None
        return self.shown[min(self.table.cursor_row, len(self.shown) - 1)]

    def _fill(self, *, keep_place: bool = True) -> None:
        """Draw the rows again. With `keep_place`, the cursor follows its row, unless it is at the top."""
        followed_row = self.current if keep_place and self.table.cursor_row > 0 else None
        widths = self._column_widths()
        self._headers = list(widths)
        self.post_message(self.Changed())
        if not self._rows:
            self.shown = []
            self._replace_table([], [])
            return

        sort_by = self._headers[self._sort_column % len(self._headers)]
        # Figures start with the largest, and words in alphabetical order.
        is_figure = self._rows[0].cells[sort_by].is_figure
        descending = not is_figure if self._is_reversed else is_figure
        self.shown = self._matching_rows(sort_by, descending=descending)

        columns = self._columns(widths, sort_by, descending=descending)
        cells = [[_aligned(row.cells[name].shown, width) for name, width in widths.items()] for row in self.shown]
        if keep_place and columns == self._drawn_columns and len(cells) == len(self._drawn_cells):
            self._update_changed_cells(cells)
        else:
            self._replace_table(columns, cells)
        if followed_row is not None:
            keys = [row.key for row in self.shown]
            self.table.move_cursor(row=keys.index(followed_row.key) if followed_row.key in keys else 0)

    def _column_widths(self) -> dict[str, int]:
        """Return the width of each column that fits. Those up to Bound always stay, and Module gets what is left."""
        if not self._rows:
            return {}
        spare_width = (self.size.width or self.app.size.width) - 4
        widths: dict[str, int] = {}
        for name in self._rows[0].cells:
            title_width = len(name) + 1  # The title may get an arrow.
            width = max(title_width, *(len(row.cells[name].shown) for row in self._rows))
            is_optional = "Bound" in widths
            if is_optional and spare_width - width - _CELL_PADDING < _WANTED_MODULE_WIDTH:
                break
            widths[name] = width
            if name != "Module":
                spare_width -= width + _CELL_PADDING
        widths["Module"] = max(min(widths["Module"], spare_width), _LEAST_MODULE_WIDTH)
        return widths

    def _matching_rows(self, sort_by: str, *, descending: bool) -> list[Row]:
        """Return the rows that match the search, sorted. Unknown values come last in either direction."""
        words = self.search.value.lower().split()
        matching = [row for row in self._rows if row.matches(words)]
        known = [row for row in matching if row.cells[sort_by].value is not None]
        unknown = [row for row in matching if row.cells[sort_by].value is None]
        return sorted(known, key=lambda row: row.cells[sort_by].value, reverse=descending) + unknown

    def _columns(self, widths: dict[str, int], sort_by: str, *, descending: bool) -> list[_Column]:
        arrow = "↓" if descending else "↑"
        columns = []
        for name, width in widths.items():
            title = name + arrow if name == sort_by else name
            # A title is aligned like the cells under it.
            shown = title if self._rows[0].cells[name].is_figure else Text(title)
            columns.append(_Column(_aligned(shown, width), width))
        return columns

    def _update_changed_cells(self, cells: list[list[Text]]) -> None:
        """Most refreshes change a few figures, or none, so only those cells are touched."""
        for row_index, (row, drawn_row) in enumerate(zip(cells, self._drawn_cells, strict=True)):
            for column_index, cell in enumerate(row):
                if cell != drawn_row[column_index]:
                    self.table.update_cell_at(Coordinate(row_index, column_index), cell)
        self._drawn_cells = cells

    def _replace_table(self, columns: list[_Column], cells: list[list[Text]]) -> None:
        self._drawn_columns = columns
        self._drawn_cells = cells
        self.table.clear(columns=True)
        for column in columns:
            self.table.add_column(column.title, width=column.width)
        self.table.add_rows(cells)

    def sort_by_next_column(self) -> None:
        self._sort_column += 1
        self._is_reversed = False
        self._fill(keep_place=False)

    def reverse(self) -> None:
        self._is_reversed = not self._is_reversed
        self._fill(keep_place=False)

    def start_search(self) -> None:
        self.search.display = True
        self.search.focus()

    def action_clear_search(self) -> None:
        self.search.value = ""
        self.search.display = False
        self.table.focus()

    def on_resize(self) -> None:
        self._fill()

    def on_data_table_row_highlighted(self) -> None:
        self.post_message(self.Changed())

    def on_input_changed(self) -> None:
        self._fill(keep_place=False)

    def on_input_submitted(self) -> None:
        self.search.display = bool(self.search.value)
        self.table.focus()

    def on_data_table_header_selected(self, event: DataTable.HeaderSelected) -> None:
        """A click on a title sorts by its column, and a second click reverses the order."""
        is_sorted_by_it = event.column_index == self._sort_column % len(self._headers)
        self._is_reversed = is_sorted_by_it and not self._is_reversed
        self._sort_column = event.column_index
        self._fill(keep_place=False)
