"""The cached map from a step's shape to the cost of its emulated program. Its workers need no PyTorch."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from concurrent.futures import Executor, Future
from functools import cache
from math import ceil
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from neuronscope.profiler.running.estimate import compile_program, record_of, without_collection
from neuronscope.profiler.running.fit import check_keep
from neuronscope.profiler.running.step_shapes import StepShape
from neuronscope.profiler.sweep.pool import result_of, stop_signals_blocked
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import device_for
from neuronscope.traces.errors import InputError, NeuronscopeError
from neuronscope.traces.notes import decode_note, encode_note
from neuronscope.traces.settings.options import Options

if TYPE_CHECKING:
    from neuronscope.profiler.running.step_graphs import StepGraphs


class StepCost(Struct, frozen=True, kw_only=True):
    """What one step takes. Memory is that of the fullest core."""

    time_s: float
    error_band: float | None
    peak_bytes: int
    cache_bytes: int
    """The cache takes this much of the peak."""
    capacity_bytes: int
    warnings: tuple[str, ...]


class RefusedError(InputError):
    """The compiler refuses a step under one set-up's options. Other set-ups may still work."""


def _cost_of(graph: Graph, options: Options) -> StepCost | str:
    """Compile and emulate a step. Return its cost, or the reason that it cannot run."""
    try:
        check_keep(graph, options)
        with without_collection():
            program = compile_program(graph, options)
            record = record_of(program)
    except NeuronscopeError as error:
        return str(error)
    cache_bytes = max(
        sum(placement.hbm_bytes for placement in stage.plan.placements.values() if placement.kind == "cache")
        for stage in program.stages
    )
    return StepCost(
        time_s=record.latency_ns / 1e9,
        error_band=record.error_band,
        peak_bytes=program.peak_memory_bytes,
        cache_bytes=cache_bytes,
        capacity_bytes=program.memory_capacity_bytes,
        warnings=tuple(note.text for note in record.notes if note.is_warning),
    )


def _cost_of_encoded(graph: bytes, options: Options) -> StepCost | str:
    return _cost_of(msgspec.msgpack.decode(graph, type=Graph, dec_hook=decode_note), options)


def _what_decides_cost(options: Options, weight_bytes: int) -> Hashable:
    """Return a key that is equal for set-ups whose steps cost the same, such as two sizes of one family."""
    device = device_for(options)
    is_host_short = weight_bytes > (device.host_memory_bytes or weight_bytes)
    if not is_host_short and device.supports_tp(options.ranks):  # Otherwise a warning names the instance.
        device = replace(device, name="", host_memory_bytes=None, tp_degrees=None)
    device = replace(device, usd_per_hour=None, price_date=None, price_kind=None)
    if options.ranks * options.pp <= device.cores_per_chip:
        device = replace(device, cores=0, topology="ring", link_bytes_per_s=None)
    # Replicas meet only in a chip's memory.
    neighbours = min(options.dp, ceil(device.cores_per_chip / options.ranks))
    return msgspec.msgpack.encode(device), replace(options, instance="", price=None, dp=neighbours)


class StepCosts:
    """The costs of one model's steps. With a pool, those that are foreseen are worked out side by side."""

    def __init__(self, graphs: StepGraphs, pool: Executor | None = None) -> None:
        self.graphs = graphs
        self.pool = pool
        self._costs: dict[Hashable, StepCost | str | Future[StepCost | str]] = {}
        self._key = cache(_what_decides_cost)
        self._encoded = cache(lambda shape: msgspec.msgpack.encode(graphs.graph(shape), enc_hook=encode_note))
        self._weight_bytes: int | None = None

    @property
    def emulated(self) -> int:
        """This many programs have been asked for."""
        return len(self._costs)

    def has(self, options: Options, shape: StepShape) -> bool:
        return self._key_of(options, shape) in self._costs

    def foresee(self, options: Options, shapes: Iterable[StepShape]) -> None:
        if self.pool is None:
            return
        for shape in shapes:
            key = self._key_of(options, shape)
            if key not in self._costs:
                encoded = self._encoded(shape)
                with stop_signals_blocked():  # A local pool starts its workers on demand.
                    self._costs[key] = self.pool.submit(_cost_of_encoded, encoded, options)

    def cost(self, options: Options, shape: StepShape) -> StepCost:
        self.foresee(options, [shape])
        key = self._key_of(options, shape)
        found = self._costs.get(key) or _cost_of(self.graphs.graph(shape), options)
        self._costs[key] = found = result_of(found) if isinstance(found, Future) else found
        if isinstance(found, str):
            raise RefusedError(found)
        return found

    def _key_of(self, options: Options, shape: StepShape) -> Hashable:
        if self._weight_bytes is None:
            buffers = self.graphs.graph(shape).buffers
            self._weight_bytes = sum(buffer.size_bytes for buffer in buffers if buffer.is_parameter)
        return self._key(options, self._weight_bytes), shape
