"""Messages and progress, which go to standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from neuronscope.viewer.terminal import make_console, plain

QUIET_FOR_S = 5
"""Without a terminal to animate, steps are named only once the work has turned out to be long."""


def say(message: str, style: str = "") -> None:
    make_console(stderr=True).print(plain(message, style), soft_wrap=True)


@contextmanager
def working() -> Iterator[Callable[[str], None]]:
    """Shows each step that it is told of. What the model's own code prints meanwhile goes to standard error too."""
    console, started_s = make_console(stderr=True), time.monotonic()

    def log(step: str) -> None:
        if time.monotonic() - started_s > QUIET_FOR_S:
            say(f"{step}…")

    with redirect_stdout(sys.stderr):
        if console.is_terminal:
            with console.status("Starting") as status:
                yield lambda step: status.update(plain(step))
        else:
            yield log
