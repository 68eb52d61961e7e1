"""Capture many shapes of a model for their timing alone."""

import dataclasses
from functools import lru_cache

from neuronscope.runtime.frontends.models.loader import find_source, load_model
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.stored.program_file import read_program
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import Options


def is_program(request: Request) -> bool:
    is_stored = (request.model or "").lower().endswith(".nsprog")
    if is_stored:
        if request.phase == "train":
            raise InputError(
                f"The phase of {request.model} was fixed when it was compiled. Compile it with --phase train."
            )
        request.refuse("that was fixed when it was compiled", "phase", "batch", "seq", "dtype", "prompt")
    return is_stored


class GraphLoader:
    """It remembers the last shape, and the last model, which it builds once for all its batch sizes."""

    def __init__(self) -> None:
        self.load = lru_cache(maxsize=1)(self._load)
        self._source = lru_cache(maxsize=1)(find_source)

    def _load(self, request: Request, microbatches: int) -> tuple[Graph, Options]:
        """With the options that a stored program brings."""
        if is_program(request):
            captured, stored = read_program(request.model or "", shape_only=True)
            return captured.graph, stored
        source = self._source(dataclasses.replace(request, batch=None))
        if not source.takes_batch and request.batch is not None:
            source = find_source(request)  # It says why --batch has no effect, or refuses it.
        batch = request.batch if source.takes_batch else None
        loaded, _ = load_model(
            source, request, lambda _: None, microbatches=microbatches, needs_values=False, batch=batch
        )
        return loaded.graph, Options()
