"""A traced module's programs, once they are on the cores, and the operator through which TorchScript calls them."""

import threading
from collections.abc import Hashable
from itertools import count
from typing import Any

import torch
from msgspec.structs import replace
from torch.multiprocessing.reductions import StorageWeakRef

from neuronscope.profiler.live.claims import usable_core_count
from neuronscope.profiler.live.published_program import Placement
from neuronscope.profiler.live.publisher import publisher
from neuronscope.profiler.recording.compiled_model import CompiledModel, CompiledPath
from neuronscope.profiler.sdk import batches
from neuronscope.profiler.sdk.batches import Tensors
from neuronscope.profiler.sdk.copies import Copies
from neuronscope.profiler.sdk.cores import ANY, Spread, check_cores, cores_in_range, this_thread
from neuronscope.profiler.sdk.process import sdk_process
from neuronscope.profiler.sdk.stored import Settings, decode_description
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.call import Captured
from neuronscope.runtime.frontends.pytorch.recorder import current_recording, not_recording
from neuronscope.runtime.ir.graph import PERSISTENT_KINDS, Graph
from neuronscope.runtime.options import device_for
from neuronscope.traces.errors import InputError, NeuronscopeError
from neuronscope.traces.settings.options import Options

BY_SHAPE = -1
"""In place of a bucket's number, this asks for the bucket that has the call's shapes."""

_identities = count(-1, -1)  # Those of other compiled models count up from 0.


class _Placed(CompiledModel):
    """One bucket on some cores. All of a module's buckets count as one model, since they share its weights."""

    def __init__(
        self, captured: Captured, options: Options, identity: int, placement: Placement, origin: Hashable
    ) -> None:
        super().__init__(captured, options)
        self._identity = identity
        shares_job = placement.replicas_run_together
        self._first.trace = self._first.trace.with_program(replicas_share_job=shares_job)
        self.copies = sdk_process().copies.setdefault((origin, options, shares_job), Copies(self._first))
        publisher().place(self._first, placement)

    def _recorded_as(self, path: CompiledPath) -> Copies:
        """Copies of a module run one program, whichever cores they lie on."""
        return self.copies

    def run_together(self, pieces: list[Tensors]) -> list[Tensors]:
        """Run a piece on each replica. They run at the same time, so they count as one execution."""
        first, *others = pieces
        results = [trees.flatten(self(*first), {}, arrays_as_tensors=True)[0]]
        with publisher().ledger:
            return results + [self._first.run(piece) for piece in others]


