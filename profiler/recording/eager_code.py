"""Profile plain PyTorch code as it runs."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from neuronscope.profiler.advice.trials import Advised
from neuronscope.profiler.live.outcomes import outcome_of
from neuronscope.profiler.live.publisher import publisher
from neuronscope.profiler.recording.session import Session, active_sessions
from neuronscope.profiler.running.estimate import check_compiles, estimate
from neuronscope.runtime.frontends.pytorch.steps import Forward
from neuronscope.runtime.frontends.pytorch.watch import Watcher
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ops import work_of
from neuronscope.runtime.options import check_device
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import MAX_GRAD_ACCUM, Options


def _identity(graph: Graph) -> bytes:
    """Calls that do the same work are one program, even if a scalar or a slice's position differs."""
    nodes = [
        (
            node.op,
            node.module,
            work_of(node),
            [(view.buffer, view.shape, view.dtype) for view in node.operands],
            node.frozen,
        )
        for node in graph.nodes
    ]
    return msgspec.msgpack.encode(
        (graph.name, graph.workload, nodes, [buffer.is_trainable for buffer in graph.buffers])
    )


class _Step(NamedTuple):
    key: bytes
    passes: int
    owners: dict[object, str]
    """The optimizer of each storage."""
    recorded_as: Hashable


class _Listener:
    def __init__(self, session: Session, options: Options) -> None:
        self._session, self._options = session, options
        self._forward_options = replace(options, optimizer=None, grad_accum=1)
        self._trained: set[bytes] = set()
        """Forward passes that have turned out to be part of a step, and so are not shown live on their own."""
        self._passes: Counter[bytes] = Counter()
        self._forwards: dict[bytes, Forward] = {}
        self._last: _Step | None = None

    def _record(self, key: Hashable, graph: Graph, options: Options, outcome: str | None) -> None:
        program = self._session.record(key, lambda: Advised(graph, *estimate(graph, options)))
        if outcome:
            publisher().note(program, (graph.name, program.program.parameters), outcome)

    def on_graph(self, graph: Graph, outputs: list[torch.Tensor]) -> Callable[[], None]:
        key = _identity(graph)
        is_known_step = key in self._trained and any(tensor.requires_grad for tensor in outputs)
        self._record(key, graph, self._forward_options, None if is_known_step else outcome_of(outputs))

        def retract() -> None:
            self._trained.add(key)
            self._session.retract(key)

        return retract

    def on_backward(self, forward: Forward) -> None:
        key = _identity(forward.graph)
        if key not in self._forwards:
            check_compiles(forward.graph, self._options)
        self._forwards[key], self._last = forward, None
        self._passes[key] += 1

    def on_update(self, optimizer: str, storages: set[object]) -> None:
        """Like passes since the last update are one step, which accumulates their gradients."""
        owners = dict.fromkeys(storages, self._options.optimizer or optimizer)
        if self._last and not self._passes and not owners.keys() <= self._last.owners.keys():  # A further optimizer.
            self._session.retract(self._last.recorded_as)
            self._record_step(self._last.key, self._last.passes, owners | self._last.owners, None)
        while self._passes:
            key = next(iter(self._passes))
            count = min(self._passes[key], MAX_GRAD_ACCUM) if owners else 1
            self._passes -= Counter({key: count})
            self._record_step(key, count, {} if self._passes else owners, "completed")

    def _record_step(self, key: bytes, count: int, owners: dict[object, str], outcome: str | None) -> None:
        graph, weights = self._forwards[key]
        names = {buffer: owners.get(storage, "none") for buffer, storage in weights.items()}
        buffers = tuple(replace(buffer, optimizer=names.get(at)) for at, buffer in enumerate(graph.buffers))
        main = next((name for name in names.values() if name != "none"), "none")
        options = replace(self._options, optimizer=main, grad_accum=count * self._options.grad_accum)
        self._last = _Step(key, count, owners, (key, options, *names.values()))
        self._record(self._last.recorded_as, replace(graph, buffers=buffers), options, outcome)


@contextmanager
def recording(session: Session, options: Options) -> Iterator[None]:
    if options.microbatches > 1:
        raise InputError("Plain code is recorded as it runs, in whole batches. Use microbatches with trace or run.")
    check_device(options)
    listener = _Listener(session, options)
    watcher = Watcher(listener, publisher().ledger)
    session.before_record = watcher.flush
    active_sessions.append(session)
    try:
        with watcher.watching():
            yield
    finally:
        active_sessions.remove(session)
        listener.on_update("none", set())
