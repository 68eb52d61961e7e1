"""Expected failures. Each names its cause and a remedy, and the commands print it without a traceback."""

import difflib
from collections.abc import Iterable


class NeuronscopeError(Exception):
    """Base of every failure that a user can mend."""

    exit_status = 2


class InputError(NeuronscopeError, ValueError):
    """An option, argument or model that cannot be used."""


class FileError(NeuronscopeError):
    """A file that cannot be read or written."""


class CaptureError(NeuronscopeError):
    """The model could not be recorded as a graph."""


class GuardError(NeuronscopeError):
    """The program was captured for other tensor values than those of this call."""


class DoesNotFitError(NeuronscopeError):
    """The program needs more device memory than a core has."""

    exit_status = 3


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    """An error that offers the nearest known names, or all of them where they are few or none is near."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.5)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    if len(names) <= 8 or not nearest:
        hint += f" Choose from: {', '.join(names[:40])}{', …' * (len(names) > 40)}."
    return InputError(f"Unknown {what} '{name}'.{hint}")


def describe(error: BaseException) -> str:
    """Another library's exception, short enough to quote in a message."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}".rstrip(" .:")
