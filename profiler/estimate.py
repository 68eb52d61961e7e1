"""From a captured graph to its trace."""

from neuronscope.runtime.compiler.pipeline import compile_graph
from neuronscope.runtime.emulator.record import emulate
from neuronscope.runtime.graph import Graph
from neuronscope.runtime.options import Options
from neuronscope.runtime.program import Program
from neuronscope.traces.schema import Trace


def estimate(graph: Graph, options: Options) -> tuple[Program, Trace]:
    program = compile_graph(graph, options, options.device())
    return program, emulate(program)
