"""Capture many shapes of a model for their timing alone."""

import copy
import dataclasses
from functools import lru_cache

from neuronscope.profiler.running.huge_batch import check_batch
from neuronscope.runtime.frontends.models.loader import find_source, load_model
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder, StoredProgram
from neuronscope.runtime.frontends.models.request import Request, Source
from neuronscope.runtime.frontends.stored.program_file import read_program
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
        self._last: tuple[Request, Source] | None = None

    def _source(self, request: Request) -> Source:
        if self._last is None or without_step(self._last[0]) != without_step(request):
            self._last = request, find_source(request)
        first_request, source = self._last
        if request != first_request:
            source = copy.copy(source)  # The copy keeps the model that was built.
            source.request = dataclasses.replace(
                source.request, phase=request.phase, seq=request.seq, context=request.context
            )
        return source

    def _load(self, request: Request, microbatches: int) -> tuple[Graph, Options]:
        """Return the graph, with the options that a stored program brings, or else the default ones."""
        reference = request.reference
        if isinstance(reference, StoredProgram):
            check_suits_stored_program(request)
            captured, stored = read_program(reference.path, shape_only=True)
            return captured.graph, stored
        source = self._source(dataclasses.replace(request, batch=None))
        if not source.takes_batch and request.batch is not None:
            source = find_source(request)  # That source says why --batch has no effect, or refuses it.
        check_batch(source, request, None)
        batch = request.batch if source.takes_batch else None
        loaded, _ = load_model(
            source, request, lambda _: None, microbatches=microbatches, needs_values=False, batch=batch
        )
        return loaded.graph, Options()
