"""Capture the steps in which a model is served, each shape once."""

import dataclasses
from functools import cache
from typing import Any, Protocol

from msgspec.structs import replace

from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.profiler.running.step_shapes import StepShape
from neuronscope.runtime.frontends.models.caches import with_windows
from neuronscope.runtime.frontends.models.causal import generating_class
from neuronscope.runtime.frontends.models.huggingface import HuggingFaceSource
from neuronscope.runtime.frontends.models.loader import find_source
from neuronscope.runtime.frontends.models.made_up_inputs import position_limit
from neuronscope.runtime.frontends.models.prompts import make_prompt
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder, StoredProgram
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.models.stepping import Stepper
from neuronscope.runtime.frontends.pytorch.call import Captured, capture
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import Options


def capture_step(
    name: str, stepper: Stepper, shape: StepShape, inputs: dict[str, Any], *, shape_only: bool
) -> Captured:
    """Capture one pass of a generating model."""
    captured = capture(stepper.step, (), inputs, shape_only=shape_only)
    graph = replace(captured.graph, name=f"{name}: {shape.describe()}", workload=shape.workload)
    if shape.phase == "prefill" and (stepper.has_encoder or shape.width == shape.context):
        graph = with_windows(graph, stepper.model)
    return replace(captured, graph=graph, example=[])


class StepGraphs(Protocol):
    """A model, as the shape-only graphs of its steps."""

    name: str
    position_limit: int | None
    vocabulary: int
    """A step gives this many logits for each token."""
    stored_options: Options

    def graph(self, shape: StepShape) -> Graph: ...


def _hugging_face_source(request: Request) -> HuggingFaceSource | None:
    # The kind is checked first, because loading a Python file or a .pt2 runs its code.
    if not isinstance(request.reference, LocalFolder | HubId):
        return None
    source = find_source(request)
    return source if isinstance(source, HuggingFaceSource) else None


def is_made_to_generate(request: Request) -> bool:
    """Tell a language model from an embedder or a classifier, which may be of the same family."""
    source = _hugging_face_source(request)
    if source is None:
        return False
    model = source.model(shape_only=True)
    return generating_class(model.config) is not None and (not model.config.architectures or model.can_generate())


class GeneratingGraphs:
    """The prefills and decode steps of a model that generates."""

    def __init__(self, request: Request) -> None:
        self._request = dataclasses.replace(request, phase="decode")
        source = _hugging_face_source(self._request)
        if source is None:
            raise InputError(
                f"Only a language model, as a Hugging Face id or folder, has output tokens, and "
                f"{request.model or 'the demo'} is not one. Leave out --output-tokens."
            )
        self.source = source
        self.name = source.name
        self.position_limit = position_limit(source.text_config)
        self.vocabulary: int = source.text_config.vocab_size
        self.stored_options = Options()
        self.encoded_tokens = 1
        """In decode, an encoder's output has room for this many tokens. It must be set before the first such step."""
        self._model = source.model(shape_only=True)
        self.has_encoder = bool(self._model.config.is_encoder_decoder)
        self._stepper = cache(self._make_stepper)
        self._graphs: dict[StepShape, Graph] = {}

    @property
    def can_go_back(self) -> bool:
        return self._stepper(1, 1).can_go_back

    def graph(self, shape: StepShape) -> Graph:
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(shape)
        return self._graphs[shape]

    def _make_stepper(self, batch: int, source_tokens: int) -> Stepper:
        request = dataclasses.replace(self._request, batch=batch, seq=source_tokens)
        return Stepper(self._model, make_prompt(self._model, self.source.location, request))

    def _capture(self, shape: StepShape) -> Graph:
        is_prefill = shape.phase == "prefill"
        source_tokens, width = 1, shape.width
        if self.has_encoder:
            source_tokens, width = (shape.width, 1) if is_prefill else (self.encoded_tokens, shape.width)
        stepper = self._stepper(shape.batch, source_tokens)
        position = 0 if is_prefill and self.has_encoder else shape.context - width
        if not is_prefill:
            position = max(position, 1)
        if position == 0:
            inputs = stepper.inputs([0] * width, shape.context, 0, spare_slots=0, last=width - 1)
        else:
            # After cached tokens, a sliding window has to hold them beside the new ones.
            inputs = stepper.inputs([0] * width, shape.context, position, spare_slots=width - 1)
            if is_prefill:
                inputs["last"] = 1
        graph = capture_step(self.name, stepper, shape, inputs, shape_only=True).graph
        return replace(graph, narrowed_to=self._request.narrow_dtype)


class ForwardGraphs:
    """The calls of a model that does not generate. Without `has_lengths`, its samples keep their own size."""

    vocabulary = 0

    def __init__(self, request: Request, *, has_lengths: bool) -> None:
        self._request = request
        self._has_lengths = has_lengths
        self._load = cache(GraphLoader().load)
        source = _hugging_face_source(request)
        self.position_limit = position_limit(source.text_config) if source else None
        self.example, self.stored_options = self._load(request, 1)
        self.name = self.example.name
        self.takes_batch = not isinstance(request.reference, StoredProgram) and find_source(request).takes_batch
        """A model that takes no batch size runs its example's, however few samples there are."""

    def graph(self, shape: StepShape) -> Graph:
        batch = shape.batch if self.takes_batch else None
        request = dataclasses.replace(self._request, batch=batch, seq=shape.width if self._has_lengths else None)
        return self._load(request, 1)[0]
