"""Refuse a program that does not fit in device memory."""

from neuronscope.profiler.analysis.memory import peak_memory
from neuronscope.profiler.estimate import estimate
from neuronscope.runtime.graph import Graph
from neuronscope.runtime.options import Options
from neuronscope.runtime.program import Program
from neuronscope.traces.errors import DoesNotFitError
from neuronscope.traces.schema import Trace
from neuronscope.traces.units import format_bytes


def estimate_fitting(graph: Graph, options: Options) -> tuple[Program, Trace]:
    program, trace = estimate(graph, options)
    peak = peak_memory(trace.tables["buffers"].to_pandas())
    if peak.size_bytes > program.device.memory_bytes:
        raise DoesNotFitError(
            f"{graph.name} does not fit on {program.device.name}: a core needs {format_bytes(peak.size_bytes)}, and "
            "has "
            f"{format_bytes(program.device.memory_bytes)}. Use a smaller batch or a narrower dtype."
        )
    return program, trace
