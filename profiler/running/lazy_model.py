"""A MODEL that is built, and PyTorch imported for it, only when the cache lacks what is asked of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from neuronscope.profiler.running.graph_cache import ModelCache
from neuronscope.runtime.frontends.models.layout import Layout, layout_of, name_of
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder
from neuronscope.runtime.frontends.models.request import Request, Source, why_no_weights
from neuronscope.runtime.ir.chain import Chain
from neuronscope.runtime.ir.graph import Graph

Progress = Callable[[str], None]


def quietly(_step: str) -> None:
    """This is the `Progress` of work that nobody watches."""


class LazyModel:
    """A model, which is built at most once for all its shapes."""

    def __init__(self, request: Request, progress: Progress = quietly) -> None:
        self.request = request
        self.cache = ModelCache(request)
        self._progress = progress

    @cached_property
    def source(self) -> Source:
        self._progress("Loading PyTorch")
        from neuronscope.runtime.frontends.models.loader import find_source

        self._progress(f"Reading {self.request.model or 'the demo model'}")
        return find_source(self.request)

    @property
    def has_loader(self) -> bool:
        """Tell whether `source` has been made. It has not if the model's file or configuration could not be read."""
        return "source" in vars(self)

    @property
    def name(self) -> str:
        reference = self.request.reference
        return name_of(reference) if isinstance(reference, LocalFolder | HubId) else self.source.name

    @property
    def takes_batch(self) -> bool:
        return isinstance(self.request.reference, LocalFolder | HubId) or self.source.takes_batch

    def why_no_weights(self) -> str | None:
        return self.cache.answer("why no weights", str | None, lambda: why_no_weights(self.source))

    def shapes(self, microbatches: int, batch: int | None = None, step: Request | None = None) -> Graph:
        """Return the shape-only graph of one call. `batch`, and the phase and lengths of `step`, replace its own."""
        step = step or self.request

        def capture() -> Graph:
            source = self.source_at(step)
            from neuronscope.runtime.frontends.models.loader import capture_source

            if batch is None:  # Other batches are captured as a part of some other step, such as the advice.
                self._progress("Capturing its shapes")
            return capture_source(source, shape_only=True, microbatches=microbatches, batch=batch).graph

        shape = replace(step, batch=batch or self.request.batch or 1, shape_only=None)
        return self.cache.answer(("shapes", shape, microbatches), Graph, capture)

    def source_at(self, step: Request) -> Source:
        """Return the loader, set to the phase and the lengths of `step`."""
        source = self.source
        if step.uses_cache:
            source.request = replace(source.request, phase=step.phase, seq=step.seq, context=step.context)
        return source


def pipeline_chain(request: Request, progress: Progress = quietly) -> Chain | None:
    """Return the programs of a diffusers pipeline, or None if the request's MODEL is not one."""
    if layout_of(request) is not Layout.PIPELINE:
        return None

    def capture() -> Chain | None:
        progress("Loading PyTorch")
        from neuronscope.runtime.frontends.models.loader import load_chain

        return load_chain(request, progress)

    return ModelCache(request).answer(("chain", request), Chain, capture)
