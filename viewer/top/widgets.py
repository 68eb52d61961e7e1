"""Small widgets that the live view and the trace explorer share."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Static
from textual.widgets.tree import TreeNode


class Drawing(Widget):
    """A widget whose content is drawn afresh by `draw(width, height)`, for whatever size it has."""

    def __init__(self, draw: Callable[[int, int], RenderableType], **settings: Any) -> None:
        super().__init__(**settings)
        self._draw = draw

    def render(self) -> RenderableType:
        return self._draw(self.size.width or self.app.size.width, self.size.height)


class Help(ModalScreen[None]):
    """A box of help text over the screen."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss")]

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(Text(self._text))


def descendants(node: TreeNode[Any]) -> Iterator[TreeNode[Any]]:
    """Yield every node under this one, whether it is folded away or not."""
    for child in node.children:
        yield child
        yield from descendants(child)
