"""From a captured graph to its trace."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from neuronscope.runtime.compiler.pipeline import compile_graph
from neuronscope.runtime.emulator.execution import execute, program_demands
from neuronscope.runtime.emulator.record import emulate, program_record
from neuronscope.runtime.graph import Graph
from neuronscope.runtime.options import Options
from neuronscope.runtime.program import Program
from neuronscope.traces.schema import ProgramRecord, Trace


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python's collector would scan the growing graph again and again, which makes the time more than linear."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def estimate(graph: Graph, options: Options) -> tuple[Program, Trace]:
    with _without_collection():
        program = compile_graph(graph, options, options.device())
        return program, emulate(program)


def record_of(program: Program) -> ProgramRecord:
    """Its times alone, which is quicker than its whole trace."""
    return program_record(program, execute(program, program_demands(program), program.device), set())
