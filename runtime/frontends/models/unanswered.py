"""The files that a model was loaded without, because the Hub gave no clear answer about them."""

from typing import NamedTuple


class HubQuestion(NamedTuple):
    location: str
    filename: str
    revision: str | None
    is_about_header: bool = False
    """Only the start of this file of weights was asked for."""


UNANSWERED: set[HubQuestion] = set()
"""A graph that was captured without these files holds only for as long as they still cannot be had."""
