"""Capture many shapes of a model for their timing alone."""

import dataclasses
from functools import lru_cache

from neuronscope.profiler.running.huge_batch import check_batch
from neuronscope.runtime.frontends.models.loader import find_source, load_model
from neuronscope.runtime.frontends.models.reference import StoredProgram
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.stored.program_file import read_program
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import Options


def check_suits_stored_program(request: Request) -> None:
    """Raise on the model's options that were fixed when a `.nsprog` was compiled."""
    if request.phase == "train":
        raise InputError(f"The phase of {request.model} was fixed when it was compiled. Compile it with --phase train.")
    request.check_not_given("phase", "batch", "seq", "dtype", "prompt", reason="that was fixed when it was compiled")


class GraphLoader:
    """A loader that remembers the last shape, and the last model, which it builds once for all its batch sizes."""

    def __init__(self) -> None:
        self.load = lru_cache(maxsize=1)(self._load)
        self._source = lru_cache(maxsize=1)(find_source)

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
