"""The graphs of the steps in which a model is served. PyTorch is imported only for those that the cache lacks."""

import dataclasses
from functools import cache, cached_property
from typing import TYPE_CHECKING, Protocol

from neuronscope.profiler.running.graph_cache import ModelCache
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.profiler.running.lazy_model import LazyModel
from neuronscope.profiler.running.step_shapes import StepShape
from neuronscope.runtime.frontends.models.reference import StoredProgram
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.settings.options import Options

if TYPE_CHECKING:
    from neuronscope.profiler.running.step_capture import StepCapturer


class StepGraphs(Protocol):
    """A model, as the shape-only graphs of its steps."""

    name: str
    position_limit: int | None
    vocabulary: int
    """A step gives this many logits for each token."""
    stored_options: Options

    def graph(self, shape: StepShape) -> Graph: ...


def is_made_to_generate(request: Request) -> bool:
    """Tell a language model from an embedder or a classifier, which may be of the same family."""

    def find_out() -> bool:
        from neuronscope.profiler.running.step_capture import can_generate

        return can_generate(request)

    return ModelCache(request).answer(("generates", request), bool, find_out)


def _position_limit(request: Request) -> int | None:
    def find_out() -> int | None:
        from neuronscope.profiler.running.step_capture import positions_of

        return positions_of(request)

    return ModelCache(request).answer(("positions", request), int | None, find_out)


class GeneratingGraphs:
    """The prefills and decode steps of a model that generates."""

    def __init__(self, request: Request) -> None:
        self.request = dataclasses.replace(request, phase="decode")
        self._cache = ModelCache(self.request)
        self.name, self.vocabulary, self.has_encoder = self._cache.answer(
            ("served model", self.request), tuple[str, int, bool], self._describe
        )
        self.position_limit = _position_limit(self.request)
        self.stored_options = Options()
        self.encoded_tokens = 1
        """In decode, an encoder's output has room for this many tokens. It must be set before the first such step."""
        self._graphs: dict[StepShape, Graph] = {}

    @cached_property
    def capturer(self) -> "StepCapturer":
        from neuronscope.profiler.running.step_capture import StepCapturer

        return StepCapturer(self.request)

    def _describe(self) -> tuple[str, int, bool]:
        source = self.capturer.source
        return source.name, source.text_config.vocab_size, self.capturer.has_encoder

    @property
    def can_go_back(self) -> bool:
        return self._cache.answer(("can go back", self.request), bool, lambda: self.capturer.can_go_back)

    def graph(self, shape: StepShape) -> Graph:
        if shape not in self._graphs:
            encoded_tokens = self.encoded_tokens if self.has_encoder else 1
            question = ("served step", self.request, shape, encoded_tokens)
            self._graphs[shape] = self._cache.answer(
                question, Graph, lambda: self.capturer.capture(shape, encoded_tokens)
            )
        return self._graphs[shape]


class ForwardGraphs:
    """The calls of a model that does not generate. Without `has_lengths`, its samples keep their own size."""

    vocabulary = 0

    def __init__(self, request: Request, *, has_lengths: bool) -> None:
        self._request = request
        self._has_lengths = has_lengths
        self._load = cache(GraphLoader().load)
        self.position_limit = _position_limit(request)
        self.example, self.stored_options = self._load(request, 1)
        self.name = self.example.name
        self.takes_batch = not isinstance(request.reference, StoredProgram) and LazyModel(request).takes_batch
        """A model that takes no batch size runs its example's, however few samples there are."""

    def graph(self, shape: StepShape) -> Graph:
        batch = shape.batch if self.takes_batch else None
        request = dataclasses.replace(self._request, batch=batch, seq=shape.width if self._has_lengths else None)
        return self._load(request, 1)[0]
