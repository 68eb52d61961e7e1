"""From a captured graph to its trace."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from neuronscope.runtime.compiler.pipeline import compile_graph
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.cores.kinds import core_of
from neuronscope.runtime.emulator.execution import program_work, schedule_execution
from neuronscope.runtime.emulator.record import emulate, program_record
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import device_for
from neuronscope.traces.schema import ProgramRecord, Trace
from neuronscope.traces.settings.options import Options


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause Python's collector, which would scan the growing graph again and again, in more than linear time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def compile_program(graph: Graph, options: Options) -> Program:
    """Compile a graph for the kind of core that the options name."""
    return compile_graph(graph, options, core_of(device_for(options)))


def check_compiles(graph: Graph, options: Options) -> None:
    """Raise if the compiler refuses the graph."""
    compile_program(graph, options)


def estimate(graph: Graph, options: Options) -> tuple[Program, Trace]:
    """Compile a graph, and emulate one execution of it."""
    with without_collection():
        program = compile_program(graph, options)
        return program, emulate(program)


def record_of(program: Program) -> ProgramRecord:
    """Return the times of a program, which is quicker than making its whole trace."""
    works = program_work(program)
    return program_record(program, works, schedule_execution(program, works, program.device), set())
