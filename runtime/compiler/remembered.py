"""Advice, sweeps and searches compile one graph many times in a row, and some of the work is the same each time."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from neuronscope.runtime.ir.graph import Graph

T = TypeVar("T")


def remembered(work_out: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Keep a function's result for the last graph, which is told by its identity since a graph has no hash."""
    last: tuple[Graph, T] | None = None

    @wraps(work_out)
    def answer(graph: Graph) -> T:
        nonlocal last
        known = last  # Another thread may replace it meanwhile.
        if known is None or known[0] is not graph:
            known = last = graph, work_out(graph)
        return known[1]

    return answer
