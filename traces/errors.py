"""Expected failures. Each names its cause and a remedy, and the commands print it without a traceback."""

import difflib
from collections.abc import Iterable

_MAX_NAMES_LISTED = 40


class NeuronscopeError(Exception):
    """The base class of every failure that a user can mend."""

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


class DamageError(Exception):
    """A stored file is malformed or contradicts itself.

    The code that reads or checks a file's content raises this without knowing the file's name. It never reaches the
    user, since the code that opened the file turns it into a `FileError`.
    """


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    """Make an error that offers the nearest known names, and lists them all if they are few or none is near."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.5)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    if len(names) <= 8 or not nearest:
        listed = ", ".join(names[:_MAX_NAMES_LISTED])
        if len(names) > _MAX_NAMES_LISTED:
            listed += ", …"
        hint += f" Choose from: {listed}."
    return InputError(f"Unknown {what} '{name}'.{hint}")


def describe(error: BaseException) -> str:
    """Describe another library's exception briefly enough to quote it in a message."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}".rstrip(" .:")
