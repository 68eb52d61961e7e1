"""Both sides of a lower precision: what it saves, and how far it moves the outputs."""

from neuronscope.profiler.running.estimate import compile_program, record_of
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.debugging import OutputError
from neuronscope.traces.schema import Precision
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import NS_PER_S


def precision_of(graph: Graph, options: Options, error: OutputError | None) -> Precision | None:
    """Compare with full precision. Return None where nothing is rounded, and for a mere cast of unknown error."""
    is_quantized = options.quantize != "none" or options.kv_dtype is not None
    is_cast_with_known_error = options.auto_cast != "none" and error is not None
    if not is_quantized and not is_cast_with_known_error:
        return None
    program = compile_program(graph, options.at_full_precision)
    return Precision(
        full_latency_s=record_of(program).latency_ns / NS_PER_S,
        full_weight_bytes=program.weight_bytes,
        full_peak_memory_bytes=program.peak_memory_bytes,
        error=error,
    )
