"""Have workers emulate a model's steps side by side. They need no PyTorch."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import Executor, Future
from functools import cache
from typing import TYPE_CHECKING

import msgspec

from neuronscope.profiler.running.step_costs import StepCost, StepCosts, cost_of
from neuronscope.profiler.running.step_shapes import StepShape
from neuronscope.profiler.sweep.pool import result_of, stop_signals_blocked
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.notes import decode_note, encode_note
from neuronscope.traces.settings.options import Options

if TYPE_CHECKING:
    from neuronscope.profiler.running.step_graphs import StepGraphs


def _cost_of_encoded(graph: bytes, options: Options) -> StepCost | str:
    return cost_of(msgspec.msgpack.decode(graph, type=Graph, dec_hook=decode_note), options)


class PooledCosts(StepCosts):
    """The costs of a served model's steps. Once there is a pool, its workers work them out."""

    def __init__(self, graphs: StepGraphs) -> None:
        super().__init__(graphs.graph)
        self.graphs = graphs
        self.pool: Executor | None = None
        self._foreseen: dict[Hashable, Future[StepCost | str]] = {}
        self._encoded = cache(lambda shape: msgspec.msgpack.encode(graphs.graph(shape), enc_hook=encode_note))

    def foresee(self, options: Options, shape: StepShape) -> None:
        """Hand a worker a step whose cost will soon be asked for."""
        key = self.key_of(options, shape)
        if self.pool is None or key in self._foreseen or self.has(options, shape):
            return
        encoded = self._encoded(shape)
        with stop_signals_blocked():  # A local pool starts its workers on demand.
            self._foreseen[key] = self.pool.submit(_cost_of_encoded, encoded, options)

    def _work_out(self, options: Options, shape: StepShape) -> StepCost | str:
        if self.pool is None:
            return super()._work_out(options, shape)
        self.foresee(options, shape)
        return result_of(self._foreseen.pop(self.key_of(options, shape)))
