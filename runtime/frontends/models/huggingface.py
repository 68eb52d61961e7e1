"""Load a Hugging Face model, by its id or from a folder with a `config.json`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.initialization import no_init_weights

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.fences.transformers import model_from_config
from neuronscope.runtime.frontends.models.causal import causal_call, generating_class
from neuronscope.runtime.frontends.models.checkpoints.checkpoint import Checkpoint
from neuronscope.runtime.frontends.models.configuration import needs_remote_code, read_configuration
from neuronscope.runtime.frontends.models.factory import weights_of
from neuronscope.runtime.frontends.models.layout import location_of, name_of
from neuronscope.runtime.frontends.models.made_up_inputs import forward_call
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder
from neuronscope.runtime.frontends.models.request import Built, NoWeightsError, Request, Unrounded
from neuronscope.runtime.frontends.pytorch.weightless import without_weights
from neuronscope.traces.errors import InputError, describe, unknown_name


@contextmanager
def _remote_code_explained(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise needs_remote_code(name) from error


def _configure_transformers() -> None:
    # On a CPU, transformers would copy grouped key and value heads, or hide query heads among the positions.
    os.environ["TRANSFORMERS_SDPA_FORCE_GQA"] = "1"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()  # Downloads keep their progress bars.


def _holds_weights(folder: Path) -> bool:
    return any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir())


class HuggingFaceSource:
    """The loader of a Hugging Face model. It reads the configuration at once, and the weights only when asked."""

    takes_batch = True

    def __init__(self, reference: LocalFolder | HubId, request: Request, model_class: Any = None) -> None:
        """A `model_class` replaces the one that the configuration names, except in prefill and decode."""
        self.request = request
        self._folder = reference.folder if isinstance(reference, LocalFolder) else None
        self.location = location_of(reference)
        """This is the folder or the id, as transformers takes it."""
        self.name = name_of(reference)
        self._trust = {"trust_remote_code": request.trust_remote_code}
        _configure_transformers()
        configuration = read_configuration(self.location, request)
        self._config = configuration.config
        self._checkpoint = Checkpoint(self.location, request, configuration)
        self._own_dtype = self._checkpoint.dtype
        self._dtype = TORCH_DTYPES[request.dtype] if request.dtype else self._own_dtype
        self._class = model_class if model_class and not request.uses_cache else self._model_class()

    def _model_class(self) -> Any:
        config = self._config
        if self.request.uses_cache:
            auto_class = generating_class(config)
            if auto_class is None:
                raise InputError(
                    f"Prefill and decode need a causal language model or an encoder-decoder, and {self.name} is "
                    "neither. Use `run` without --phase, or `plan` without --output-tokens."
                )
            return auto_class
        if not config.architectures or not config.architectures[0]:
            return transformers.AutoModel
        architecture = config.architectures[0]
        built_in = getattr(transformers, architecture, None)
        if self.request.trust_remote_code or built_in is None:
            # A model with its own code says which Auto class loads each of its classes.
            for auto_class, own_class in getattr(config, "auto_map", {}).items():
                if own_class.endswith(f".{architecture}"):
                    return getattr(transformers, auto_class)
        if built_in is None:
            prefix = type(config).__name__.removesuffix("Config")
            same_family = [name for name in dir(transformers) if name.startswith(prefix)]
            raise unknown_name("architecture", architecture, same_family)
        return built_in

    @property
    def text_config(self) -> Any:
        return self._config.get_text_config(decoder=True)

    def model(self, *, shape_only: bool) -> Any:
        with _remote_code_explained(self.name):
            model = self._skeleton if shape_only else self._pretrained(self._dtype)
        model.eval()
        # The other forms of experts either read routing values in Python or copy a weight for each token.
        if any(hasattr(module, "has_gate") for module in model.modules()):
            model.set_experts_implementation("grouped_mm")
        return model

    def build(self, *, shape_only: bool, batch: int | None = None) -> Built:
        model = self.model(shape_only=shape_only)
        call = causal_call if self.request.uses_cache else forward_call
        built = call(model, self.location, replace(self.request, batch=batch or self.request.batch))
        unrounded = Unrounded(lambda: weights_of(self._pretrained(self._own_dtype)))
        return replace(built, unrounded=unrounded)

    @property
    def _runs_own_code(self) -> bool:
        return self.request.trust_remote_code and self._class.__name__ in getattr(self._config, "auto_map", {})

    @cached_property
    def _skeleton(self) -> Any:
        """Build the model without weights, once for all its batch sizes."""
        is_auto = hasattr(self._class, "from_config")
        config = deepcopy(self._config)  # A model takes `gradient_checkpointing` out of the one that it is built from.
        try:
            with without_weights(), no_init_weights():
                if is_auto:
                    own_code = {"code_revision": self.request.revision} if self._runs_own_code else {}
                    model = self._class.from_config(config, dtype=self._dtype, **self._trust, **own_code)
                else:
                    model = model_from_config(self._class, config, self._dtype)
                model.tie_weights()
        except (TypeError, RuntimeError, ImportError, KeyError, ValueError, ZeroDivisionError) as error:
            if "trust_remote_code" in str(error):
                raise
            raise InputError(f"Cannot build {self.name} from its config.json: {describe(error)}.") from error
        return self._checkpoint.marked(model)

    def check_has_weights(self) -> None:
        self._checkpoint.check_loadable()
        if self._folder and not _holds_weights(self._folder):
            raise NoWeightsError("its folder holds no weights")

    def _pretrained(self, dtype: torch.dtype) -> Any:
        self.check_has_weights()
        try:
            model = self._class.from_pretrained(
                self.location,
                config=self._config,
                dtype=dtype,
                revision=self.request.revision,
                generation_config=self._checkpoint.generation_config(),
                **self._trust,
            )
        except Exception as error:
            if isinstance(error, OSError) and not self._folder:
                raise NoWeightsError("its weights could not be downloaded") from error
            raise InputError(
                f"Cannot load the weights of {self.name} ({describe(error)}). Replace them, or pass --shape-only."
            ) from error
        return self._checkpoint.marked(model)
