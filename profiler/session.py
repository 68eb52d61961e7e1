"""Collect the executions of a run into one trace."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from importlib.metadata import version

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from neuronscope.traces.schema import TABLES, Manifest, Trace


class Session:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers: dict[Hashable, int] = {}
        self._traces: list[Trace] = []
        self.executions: list[int] = []
        self.before_record: Callable[[], None] = lambda: None

    def record(self, key: Hashable, make_trace: Callable[[], Trace]) -> None:
        """Add one execution. Timing is deterministic, so each distinct program is emulated once."""
        with self._lock:
            if key not in self._numbers:
                self._traces.append(make_trace())
                self._numbers[key] = len(self._numbers)
            self.executions.append(self._numbers[key])

    def trace(self, command: str | None = None) -> Trace:
        with self._lock:
            return combine(self._traces, self.executions, command)


active_sessions: list[Session] = []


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
    tables["executions"] = pa.table({"program": executions}, schema=TABLES["executions"])
    versions = {package: version(package) for package in ("neuronscope", "torch", "transformers")}
    return Trace(Manifest(programs=tuple(programs), versions=versions, command=command), tables)
