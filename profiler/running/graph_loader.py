"""Capture many shapes of a model for their timing alone."""

import dataclasses
from functools import lru_cache

from neuronscope.profiler.running.huge_batch import check_batch
from neuronscope.profiler.running.lazy_model import LazyModel, quietly
from neuronscope.profiler.running.weights_or_shapes import load_model
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder, StoredProgram
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import Options


def check_suits_stored_program(request: Request) -> None:
    """Raise on the model's options that were fixed when a `.nsprog` was compiled."""
    if request.phase == "train":
        raise InputError(f"The phase of {request.model} was fixed when it was compiled. Compile it with --phase train.")
    request.check_not_given("phase", "batch", "seq", "dtype", "prompt", reason="that was fixed when it was compiled")


def without_step(request: Request) -> Request:
    """Return a request that is the same for all the prefills and decode steps of a model. Any other stays as it is."""
    if not (request.uses_cache and isinstance(request.reference, LocalFolder | HubId)):
        return request
    return dataclasses.replace(request, phase="decode", seq=None, context=None)


class GraphLoader:
    """A loader that remembers the last shape, and the last model, which it builds once for many of its shapes."""

    def __init__(self) -> None:
        self.load = lru_cache(maxsize=1)(self._load)
        self._last: LazyModel | None = None

    def _model(self, request: Request) -> LazyModel:
        if self._last is None or without_step(self._last.request) != without_step(request):
            self._last = LazyModel(request)
        return self._last

    def takes_batch(self, request: Request) -> bool:
        is_stored = isinstance(request.reference, StoredProgram)
        return not is_stored and self._model(dataclasses.replace(request, batch=None)).takes_batch

    def _load(self, request: Request, microbatches: int) -> tuple[Graph, Options]:
        """Return the graph, with the options that a stored program brings, or else the default ones."""
        reference = request.reference
        if isinstance(reference, StoredProgram):
            check_suits_stored_program(request)
            from neuronscope.runtime.frontends.stored.program_file import read_program

            captured, stored = read_program(reference.path, shape_only=True)
            return captured.graph, stored
        model = self._model(dataclasses.replace(request, batch=None))
        if request.batch is not None and not model.takes_batch:
            model = LazyModel(request)  # Its loader says why --batch has no effect, or refuses it.
        check_batch(model, request, None)
        batch = request.batch if model.takes_batch else None
        loaded = load_model(model, request, quietly, microbatches=microbatches, needs_values=False, batch=batch)
        return loaded.graph, Options()
