"""Profile plain PyTorch code as it runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from neuronscope.profiler.advice.trials import Advised
from neuronscope.profiler.estimate import estimate
from neuronscope.profiler.live.outcomes import outcome_of
from neuronscope.profiler.live.publisher import publisher
from neuronscope.profiler.session import Session, active_sessions
from neuronscope.runtime.capture.watch import Watcher
from neuronscope.runtime.costs import work_of
from neuronscope.runtime.graph import Graph
from neuronscope.runtime.options import Options
from neuronscope.traces.errors import InputError


def _identity(graph: Graph) -> bytes:
    """Calls that do the same work are one program, even if a scalar or a slice's position differs."""
    nodes = [
        (node.op, node.module, work_of(node), [(view.buffer, view.shape, view.dtype) for view in node.operands])
        for node in graph.nodes
    ]
    return msgspec.msgpack.encode((graph.name, graph.workload, nodes))


@contextmanager
def recording(session: Session, options: Options) -> Iterator[None]:
    if options.microbatches > 1:
        raise InputError("Plain code is recorded as it runs, in whole batches. Use microbatches with trace or run.")
    options.device()  # A wrong name fails now, not inside the user's first call.

    def record(graph: Graph, outputs: list[torch.Tensor]) -> None:
        program = session.record(_identity(graph), lambda: Advised(graph, *estimate(graph, options)))
        publisher().note(program, (graph.name, program.program.parameters), outcome_of(outputs))

    watcher = Watcher(record, publisher().ledger)
    session.before_record = watcher.flush
    active_sessions.append(session)
    try:
        with watcher.watching():
            yield
    finally:
        active_sessions.remove(session)
