"""Collect the executions of a run into one trace."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib.metadata import version
from typing import Protocol, TypeVar, cast

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from neuronscope.traces.schema import TABLES, Manifest, Trace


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


@cache
def _versions() -> dict[str, str]:
    return {package: version(package) for package in ("neuronscope", "torch", "transformers")}


def combine(traces: Sequence[Trace], executions: Sequence[int], command: str | None = None) -> Trace:
    """Single-program traces as one, with distinct names."""
    seen: Counter[str] = Counter()
    programs = []
    for trace in traces:
        (program,) = trace.manifest.programs
        seen[program.name] += 1
        programs.append(
            program if seen[program.name] == 1 else replace(program, name=f"{program.name} #{seen[program.name]}")
        )
    tables = {}
    for name, schema in TABLES.items():
        parts = [trace.tables[name] for trace in traces]
        numbered = [
            part.set_column(0, "program", pa.array(np.full(len(part), number))) for number, part in enumerate(parts)
        ]
        tables[name] = pa.concat_tables([schema.empty_table(), *numbered])
    tables["executions"] = pa.table({"program": list(executions)}, schema=TABLES["executions"])
    origin = traces[0].manifest.origin if traces else "emulated"
    versions = _versions() if origin == "emulated" else {}
    return Trace(Manifest(origin=origin, programs=tuple(programs), versions=versions, command=command), tables)
