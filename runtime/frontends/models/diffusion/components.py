"""Build the components of a diffusers pipeline from their configurations, without weights."""

from typing import Any

import diffusers
import torch
import transformers

from neuronscope.runtime.fences.diffusers import avoid_float64_as_on_neuron
from neuronscope.runtime.frontends.models.checkpoints.quantized import quantization_of
from neuronscope.runtime.frontends.pytorch.weightless import without_weights
from neuronscope.traces.errors import InputError, describe


def diffusers_class(class_name: Any, owner: str) -> Any:
    """Return the class of diffusers that a configuration of `owner` names."""
    diffusers.utils.logging.set_verbosity_error()
    transformers.logging.set_verbosity_error()  # Importing a pipeline warns of image processors that are not used.
    avoid_float64_as_on_neuron()
    found = getattr(diffusers, class_name, None) if isinstance(class_name, str) else None
    if not isinstance(found, type):
        raise InputError(
            f"{owner} is a {class_name}, which diffusers {diffusers.__version__} does not have. Run "
            "`pip install --upgrade diffusers`, or pass the model as file.py:name."
        )
    return found


def build_component(component_class: Any, entries: dict[str, Any], dtype: torch.dtype, name: str) -> Any:
    """Build a model of diffusers with its weights on the meta device."""
    try:
        with without_weights():
            model = component_class.from_config(entries)
    except Exception as error:
        raise InputError(f"Cannot build {name} from its config.json: {describe(error)}.") from error
    model = model.to(dtype).eval()
    if quantized := quantization_of(name, entries):
        quantized.mark(model)
    return model
