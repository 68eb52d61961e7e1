"""Load a PEFT adapter onto the base model that it names."""

import copy
import re
import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import safetensors
import torch
import transformers

from neuronscope.runtime.frontends.models.huggingface import HuggingFaceSource
from neuronscope.runtime.frontends.models.layout import ADAPTER_CONFIG, base_of_adapter, location_of, name_of
from neuronscope.runtime.frontends.models.model_files import find_model_file, read_model_json
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder
from neuronscope.runtime.frontends.models.request import NoWeightsError, Request
from neuronscope.runtime.frontends.pytorch.weightless import without_weights
from neuronscope.traces.errors import InputError, describe
from neuronscope.traces.notes import Note

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_HEAD_WEIGHT = re.compile(r"\b(classifier|score)(\.(?!lora_)\w+)*\.weight$")
# An adapter for one of these tasks brings a head that its base model may lack.
_CLASSES_BY_TASK = {
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "QUESTION_ANS": transformers.AutoModelForQuestionAnswering,
    "FEATURE_EXTRACTION": transformers.AutoModel,
}


class AdapterSource(HuggingFaceSource):
    """The loader of a base model with an adapter in its layers. Only the adapter's weights are trainable."""

    def __init__(self, reference: LocalFolder | HubId, request: Request) -> None:
        self._adapter_location = location_of(reference)
        self._adapter_revision = request.revision
        name = name_of(reference)
        entries = read_model_json(self._adapter_location, ADAPTER_CONFIG, request.revision) or {}
        self._adapter_config = _adapter_config(entries, name)
        base, revision = base_of_adapter(entries, self._adapter_location, name)
        task = entries.get("task_type")
        own_class = (entries.get("auto_mapping") or {}).get("base_model_class") or ""
        model_class = _CLASSES_BY_TASK.get(str(task)) or getattr(transformers, own_class, None)
        try:
            super().__init__(base, replace(request, model=base.text, revision=revision), model_class)
        except InputError as error:
            raise InputError(f"{name} is an adapter of {base.text}, which cannot be loaded. {error}") from error
        if task in ("SEQ_CLS", "TOKEN_CLS"):
            self._config.num_labels = self._saved_labels() or self._config.num_labels
        kind = str(entries["peft_type"])
        note = Note(f"The {kind} adapter runs beside the weights of {self.name}, unmerged and in their type.")
        self._checkpoint.add_note(note)
        self.name = name

    def _weight_file(self) -> Path | None:
        found = (find_model_file(self._adapter_location, name, self._adapter_revision) for name in _WEIGHT_FILES)
        return next(filter(None, found), None)

    def _saved_labels(self) -> int | None:
        """Return the number of classes, which only the shape of the adapter's own head tells."""
        file = self._weight_file()
        if file is None or file.suffix != ".safetensors":
            return None
        try:
            with safetensors.safe_open(file, "pt") as weights:
                names = weights.keys()
                heads = [name for name in names if _HEAD_WEIGHT.search(name)]
                return min((weights.get_slice(name).get_shape()[0] for name in heads), default=None)
        except safetensors.SafetensorError as error:
            raise InputError(f"Cannot read {file} ({describe(error)}). Replace it.") from error

    @cached_property
    def _skeleton(self) -> Any:
        base = super()._skeleton
        config = copy.deepcopy(self._adapter_config)
        if isinstance(getattr(config, "init_lora_weights", None), str):
            config.init_lora_weights = True  # The other ways to start read the values of the base's weights.
        try:
            with without_weights(), warnings.catch_warnings(action="ignore"):
                return peft.get_peft_model(base, config, autocast_adapter_dtype=False).get_base_model()
        except Exception as error:
            raise InputError(
                f"The adapter {self.name} does not suit its base model ({describe(error)}). Mend its {ADAPTER_CONFIG}."
            ) from error

    def check_has_weights(self) -> None:
        if self._weight_file() is None:
            raise NoWeightsError("the adapter has no weights")
        try:
            super().check_has_weights()
        except NoWeightsError as absent:
            raise NoWeightsError(f"its base model cannot be run: {absent}") from absent

    def _pretrained(self, dtype: torch.dtype) -> Any:
        self.check_has_weights()
        try:
            base = super()._pretrained(dtype)
        except NoWeightsError as absent:
            raise NoWeightsError("the weights of its base model are absent") from absent
        try:
            with warnings.catch_warnings(action="ignore"):
                adapted = peft.PeftModel.from_pretrained(
                    base,
                    self._adapter_location,
                    revision=self._adapter_revision,
                    config=copy.deepcopy(self._adapter_config),
                    is_trainable=True,
                    autocast_adapter_dtype=False,
                )
        except Exception as error:
            raise InputError(
                f"Cannot load the weights of the adapter {self.name} ({describe(error)}). Replace them, or pass "
                "--shape-only."
            ) from error
        return adapted.get_base_model()


def _adapter_config(entries: dict[str, Any], name: str) -> Any:
    """Return the adapter's configuration, set so that its weights are trainable."""
    try:
        with warnings.catch_warnings(action="ignore"):
            config = peft.PeftConfig.from_peft_type(**entries | {"inference_mode": False})
    except Exception as error:
        raise InputError(
            f"Cannot read the {ADAPTER_CONFIG} of {name} ({describe(error)}). Mend that file, or run "
            "`pip install --upgrade peft`."
        ) from error
    if config.is_prompt_learning:
        raise InputError(
            f"{name} learns {config.num_virtual_tokens} tokens of prompt, and adds nothing to the layers. Run its base "
            f"model, {config.base_model_name_or_path}, with --seq longer by that many."
        )
    return config
