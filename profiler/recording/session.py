"""Collect the executions of a run into one trace."""

import threading
from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar, cast

import numpy as np

from neuronscope.traces.combine import combine
from neuronscope.traces.schema import Trace


class Emulated(Protocol):
    @property
    def trace(self) -> Trace: ...

    @property
    def advised_trace(self) -> Trace:
        """The same with findings, which take longer."""


E = TypeVar("E", bound=Emulated)


class Session:
    def __init__(self, *, advice: bool = True) -> None:
        self._advice = advice
        self._lock = threading.Lock()
        self._numbers: dict[Hashable, int] = {}
        self._programs: list[Emulated] = []
        self.executions: list[int] = []
        self.changes = 0
        self.before_record: Callable[[], None] = lambda: None

    def record(self, key: Hashable, emulate: Callable[[], E]) -> E:
        """Add one execution. Timing is deterministic, so each distinct program is emulated once."""
        with self._lock:
            if key not in self._numbers:
                self._programs.append(emulate())
                self._numbers[key] = len(self._numbers)
            self.executions.append(self._numbers[key])
            self.changes += 1
            return cast(E, self._programs[self._numbers[key]])

    def retract(self, key: Hashable) -> None:
        """Take back the last execution of a program."""
        with self._lock:
            del self.executions[
                next(at for at in reversed(range(len(self.executions))) if self.executions[at] == self._numbers[key])
            ]
            self.changes += 1

    def trace(self, command: str | None = None) -> Trace:
        """Only the program with the most time in all gets findings."""
        with self._lock:
            used, order, calls = np.unique(
                np.array(self.executions, dtype=int), return_inverse=True, return_counts=True
            )
            traces = [self._programs[number].trace for number in used]
            if traces and self._advice:
                main = int(np.argmax(calls * [trace.manifest.programs[0].latency_ns for trace in traces]))
                traces[main] = self._programs[used[main]].advised_trace
            return combine(traces, order.tolist(), command)


active_sessions: list[Session] = []
