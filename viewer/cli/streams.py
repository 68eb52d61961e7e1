"""Standard output carries a command's result and nothing else, and its reader may leave at any time."""

import ctypes
import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from neuronscope.traces.errors import FileError

_STDOUT = 1
_STDERR = 2
_unread: set[int] = set()
"""Nothing that is written to these descriptors can reach a reader any longer."""


class _Outlet(io.FileIO):
    """A standard stream that discards its text once the reader, such as `head`, has had enough.

    The command therefore still writes its files, and ends with its own status.
    """

    def write(self, data: Any) -> int:
        if self.fileno() not in _unread:
            try:
                return super().write(data)
            except OSError as error:
                _unread.add(self.fileno())
                is_hung_up = error.errno == errno.EIO and not self.seekable()  # The terminal was closed.
                if self.fileno() == _STDOUT and not (isinstance(error, BrokenPipeError) or is_hung_up):
                    raise FileError(f"Cannot write the output: {error.strerror}. Send it somewhere else.") from error
        return len(data)


def _reopened(stream: TextIO | None, descriptor: int) -> TextIO:
    if stream is None:  # The command was started with this descriptor closed.
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, descriptor)
    raw = _Outlet(descriptor, "w", closefd=False)
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, errors="replace", line_buffering=True)


def reopen_standard_streams() -> None:
    """Make printing safe from closed pipes and from characters that the terminal lacks. A caller's own streams stay."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(sys.stdout, _STDOUT)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(sys.stderr, _STDERR)


def reader_has_left() -> bool:
    """Tell whether standard output has lost its reader, which is when an endless stream should stop."""
    return _STDOUT in _unread


def _flush_all() -> None:
    for stream in sys.stdout, sys.__stdout__:
        if stream is not None:
            stream.flush()
    ctypes.CDLL(None).fflush(None)  # What `printf` wrote waits in the C library's own buffer.


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send to standard error all that Python code, C libraries and child processes print meanwhile."""
    _flush_all()
    kept = os.dup(_STDOUT)
    try:
        os.dup2(_STDERR, _STDOUT)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _flush_all()
        os.dup2(kept, _STDOUT)
        os.close(kept)


def end_result() -> None:
    """Send to standard error whatever is printed from now on, as by a model's exit handlers."""
    sys.stdout.flush()
    if isinstance(getattr(getattr(sys.stdout, "buffer", None), "raw", None), _Outlet):
        os.dup2(_STDERR, _STDOUT)
