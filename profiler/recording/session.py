"""Collect the executions of a run into one trace."""

import threading
from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar, cast

import numpy as np

from neuronscope.traces.combine import combine
from neuronscope.traces.schema import Trace


class Emulated(Protocol):
    """A session needs only this of an emulated program."""

    @property
    def trace(self) -> Trace: ...

    @property
    def advised_trace(self) -> Trace:
        """Return the trace with findings, which take longer to work out."""


E = TypeVar("E", bound=Emulated)


class Session:
    """The programs that a run has executed, and the order of their executions."""

    def __init__(self, *, advice: bool = True) -> None:
        self._advice = advice
        self._lock = threading.Lock()
        self._numbers: dict[Hashable, int] = {}
        self._programs: list[Emulated] = []
        self.executions: list[int] = []
        """This holds the number of each execution's program."""
        self.changes = 0
        """This grows with every change, so that a reader can tell whether its trace is out of date."""
        self.before_record: Callable[[], None] = lambda: None
        """A compiled model calls this first, so that the plain code before it is recorded before it."""

    def record(self, key: Hashable, emulate: Callable[[], E]) -> E:
        """Add one execution. Timing is deterministic, so each distinct program is emulated once."""
        with self._lock:
            if key not in self._numbers:
                self._programs.append(emulate())
                self._numbers[key] = len(self._programs) - 1
            self.executions.append(self._numbers[key])
            self.changes += 1
            return cast(E, self._programs[self._numbers[key]])

    def retract(self, key: Hashable) -> None:
        """Take back the last execution of a program."""
        with self._lock:
            number = self._numbers[key]
            latest_first = reversed(range(len(self.executions)))
            last = next(index for index in latest_first if self.executions[index] == number)
            del self.executions[last]
            self.changes += 1

    def trace(self, command: str | None = None, *, advice: bool = True) -> Trace:
        """Combine the executions into one trace. Only the program with the most time in all gets findings."""
        with self._lock:
            executions = np.array(self.executions, dtype=int)
            used, order, calls = np.unique(executions, return_inverse=True, return_counts=True)
            traces = [self._programs[number].trace for number in used]
            if traces and advice and self._advice:
                latencies_ns = [trace.manifest.programs[0].latency_ns for trace in traces]
                main = int(np.argmax(calls * latencies_ns))
                traces[main] = self._programs[used[main]].advised_trace
            return combine(traces, order.tolist(), command)


active_sessions: list[Session] = []