class LoadedModel:
    """The programs of one traced module. Each is compiled when a call first needs it."""

    def __init__(self, stored: torch.Tensor, weights: Tensors) -> None:
        self._process = sdk_process()
        self.description = decode_description(stored)
        self.weights = weights
        self.options, self._notes = self._process.options_over(self.description.options, self.description.asked)
        self._identity = next(_identities)
        self._asked_cores = this_thread.cores
        self._cores: dict[Hashable, tuple[int, ...]] = {}
        self._programs: dict[Hashable, _Placed] = {}
        self._lock = threading.Lock()
        self._replica_cores = self.options.cores // self.options.dp
        self._available = max(usable_core_count(device_for(self.options).cores) // self._replica_cores, self.options.dp)

    def cores(self, settings: Settings) -> tuple[int, ...]:
        """Return where the replicas lie. With `--tp` or `--pp`, each of these numbers stands for a group of cores."""
        first, amount = settings.cores or self._asked_cores or (ANY, self.options.dp)
        if (first, amount) not in self._cores:
            cores = cores_in_range(first, amount, self._available, self._process.turns)
            check_cores(cores, self._available, self.options.instance)
            self._cores[first, amount] = cores
        return self._cores[first, amount]

    def spread_cores(self, spread: Spread) -> tuple[int, ...]:
        cores = tuple(spread.device_ids or range(self._available))
        check_cores(cores, self._available, self.options.instance)
        return cores

    def forget_programs(self) -> None:
        self._programs.clear()

    def call(self, settings: Settings, bucket: int, inputs: Tensors) -> Tensors:
        spread = this_thread.spread
        dim = spread.dim if spread else 0
        is_dynamic = dim == 0 and (settings.is_batch_dynamic or (spread is not None and spread.is_batch_dynamic))
        bucket = self._checked_bucket(bucket, inputs, dim if spread or is_dynamic else None)
        graph = self.description.buckets[bucket].graph
        cores = self.spread_cores(spread) if spread else self.cores(settings)

        pieces, length = [inputs], 0
        if spread or is_dynamic:
            pieces, length = batches.cut(graph, inputs, dim, pads=is_dynamic)
        if len(pieces) > len(cores) and not is_dynamic:
            pieces = [inputs]  # Each core takes one piece, so the program refuses this batch.
        is_cut = pieces[0] is not inputs
        if is_cut:
            _check_stateless(graph)
            batches.check_joinable(graph, dim)

        results = []
        at_once = len(cores) if spread else 1
        for start in range(0, len(pieces), at_once):
            together = pieces[start : start + at_once]
            used = cores[: len(together)] if spread else cores
            results += self._program(bucket, used, runs_together=spread is not None).run_together(together)
        return batches.join(results, dim, length) if is_cut else results[0]

    def _checked_bucket(self, bucket: int, inputs: Tensors, free_axis: int | None) -> int:
        graphs = [entry.graph for entry in self.description.buckets]
        if bucket != BY_SHAPE:
            if not 0 <= bucket < len(graphs):
                raise InputError(f"The bucket kernel chose bucket {bucket}, of {len(graphs)}. They count from 0.")
            return bucket
        if len(graphs) == 1:
            return 0
        given = [tuple(tensor.shape) for tensor in inputs]
        for axis in (None, free_axis):
            for number, graph in enumerate(graphs):
                if _without_axis(graph.call_shapes, axis) == _without_axis(given, axis):
                    return number
        known = " or ".join(_describe_shapes(graph.call_shapes) for graph in graphs)
        raise InputError(
            f"{graphs[0].name} was compiled for inputs of shape {known}, but this call has {_describe_shapes(given)}. "
            "Pad the inputs to a bucket, or trace one more."
        )

    def _program(self, bucket: int, cores: tuple[int, ...], *, runs_together: bool) -> _Placed:
        width = self._replica_cores
        owned = tuple(core * width + rank for core in cores for rank in range(width))
        placement = Placement(owned, replicas_run_together=runs_together)
        with self._lock, publisher().ledger:
            if (bucket, placement) not in self._programs:
                entry = self.description.buckets[bucket]
                values = None
                if entry.weights is not None:
                    values = {buffer: self.weights[position] for buffer, position in entry.weights.items()}
                captured = Captured(entry.graph.noting(*self._notes), values, [])
                options = replace(self.options, dp=len(cores))
                origin = self.description.compilation or self._identity, bucket
                placed = _Placed(captured, options, self._identity, placement, origin)
                if not runs_together:
                    placed.copies.add(cores)
                self._programs[bucket, placement] = placed
            return self._programs[bucket, placement]


def _without_axis(shapes: list[tuple[int, ...]], axis: int | None) -> list[list[int]]:
    return [[length for at, length in enumerate(shape) if at != axis] for shape in shapes]


def _describe_shapes(shapes: list[tuple[int, ...]]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)


def _check_stateless(graph: Graph) -> None:
    if any(graph.buffers[view.buffer].kind in PERSISTENT_KINDS for view in graph.outputs):
        raise InputError(
            f"{graph.name} keeps state on the device, so its batch cannot be cut into pieces. Call it with the traced "
            "batch."
        )


_loaded: dict[StorageWeakRef, LoadedModel] = {}
"""A module is known by the memory of its description, so each copy that a script loads is a model of its own."""
_loading = threading.Lock()


def loaded_model(stored: torch.Tensor, weights: Tensors) -> LoadedModel:
    key = StorageWeakRef(stored.untyped_storage())
    with _loading, not_recording():
        if key not in _loaded:
            for gone in [other for other in _loaded if other.expired()]:
                del _loaded[gone]
            _loaded[key] = LoadedModel(stored, weights)
        return _loaded[key]


def _run(stored: torch.Tensor, weights: Tensors, settings: str, bucket: int, inputs: Tensors) -> Any:
    try:
        outer = current_recording()
        if outer is not None and not outer.watching:
            raise InputError("A traced model cannot be traced again as part of another. Trace the original instead.")
        with not_recording():
            return loaded_model(stored, weights).call(Settings.from_text(settings), bucket, inputs)
    except NeuronscopeError as error:
        _last_refusal[:] = [type(error)(str(error))]  # The error itself would keep the call's tensors alive.
        raise


_last_refusal: list[NeuronscopeError] = []


def refusal_behind(error: Exception) -> NeuronscopeError | None:
    """Return the expected failure that TorchScript has turned into this `RuntimeError`, if there is one."""
    return next((refusal for refusal in _last_refusal if str(refusal) in str(error)), None)


# Outside `inspect`, PyTorch refuses a saved module by this operator's name, so the name says what to do.
OPERATOR = "needs_neuron_profile_inspect"
_library = torch.library.Library("neuronscope_sdk", "DEF")
# A call is counted, and may change state, so TorchScript must neither drop it nor merge it with another.
_library.define(
    f"{OPERATOR}(Tensor description, Tensor[] weights, str settings, int bucket, Tensor[] inputs) -> Tensor[]",
    alias_analysis="CONSERVATIVE",
)
_library.impl(OPERATOR, _run, "CompositeImplicitAutograd")
