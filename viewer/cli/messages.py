"""Messages and progress, which go to standard error."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from neuronscope.traces.errors import InputError
from neuronscope.viewer.cli.streams import stdout_to_stderr
from neuronscope.viewer.terminal.blocks import make_console, plain

QUIET_FOR_S = 5
"""Without a terminal to animate, steps are named only once the work has turned out to be long."""


def say(message: str, style: str = "") -> None:
    make_console(stderr=True).print(plain(message, style), soft_wrap=True)


@contextmanager
def _running_a_model() -> Iterator[None]:
    """Keep a model's code from printing into the command's result, and from ending the command without one."""
    try:
        with stdout_to_stderr():
            yield
    except SystemExit as ending:
        frames = traceback.extract_tb(ending.__traceback__)
        caller = [frame for frame in frames if not frame.filename.startswith("<frozen")][-1]  # `exit` has a frame.
        raise InputError(
            f"The model's code called sys.exit({ending.code!r}) at {caller.filename}:{caller.lineno}, so there is no "
            "result. Remove that call, or use `neuron-profile inspect` for a whole script."
        ) from ending


@contextmanager
def working() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the current step. Whatever the model prints meanwhile goes to standard error too."""
    console = make_console(stderr=True)
    started_s = time.monotonic()

    def log(step: str) -> None:
        if time.monotonic() - started_s > QUIET_FOR_S:
            say(f"{step}…")

    with _running_a_model():
        if console.is_terminal:
            with console.status("Starting") as status:
                yield lambda step: status.update(plain(step))
        else:
            yield log


@contextmanager
def counting() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function that shows counted work. It takes the step, how much is done, and how much there is."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = make_console(stderr=True)
    last_said_s = time.monotonic()
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Starting", total=None)

    def show(step: str, done: int, total: int) -> None:
        nonlocal last_said_s
        bar.update(task, description=step, completed=done, total=total or None)
        if not console.is_terminal and time.monotonic() - last_said_s > QUIET_FOR_S:
            last_said_s = time.monotonic()
            say(f"{step}… {done} of {total} done" if total else f"{step}…")

    with _running_a_model(), bar:
        yield show
