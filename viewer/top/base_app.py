"""The base class of the live view and the trace explorer."""

from typing import Any, ClassVar

from rich.text import Text
from textual.app import App
from textual.binding import Binding, BindingType
from textual.widgets import Tree

from neuronscope.viewer.terminal.blocks import plain, shorten
from neuronscope.viewer.top.operator_table import OperatorTable
from neuronscope.viewer.top.text import join_lines
from neuronscope.viewer.top.widgets import Drawing, Help, descendants

_MAX_TAB_WIDTH = 28


class TopApp(App[None]):
    """An app with tabs, help, a tree and a table of operators, and the keys for them."""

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
        self.outline.show_root = False
        self.outline.guide_depth = 2
        self.tab_bar = Drawing(self._draw_tabs, id="tabs")

    def show_tab(self) -> None:
        """Draw the content of the chosen tab."""
        raise NotImplementedError

    def _draw_tabs(self, width: int, _height: int) -> Text:
        """Draw the tabs, leaving out as many at the left as it takes to keep the chosen one in view."""
        tabs = [self._tab_label(index) for index in range(len(self.tab_names))]
        first = 0
        while first < self.tab and sum(len(tab) for tab in tabs[first : self.tab + 1]) >= width:
            first += 1
        ellipsis = "…" if first > 0 else ""
        return join_lines([Text(ellipsis) + Text().join(tabs[first:])])

    def _tab_label(self, index: int) -> Text:
        """The chosen tab is marked in text as well as in colour."""
        name = f"[{index + 1}]:{self.tab_names[index]}"
        if index != self.tab:
            return shorten(plain(f" {name} "), _MAX_TAB_WIDTH)
        label = shorten(plain(f">{name}<"), _MAX_TAB_WIDTH)
        label.stylize("bold green")
        return label

    def action_pick_tab(self, index: int) -> None:
        if index < len(self.tab_names):
            self.tab = index
            self.tab_bar.refresh()
            self.show_tab()

    def action_step_tab(self, step: int) -> None:
        if self.tab_names:
            self.action_pick_tab((self.tab + step) % len(self.tab_names))

    def action_help(self) -> None:
        self.push_screen(Help(self.HELP))

    def action_fold_all(self) -> None:
        """Open the whole tree, or fold it if it is already all open."""
        is_all_open = all(node.is_expanded for node in descendants(self.outline.root) if node.allow_expand)
        for node in self.outline.root.children:
            if is_all_open:
                node.collapse_all()
            else:
                node.expand_all()

    def action_sort(self) -> None:
        self.operators.sort_by_next_column()

    def action_reverse(self) -> None:
        self.operators.reverse()

    def action_search(self) -> None:
        self.operators.start_search()
