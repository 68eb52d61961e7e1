"""The parts that the live view and the trace explorer share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.coordinate import Coordinate
from textual.message import Message
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import DataTable, Input, Static, Tree

from neuronscope.viewer.terminal.blocks import plain, shorten
from neuronscope.viewer.top.rows import Row


class Drawing(Widget):
    """Drawn afresh for whatever size it has."""

    def __init__(self, draw: Callable[[int, int], RenderableType], **settings: Any) -> None:
        super().__init__(**settings)
        self._draw = draw

    def render(self) -> RenderableType:
        return self._draw(self.size.width or self.app.size.width, self.size.height)


def lines(texts: Sequence[Text]) -> Text:
    return Text("\n", no_wrap=True, overflow="ellipsis").join(texts)


class OperatorTable(Vertical):
    """Sortable and searchable. Columns at the right give way on a narrow screen, and the module's path shortens."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "clear_search", show=False)]
    _LEAST_MODULE_WIDTH = 18

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._rows: list[Row] = []
        self.shown: list[Row] = []
        self._headers: list[str] = []
        self._drawn: tuple[list[tuple[Text, int]], list[list[Text]]] = [], []
        self._sort_column, self._is_reversed = 0, False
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
        return self.shown[min(self.table.cursor_row, len(self.shown) - 1)] if self.shown else None

    class Changed(Message):
        """The row under the cursor may be another."""

    def _column_widths(self) -> dict[str, int]:
        room, widths = (self.size.width or self.app.size.width) - 4, dict[str, int]()
        for name in self._rows[0].cells if self._rows else ():
            width = max(len(name) + 1, *(len(row.cells[name][1]) for row in self._rows))
            if "Bound" in widths and room - width - 2 < self._LEAST_MODULE_WIDTH:
                break
            widths[name] = width
            room -= (width + 2) * (name != "Module")
        return widths | {"Module": max(min(widths["Module"], room), 7)} if widths else widths

    def _fill(self, *, keep_place: bool = True) -> None:
        kept, widths = self.current if keep_place and self.table.cursor_row else None, self._column_widths()
        self._headers, self.shown = list(widths), []
        self.post_message(self.Changed())
        if not widths:
            self._drawn = [], []
            self.table.clear(columns=True)
            return
        first, by = self._rows[0].cells, self._headers[self._sort_column % len(widths)]
        descending = isinstance(first[by][1], str) != self._is_reversed
        matching = [row for row in self._rows if row.matches(self.search.value.lower().split())]
        known = [row for row in matching if row.cells[by][0] is not None]
        self.shown = sorted(known, key=lambda row: row.cells[by][0], reverse=descending)
        self.shown += [row for row in matching if row.cells[by][0] is None]

        def cell(name: str, shown: str | Text) -> Text:
            return shorten(shown, widths[name]) if isinstance(shown, Text) else Text(shown, justify="right")

        titles = {name: name + ("↓" if descending else "↑") * (name == by) for name in widths}
        columns = [
            (cell(name, title if isinstance(first[name][1], str) else Text(title)), widths[name])
            for name, title in titles.items()
        ]
        self._draw(
            columns, [[cell(name, row.cells[name][1]) for name in widths] for row in self.shown], in_place=keep_place
        )
        if kept is not None:
            self.table.move_cursor(row=next((index for index, row in enumerate(self.shown) if row.key == kept.key), 0))

    def _draw(self, columns: list[tuple[Text, int]], rows: list[list[Text]], *, in_place: bool) -> None:
        """Most refreshes change a few figures, or none, and only those cells are touched."""
        (earlier_columns, earlier_rows), self._drawn = self._drawn, (columns, rows)
        if in_place and columns == earlier_columns and len(rows) == len(earlier_rows):
            for number, (row, earlier) in enumerate(zip(rows, earlier_rows, strict=True)):
                for column, cell in enumerate(row):
                    if cell != earlier[column]:
                        self.table.update_cell_at(Coordinate(number, column), cell)
            return
        self.table.clear(columns=True)
        for title, width in columns:
            self.table.add_column(title, width=width)
        self.table.add_rows(rows)

    def sort_next(self) -> None:
        self._sort_column, self._is_reversed = self._sort_column + 1, False
        self._fill(keep_place=False)

    def reverse(self) -> None:
        self._is_reversed = not self._is_reversed
        self._fill(keep_place=False)

    def start_search(self) -> None:
        self.search.display = True
        self.search.focus()

    def action_clear_search(self) -> None:
        self.search.value, self.search.display = "", False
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
        is_same = event.column_index == self._sort_column % len(self._headers)
        self._sort_column, self._is_reversed = event.column_index, is_same and not self._is_reversed
        self._fill(keep_place=False)


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss")]

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(Text(self._text))


class TopApp(App[None]):
    """Tabs, help, and the keys of the tree and the table."""

    CSS_PATH = "top.tcss"
    ENABLE_COMMAND_PALETTE = False
    HELP = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,ctrl+c", "quit"),
        Binding("question_mark", "help"),
        Binding("a", "step_tab(-1)"),
        Binding("d", "step_tab(1)"),
        *(Binding(str(number), f"pick_tab({number - 1})") for number in range(1, 10)),
        Binding("x", "fold_all"),
        Binding("s", "sort"),
        Binding("r", "reverse"),
        Binding("slash", "search"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.tab_names: list[str] = []
        self.tab = 0
        self.operators = OperatorTable()
        self.outline: Tree[Any] = Tree("")
        self.outline.show_root, self.outline.guide_depth = False, 2
        self.tab_bar = Drawing(self._draw_tabs, id="tabs")

    def _draw_tabs(self, width: int, _height: int) -> Text:
        """The chosen tab is marked in text as well as colour, and is always in view."""
        tabs = [
            shorten(plain(f">[{index + 1}]:{name}<" if index == self.tab else f" [{index + 1}]:{name} "), 28)
            for index, name in enumerate(self.tab_names)
        ]
        first = 0
        while first < self.tab and sum(map(len, tabs[first : self.tab + 1])) > width - 1:
            first += 1
        if tabs:
            tabs[self.tab].stylize("bold green")
        return lines([Text("…" * bool(first)) + Text().join(tabs[first:])])

    def show_tab(self) -> None:
        raise NotImplementedError

    def action_pick_tab(self, index: int) -> None:
        if index < len(self.tab_names):
            self.tab = index
            self.tab_bar.refresh()
            self.show_tab()

    def action_step_tab(self, step: int) -> None:
        self.action_pick_tab((self.tab + step) % max(len(self.tab_names), 1))

    def action_help(self) -> None:
        self.push_screen(Help(self.HELP))

    def action_fold_all(self) -> None:
        nodes = list(self.outline.root.children)
        for node in nodes:
            nodes.extend(node.children)
        is_open = all(node.is_expanded for node in nodes if node.allow_expand)
        for node in self.outline.root.children:
            node.collapse_all() if is_open else node.expand_all()

    def action_sort(self) -> None:
        self.operators.sort_next()

    def action_reverse(self) -> None:
        self.operators.reverse()

    def action_search(self) -> None:
        self.operators.start_search()
