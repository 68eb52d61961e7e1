"""Capture the steps in which a language model generates."""

import dataclasses
from functools import cache
from typing import Any

from msgspec.structs import replace

from neuronscope.profiler.running.step_shapes import StepShape
from neuronscope.runtime.frontends.models.caches import with_windows
from neuronscope.runtime.frontends.models.causal import generating_class
from neuronscope.runtime.frontends.models.huggingface import HuggingFaceSource
from neuronscope.runtime.frontends.models.loader import find_source
from neuronscope.runtime.frontends.models.made_up_inputs import position_limit
from neuronscope.runtime.frontends.models.prompts import make_prompt
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.models.stepping import Stepper
from neuronscope.runtime.frontends.pytorch.call import Captured, capture
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import InputError


def capture_step(
    name: str, stepper: Stepper, shape: StepShape, inputs: dict[str, Any], *, shape_only: bool
) -> Captured:
    """Capture one pass of a generating model."""
    captured = capture(stepper.step, (), inputs, shape_only=shape_only)
    graph = replace(captured.graph, name=f"{name}: {shape.describe()}", workload=shape.workload)
    if shape.phase == "prefill":
        follows_cache = not stepper.has_encoder and shape.width < shape.context
        graph = with_windows(graph, stepper.model, follows_cache=follows_cache)
    return replace(captured, graph=graph, example=[])


def hugging_face_source(request: Request) -> HuggingFaceSource | None:
    # The kind is checked first, because loading a Python file or a .pt2 runs its code.
    if not isinstance(request.reference, LocalFolder | HubId):
        return None
    source = find_source(request)
    return source if isinstance(source, HuggingFaceSource) else None


def positions_of(request: Request) -> int | None:
    source = hugging_face_source(request)
    return position_limit(source.text_config) if source else None


def can_generate(request: Request) -> bool:
    source = hugging_face_source(request)
    if source is None:
        return False
    model = source.model(shape_only=True)
    return generating_class(model.config) is not None and (not model.config.architectures or model.can_generate())


class StepCapturer:
    """A generating model without its weights, from which any step can be captured."""

    def __init__(self, request: Request) -> None:
        self._request = request
        source = hugging_face_source(request)
        if source is None:
            raise InputError(
                f"Only a language model, as a Hugging Face id or folder, has output tokens, and "
                f"{request.model or 'the demo'} is not one. Leave out --output-tokens."
            )
        self.source = source
        self._model = source.model(shape_only=True)
        self.has_encoder = bool(self._model.config.is_encoder_decoder)
        self._stepper = cache(self._make_stepper)

    @property
    def can_go_back(self) -> bool:
        return self._stepper(1, 1).can_go_back

    def _make_stepper(self, batch: int, source_tokens: int) -> Stepper:
        request = dataclasses.replace(self._request, batch=batch, seq=source_tokens)
        return Stepper(self._model, make_prompt(self._model, self.source.location, request))

    def capture(self, shape: StepShape, encoded_tokens: int) -> Graph:
        """In decode, an encoder's output has room for `encoded_tokens`."""
        is_prefill = shape.phase == "prefill"
        source_tokens, width = 1, shape.width
        if self.has_encoder:
            source_tokens, width = (shape.width, 1) if is_prefill else (encoded_tokens, shape.width)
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
        graph = capture_step(self.source.name, stepper, shape, inputs, shape_only=True).graph
        return replace(graph, narrowed_to=self._request.narrow_dtype)
