"""Small pieces of text that the panels, trees and plots share."""

from collections.abc import Sequence

from rich.text import Text

from neuronscope.viewer.terminal.blocks import shorten

LEVELS = "▁▂▃▄▅▆▇█"


def level_mark(share: float | None) -> str:
    """Return one character whose height shows a share from 0 to 1."""
    if share is None:
        return "?"
    if share <= 0:
        return "·"
    return LEVELS[min(int(share * len(LEVELS)), len(LEVELS) - 1)]


def bar(share: float | None, width: int, style: str) -> Text:
    """Return a horizontal bar, in which any share above zero fills at least one cell."""
    filled = max(round(share * width), 1) if share else 0
    filled = min(filled, width)
    return Text.assemble(("■" * filled, style), ("·" * (width - filled), "dim"))


def fit_to_width(text: Text, width: int) -> Text:
    """Shorten or pad the text to exactly this width."""
    fitted = shorten(text, width)
    fitted.pad_right(width - len(fitted))
    return fitted


def join_lines(lines: Sequence[Text]) -> Text:
    """Join lines into one text, in which a long line is cut off and never wrapped."""
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)
