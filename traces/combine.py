"""Join the traces of single programs into the trace of a whole run."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from neuronscope.traces.schema import TABLES, Manifest, Trace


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
