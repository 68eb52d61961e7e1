"""Find the least change that makes a training step fit, and keeps its global batch and its arithmetic.

One option alone is tried first. Then all those that save memory are tried together, on ever more cores for a replica,
and once the step fits, each that is not needed is taken back. Every answer was compiled.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from neuronscope.profiler.running.estimate import compile_program
from neuronscope.profiler.running.training_state import TrainingState
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.hardware.catalog import find_device, gpu_instance_names, neuron_instance_names
from neuronscope.runtime.hardware.degrees import nodes_needed
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import device_for, hardware_for
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.settings.options import MAX_GRAD_ACCUM, MAX_NODES, Options

Recapture = Callable[[int, int], Graph]
"""Such a function captures the same model at another batch size and number of microbatches."""

MAX_FAILED_LAYOUTS = 6
MAX_STAGES = 128


class Step(NamedTuple):
    """A set-up of the training step."""

    options: Options
    batch: int


class _Trials:
    """Compiles set-ups of one step, unless the state alone shows that they cannot fit."""

    def __init__(self, graph: Graph, recapture: Recapture | None) -> None:
        self._graph = graph
        self._recapture = cache(recapture) if recapture else None
        self.state = TrainingState(graph)
        self.needs: dict[Step, tuple[int, bool]] = {}
        """Each compiled set-up needs this many bytes, and fits or does not."""

    def smaller_batches(self, step: Step) -> list[Step]:
        """List the set-ups that divide the batch further and accumulate the parts, the largest batch first."""
        if self._recapture is None:
            return []
        samples = step.batch * step.options.grad_accum
        return [
            Step(replace(step.options, grad_accum=samples // batch), batch)
            for batch in range(step.batch - 1, 0, -1)
            if step.batch % batch == 0 and samples // batch <= MAX_GRAD_ACCUM
        ]

    def fits(self, step: Step) -> bool:
        if step not in self.needs:
            try:
                if self.state.least_bytes(step.options) > device_for(step.options).bank_bytes:
                    return False
                program = compile_program(self._graph_of(step), step.options)
            except NeuronscopeError:
                return False
            self.needs[step] = program.peak_memory_bytes, program.fits
        return self.needs[step][1]

    def _graph_of(self, step: Step) -> Graph:
        if step.batch == self._graph.workload.batch or self._recapture is None:
            return self._graph
        return self._recapture(step.batch, step.options.microbatches)


def least_change(
    graph: Graph, program: Program, state_bytes: int, recapture: Recapture | None
) -> tuple[dict[str, Any], int] | None:
    """Return the options to change, and the memory that the step then needs.

    `state_bytes` of the program's peak are weights, gradients and optimizer state.
    """
    trials = _Trials(graph, recapture)
    given = Step(program.options, graph.workload.batch)
    trials.needs[given] = program.peak_memory_bytes, False
    found = next(filter(trials.fits, _single_changes(given, program, state_bytes, trials)), None)
    found = found or _several_changes(given, program.device, trials)
    if found is None:
        return None
    change: dict[str, Any] = {"batch": found.batch} if found.batch != given.batch else {}
    for name in Options.__struct_fields__:
        value = getattr(found.options, name)
        if value != getattr(given.options, name) and value is not None:
            change[name] = value
    return change, trials.needs[found][0]


def _changed(step: Step, **changes: Any) -> Step:
    return Step(replace(step.options, **changes), step.batch)


def _single_changes(given: Step, program: Program, state_bytes: int, trials: _Trials) -> Iterator[Step]:
    """Yield the changes of one option that could save enough, from the one that slows a step least."""
    options = given.options
    activation_bytes = program.peak_memory_bytes - state_bytes
    room_bytes = program.memory_capacity_bytes - state_bytes

    def sharded(zero: int) -> Iterator[Step]:
        step = _changed(given, zero=zero)
        least_bytes = trials.state.least_bytes(step.options) + activation_bytes
        if options.dp > 1 and options.zero < zero and least_bytes <= program.memory_capacity_bytes:
            yield step

    yield from sharded(1)
    if room_bytes > 0:
        if options.ranks > 1 and not options.sequence_parallel and activation_bytes / options.ranks <= room_bytes:
            yield _changed(given, sequence_parallel=True)
        for step in trials.smaller_batches(given):
            if activation_bytes * step.batch / given.batch <= room_bytes:
                yield step
        if options.recompute in (None, "none"):
            yield _changed(given, recompute="selective")
        if options.recompute != "full":
            yield _changed(given, recompute="full")
    yield from sharded(3)


def _several_changes(given: Step, device: Device, trials: _Trials) -> Step | None:
    failures = 0
    replica_bytes = 0.0
    """By the last layout that did not fit, the cores of one replica need about this much together."""
    for layout in _layouts(given, device):
        replica_cores = layout.options.ranks * layout.options.pp
        if replica_bytes / replica_cores > hardware_for(layout.options).bank_bytes:
            continue
        leanest = _leanest(layout, trials)
        if trials.fits(leanest):
            return _without_needless(leanest, layout, trials)
        if leanest in trials.needs:
            replica_bytes = trials.needs[leanest][0] * replica_cores
            failures += 1
            if failures == MAX_FAILED_LAYOUTS:
                break
    return None


def _leanest(layout: Step, trials: _Trials) -> Step:
    options = layout.options
    lean = _changed(
        layout,
        zero=3 if options.dp > 1 else options.zero,
        sequence_parallel=options.sequence_parallel or options.ranks > 1,
        recompute="full",
    )
    return [lean, *trials.smaller_batches(lean)][-1]


def _without_needless(step: Step, layout: Step, trials: _Trials) -> Step:
    """Take back each saving that the step fits without, from the one that slows it most."""
    given = layout.options

    def first_fitting(name: str, *values: Any) -> Step:
        return next(filter(trials.fits, [*(_changed(step, **{name: value}) for value in values), step]))

    step = first_fitting("zero", *([] if given.zero == 3 or given.dp == 1 else [1]))
    step = first_fitting("recompute", given.recompute, *([] if given.recompute == "full" else ["selective"]))
    whole_batch = Step(replace(step.options, grad_accum=given.grad_accum), layout.batch)
    for larger in reversed([whole_batch, *trials.smaller_batches(whole_batch)]):
        if not trials.fits(larger):
            break
        step = larger
    step = first_fitting("sequence_parallel", given.sequence_parallel)
    return first_fitting("zero", given.zero)


def _layouts(given: Step, device: Device) -> Iterator[Step]:
    """Yield the given layout, then larger replicas on the same hardware, on larger instances, and on more nodes."""
    yield given
    options = given.options
    yield from _larger_replicas(given, options, device)
    for instance in _instances_to_offer(device):
        if _is_made_for_clusters(device) and (instance.chip != device.chip or device.nodes > 1):
            break
        if _node_bytes(instance) > _node_bytes(device):
            device = instance
            options = replace(options, instance=device.name, device_text=None, price=None)
            yield from _larger_replicas(given, options, device)
    for replica in _replicas(options, device):
        nodes = nodes_needed(device, replica)
        if options.nodes < nodes <= MAX_NODES:
            yield Step(replace(replica, nodes=nodes), given.batch)


def _is_made_for_clusters(device: Device) -> bool:
    has_network = device.network_bytes_per_s is not None and not device.has_older_compiler
    return device.nodes > 1 or (has_network and device.node_cores > device.cores_per_chip)


def _instances_to_offer(device: Device) -> list[Device]:
    """List the GPU instances for a GPU, and otherwise the Trainium ones: those with its chip first, then by size."""
    if device.core_kind == "gpu":
        names = gpu_instance_names()
    else:
        names = [name for name in neuron_instance_names() if name.startswith("trn")]
    priced = [instance for instance in map(find_device, names) if instance.usd_per_hour is not None]
    return sorted(priced, key=lambda instance: (instance.chip != device.chip, _node_bytes(instance)))


def _node_bytes(device: Device) -> int:
    return device.node_cores * device.memory_bytes


def _replicas(options: Options, device: Device) -> Iterator[Options]:
    """Yield ever larger replicas: wider layers for as long as a node can hold them, and then more stages."""
    widest = options
    for ranks in device.recommended_tp():
        if ranks >= options.ranks and ranks % options.ep == 0:
            widest = replace(options, tp=ranks // options.ep)
            yield widest
    stages = 2 * options.pp
    while stages <= MAX_STAGES:
        yield replace(widest, pp=stages)
        stages *= 2


def _larger_replicas(given: Step, options: Options, device: Device) -> Iterator[Step]:
    """Yield the replicas that the device has cores for. Where there is room for fewer, each accumulates more."""
    batches = options.dp * options.grad_accum
    for replica in _replicas(options, device):
        dp = min(options.dp, device.cores // (replica.ranks * replica.pp))
        if dp and batches % dp == 0 and batches // dp <= MAX_GRAD_ACCUM:
            yield Step(replace(replica, dp=dp, grad_accum=batches // dp), given.batch)
