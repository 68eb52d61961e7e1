"""How a Hugging Face model's weights ship: their type, and their quantization if they have one."""

from typing import Any

from neuronscope.runtime.frontends.models.checkpoints.own_dtype import own_dtype
from neuronscope.runtime.frontends.models.checkpoints.quantized import find_quantization
from neuronscope.runtime.frontends.models.configuration import Configuration
from neuronscope.runtime.frontends.models.request import NoWeightsError, Request
from neuronscope.runtime.frontends.pytorch.provenance import Provenance, mark_model


class Checkpoint:
    """The facts that a model's files give of its weights. The weights themselves are not read."""

    def __init__(self, location: str, request: Request, configuration: Configuration) -> None:
        self._quantized = find_quantization(location, request.revision, configuration.entries)
        is_quantized = self._quantized is not None
        self.dtype, guess = own_dtype(configuration.config, location, request.revision, is_quantized=is_quantized)
        self._notes = configuration.notes
        if guess and not request.dtype:
            self._notes += (guess,)

    def check_loadable(self) -> None:
        if self._quantized:
            raise NoWeightsError("its weights are pre-quantized, and only their shapes and formats are read")

    def marked(self, model: Any) -> Any:
        """Mark a model's weights with their stored formats and with what was assumed, and return the model."""
        if self._quantized:
            self._quantized.mark(model)
        mark_model(model, Provenance(self._notes))
        return model
