"""The cached map from a step's shape to its emulated program. `generate` and `plan` take every step's time from it."""

from collections.abc import Callable, Hashable
from functools import cache
from math import ceil

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from neuronscope.profiler.running.estimate import compile_program, estimate, record_of, without_collection
from neuronscope.profiler.running.fit import check_keep
from neuronscope.profiler.running.step_shapes import StepShape
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import device_for
from neuronscope.traces.errors import InputError, NeuronscopeError
from neuronscope.traces.schema import ProgramRecord, Trace
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import NS_PER_S


class StepCost(Struct, frozen=True, kw_only=True):
    """What one step takes. Memory is that of the fullest core."""

    time_ns: int
    error_band: float | None
    peak_bytes: int
    cache_bytes: int
    """The cache takes this much of the peak."""
    capacity_bytes: int
    warnings: tuple[str, ...]

    @property
    def time_s(self) -> float:
        return self.time_ns / NS_PER_S


class RefusedError(InputError):
    """The compiler refuses a step under one set-up's options. Other set-ups may still work."""


def cost_of(graph: Graph, options: Options) -> StepCost | str:
    """Compile and emulate a step. Return its cost, or the reason that it cannot run."""
    try:
        check_keep(graph, options)
        with without_collection():
            program = compile_program(graph, options)
            return _summed_up(program, record_of(program))
    except NeuronscopeError as error:
        return str(error)


def _summed_up(program: Program, record: ProgramRecord) -> StepCost:
    cache_bytes = max(
        sum(placement.hbm_bytes for placement in stage.plan.placements.values() if placement.kind == "cache")
        for stage in program.stages
    )
    return StepCost(
        time_ns=record.latency_ns,
        error_band=record.error_band,
        peak_bytes=program.peak_memory_bytes,
        cache_bytes=cache_bytes,
        capacity_bytes=program.memory_capacity_bytes,
        warnings=tuple(note.text for note in record.notes if note.is_warning),
    )


def _what_decides_cost(options: Options, weight_bytes: int) -> Hashable:
    """Return a key that is equal for set-ups whose steps cost the same, such as two sizes of one family."""
    device = device_for(options)
    is_host_short = weight_bytes > (device.host_memory_bytes or weight_bytes)
    if not is_host_short and device.supports_tp(options.ranks):  # Otherwise a warning names the instance.
        device = replace(device, name="", host_memory_bytes=None, tp_degrees=None)
    device = replace(device, usd_per_hour=None, price_date=None, price_kind=None)
    if device.nodes == 1:
        device = replace(device, network_bytes_per_s=None)
    if options.ranks * options.pp <= device.cores_per_chip:
        device = replace(device, cores=0, topology="ring", link_bytes_per_s=None)
    # Replicas meet only in a chip's memory.
    neighbours = min(options.dp, ceil(device.cores_per_chip / options.ranks))
    return msgspec.msgpack.encode(device), replace(options, instance="", price=None, dp=neighbours)


class StepCosts:
    """The costs of one model's steps. Each is compiled and emulated when it is first asked for."""

    def __init__(self, graph_of: Callable[[StepShape], Graph]) -> None:
        self._graph_of = graph_of
        self._costs: dict[tuple[Hashable, StepShape], StepCost | str] = {}
        self._programs: dict[tuple[Options, StepShape], tuple[Program, Trace]] = {}
        self._set_up_key = cache(_what_decides_cost)
        self._weight_bytes: int | None = None

    @property
    def emulated(self) -> int:
        """This many programs have been emulated."""
        return len(self._costs)

    @property
    def shapes(self) -> set[StepShape]:
        """Each of these shapes has been emulated under some options."""
        return {shape for _, shape in self._costs}

    def has(self, options: Options, shape: StepShape) -> bool:
        return self.key_of(options, shape) in self._costs

    def cost(self, options: Options, shape: StepShape) -> StepCost:
        key = self.key_of(options, shape)
        if key not in self._costs:
            self._costs[key] = self._work_out(options, shape)
        found = self._costs[key]
        if isinstance(found, str):
            raise RefusedError(found)
        return found

    def program(self, options: Options, shape: StepShape) -> tuple[Program, Trace]:
        """Return a step's program with its whole trace, which takes more time and memory than its cost alone."""
        if (options, shape) not in self._programs:
            self.add(options, shape, *estimate(self._graph_of(shape), options))
        return self._programs[options, shape]

    def add(self, options: Options, shape: StepShape, program: Program, trace: Trace) -> None:
        """Keep a step that has been emulated, as one is before it is executed."""
        self._programs[options, shape] = program, trace
        self._costs[self.key_of(options, shape)] = _summed_up(program, trace.manifest.programs[0])

    def key_of(self, options: Options, shape: StepShape) -> tuple[Hashable, StepShape]:
        """Return a key that is equal for steps that cost the same."""
        if self._weight_bytes is None:
            buffers = self._graph_of(shape).buffers
            self._weight_bytes = sum(buffer.size_bytes for buffer in buffers if buffer.is_parameter)
        return self._set_up_key(options, self._weight_bytes), shape

    def _work_out(self, options: Options, shape: StepShape) -> StepCost | str:
        return cost_of(self._graph_of(shape), options)
