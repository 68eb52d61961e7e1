"""Join the traces of single programs into the trace of a whole run."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from neuronscope.traces.schema import TABLES, Manifest, ProgramRecord, Trace


@cache
def _versions() -> dict[str, str]:
    return {package: version(package) for package in ("neuronscope", "torch", "transformers")}


def combine(traces: Sequence[Trace], executions: Sequence[int], command: str | None = None) -> Trace:
    """Join traces of one program each. `executions` gives the position of the program that each call ran."""
    tables = {name: _joined_table(name, traces) for name in TABLES}
    tables["executions"] = pa.table({"program": list(executions)}, schema=TABLES["executions"])
    origin = traces[0].manifest.origin if traces else "emulated"
    versions = _versions() if origin == "emulated" else {}
    manifest = Manifest(origin=origin, programs=_distinctly_named(traces), versions=versions, command=command)
    return Trace(manifest, tables)


def _distinctly_named(traces: Sequence[Trace]) -> tuple[ProgramRecord, ...]:
    """Return each trace's program. The second of one name becomes `name #2`, and so on."""
    seen: Counter[str] = Counter()
    programs = []
    for trace in traces:
        (program,) = trace.manifest.programs
        seen[program.name] += 1
        if seen[program.name] > 1:
            program = replace(program, name=f"{program.name} #{seen[program.name]}")
        programs.append(program)
    return tuple(programs)


def _joined_table(name: str, traces: Sequence[Trace]) -> pa.Table:
    """Join one table of all the traces, with the position of its trace in the `program` column of each row."""
    parts = [TABLES[name].empty_table()]
    for number, trace in enumerate(traces):
        part = trace.tables[name]
        parts.append(part.set_column(0, "program", pa.array(np.full(len(part), number))))
    return pa.concat_tables(parts)
