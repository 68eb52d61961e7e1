"""What a result says about itself: what was assumed, and what may make it wrong."""

from typing import Any, Literal

Severity = Literal["info", "warning"]

_WARNING_LABEL = "Warning: "


class Note:
    """A sentence that goes with a result. A warning is something that may make the result wrong.

    Files and the JSON documents hold a note as the text that a reader sees. This is a plain class, and not a
    `Struct`, so that msgspec converts it through `encode_note` and `decode_note`.
    """

    __slots__ = ("severity", "text")

    def __init__(self, text: str, severity: Severity = "info") -> None:
        self.text = text
        self.severity = severity

    @classmethod
    def warning(cls, text: str) -> "Note":
        """Make a warning. Its text is shown after a label, so it starts in lower case."""
        return cls(text, "warning")

    @property
    def is_warning(self) -> bool:
        return self.severity == "warning"

    def __str__(self) -> str:
        return _WARNING_LABEL + self.text if self.is_warning else self.text

    def __repr__(self) -> str:
        return f"Note({self.text!r}, {self.severity!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Note) and (self.text, self.severity) == (other.text, other.severity)

    def __hash__(self) -> int:
        return hash((self.text, self.severity))


def encode_note(value: Any) -> str:
    """This is msgspec's `enc_hook` for any record that holds notes."""
    if not isinstance(value, Note):
        raise NotImplementedError(f"A {type(value).__name__} cannot be stored.")
    return str(value)


def decode_note(_type: type, stored: Any) -> Note:
    """This is msgspec's `dec_hook` for any record that holds notes."""
    if not isinstance(stored, str):
        raise TypeError(f"Expected `str`, got `{type(stored).__name__}`")
    if stored.startswith(_WARNING_LABEL):
        return Note.warning(stored.removeprefix(_WARNING_LABEL))
    return Note(stored)
