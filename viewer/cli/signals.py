"""The signals that ask a command to stop. Each acts as Ctrl-C, so that what is done so far is kept."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

INTERRUPTED_STATUS = 128 + signal.SIGINT
ECHO_WITHIN_S = 1.0
"""One request to stop often arrives twice: `timeout` signals the process, and then its group."""

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupter:
    """A signal handler that raises `KeyboardInterrupt`, and remembers which signal came."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at_s = 0.0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now_s = time.monotonic()
        if self.received is not None and now_s - self._received_at_s < ECHO_WITHIN_S:
            return
        self.received = number
        self._received_at_s = now_s
        raise KeyboardInterrupt

    @property
    def status(self) -> int:
        """Return the exit status of an interrupted command, which by convention is 128 plus the signal's number."""
        return 128 + (self.received or signal.SIGINT)


@contextmanager
def handling_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Give the signals to `handler` for a while. One that is ignored, as under `nohup`, stays ignored."""
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    earlier_handlers = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, earlier in earlier_handlers.items():
            signal.signal(number, earlier)


def _restore_defaults() -> None:
    """A forked child, such as a worker in a model's own pool, must still end when its owner terminates it."""
    for number in _STOP_SIGNALS:
        if isinstance(signal.getsignal(number), Interrupter):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_defaults)
