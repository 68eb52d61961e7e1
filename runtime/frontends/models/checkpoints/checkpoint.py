"""How a Hugging Face model's weights ship: their type, and their quantization if they have one."""

from typing import Any

import transformers

from neuronscope.runtime.frontends.models.checkpoints.own_dtype import own_dtype
from neuronscope.runtime.frontends.models.checkpoints.quantized import find_quantization
from neuronscope.runtime.frontends.models.configuration import Configuration
from neuronscope.runtime.frontends.models.model_files import find_model_file
from neuronscope.runtime.frontends.models.request import NoWeightsError, Request
from neuronscope.runtime.frontends.pytorch.provenance import Provenance, mark_model
from neuronscope.traces.notes import Note


class Checkpoint:
    """The facts that a model's files give of its weights. The weights themselves are not read."""

    def __init__(self, location: str, request: Request, configuration: Configuration) -> None:
        self._location = location
        self._revision = request.revision
        self._entries = configuration.entries
        self._quantized = find_quantization(location, request.revision, configuration.entries)
        is_quantized = self._quantized is not None
        self.dtype, guess = own_dtype(configuration.config, location, request.revision, is_quantized=is_quantized)
        self._notes = configuration.notes
        if guess and not request.dtype:
            self._notes += (guess,)

    def add_note(self, note: Note) -> None:
        self._notes += (note,)

    def check_loadable(self) -> None:
        if self._quantized:
            raise NoWeightsError("its weights are pre-quantized, and only their shapes and formats are read")

    def generation_config(self) -> Any:
        """Return the settings for generating that `config.json` holds, or None if they have a file of their own.

        transformers would read `config.json` again for them, and fail on a byte-order mark.
        """
        if find_model_file(self._location, "generation_config.json", self._revision):
            return None
        return transformers.GenerationConfig.from_model_config(dict(self._entries))

    def marked(self, model: Any) -> Any:
        """Mark a model's weights with their stored formats and with what was assumed, and return the model."""
        if self._quantized:
            self._quantized.mark(model)
        mark_model(model, Provenance(self._notes))
        return model
