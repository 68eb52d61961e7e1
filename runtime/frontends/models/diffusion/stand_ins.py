"""What a pipeline is given in place of its models and tokenizers, so that it runs from configurations alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

Call = Callable[..., Any]
"""Such a function takes a component's name, the name of one of its methods, and then that method's arguments."""


class ModelStandIn:
    """A model that hands its calls to `call`. It says that it is on the CPU, so the pipeline's own tensors are real."""

    device = torch.device("cpu")

    def __init__(self, name: str, model: torch.nn.Module, call: Call) -> None:
        self._name = name
        self._model = model
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._name, "__call__", *args, **kwargs)

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(self._model, attribute)
        if attribute in ("encode", "decode"):  # An autoencoder is called by these.
            return partial(self._call, self._name, attribute)
        return value


class TokenizerStandIn:
    """A tokenizer for which every prompt has `prompt_tokens` tokens, or as many as the pipeline allows."""

    def __init__(self, model_max_length: int, prompt_tokens: int) -> None:
        self.model_max_length = model_max_length
        self.added_tokens_encoder: dict[str, int] = {}
        self._prompt_tokens = prompt_tokens

    def __call__(
        self, text: str | list[str], *, padding: Any = False, max_length: int | None = None, **_: Any
    ) -> transformers.BatchEncoding:
        limit = max_length or self.model_max_length
        tokens = min(self._prompt_tokens, limit)
        prompts = 1 if isinstance(text, str) else len(text)
        mask = torch.zeros(prompts, limit if padding == "max_length" else tokens, dtype=torch.int64)
        mask[:, :tokens] = 1
        return transformers.BatchEncoding({"input_ids": torch.ones_like(mask), "attention_mask": mask})

    def tokenize(self, text: str) -> list[str]:
        return text.split()

    def encode(self, text: str, **_: Any) -> list[int]:
        """Pipelines measure their own instructions with this. A word is taken to be one token."""
        return [1] * len(self.tokenize(text))

    def batch_decode(self, ids: torch.Tensor, **_: Any) -> list[str]:
        return [""] * len(ids)

    def apply_chat_template(self, *_: Any, **__: Any) -> str:
        return "a prompt"
