"""One pass of a causal model over a few tokens, against a static cache whose position the caller sets."""

import copy
import inspect
from types import MethodType
from typing import Any

import torch
import transformers
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from neuronscope.runtime.frontends.models.causal import cache_argument, set_write_position
from neuronscope.runtime.frontends.models.made_up_inputs import position_limit, random_tokens
from neuronscope.runtime.frontends.pytorch.call import has_meta_weights, warm_up


def _step(
    model: Any, input_ids: torch.Tensor, cache: Any, last: torch.Tensor | None = None, **inputs: Any
) -> torch.Tensor:
    """Return the next token after each position, or only after the position `last`. The device chooses it."""
    model_selects_last = last is not None and "logits_to_keep" in inspect.signature(model.forward).parameters
    inputs[cache_argument(model)] = cache
    if model_selects_last:
        inputs["logits_to_keep"] = last
    logits: torch.Tensor = model(input_ids=input_ids, use_cache=True, **inputs).logits
    if last is not None and not model_selects_last:
        logits = logits[:, last]
    return logits.argmax(-1)


def _zero_state(layer: Any) -> None:
    """Erase the values that a layer of the cache holds, but not its position."""
    for name, value in vars(layer).items():
        if name == "cumulative_length":
            continue
        items = value.values() if isinstance(value, dict) else [value]
        for item in items:
            if isinstance(item, torch.Tensor):
                item.zero_()


def _visibility(parents: list[int]) -> torch.Tensor:
    """Return which tokens of a tree each token may attend to: itself and its ancestors."""
    sees = torch.eye(len(parents), dtype=torch.bool)
    for index, parent in enumerate(parents):
        if parent >= 0:
            sees[index] |= sees[parent]
    return sees


class Stepper:
    """A causal model with its cache. It makes the inputs of each pass, and `step` is the function to capture."""

    def __init__(self, model: Any, batch: int) -> None:
        self.step = MethodType(_step, model)
        self.batch = batch
        self.config = model.config.get_text_config(decoder=True)
        self._dtype = model.dtype
        self.is_shape_only = has_meta_weights(model)
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=1)
        layers = self.cache.layers
        self.has_sliding_window = any(type(layer) is StaticSlidingWindowLayer for layer in layers)
        # A sliding layer counts its position in Python, which a program cannot follow. The mask makes the window.
        layers[:] = [StaticLayer(1) if type(layer) is StaticSlidingWindowLayer else layer for layer in layers]
        self.can_go_back = all(type(layer) is StaticLayer for layer in layers)
        """A recurrent state cannot forget a token, so it can take neither padding nor guesses."""
        # The cache learns its shapes from the first call that uses it.
        warm_up(
            model,
            {"input_ids": random_tokens(self.config, batch, 1), cache_argument(model): self.cache, "use_cache": True},
        )
        for layer in layers:
            set_write_position(layer, is_decode=False)
            if not self.is_shape_only:
                _zero_state(layer)

    def cache_of(self, context: int, position: int) -> Any:
        """Return the cache with room for `context` positions, set to write from `position`. Its contents are kept."""
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        for layer in cache.layers:
            if getattr(layer, "keys", None) is not None and layer.max_cache_len != context:
                layer.keys = self._resized(layer.keys, context)
                layer.values = self._resized(layer.values, context)
                layer.max_cache_len = context
            set_write_position(layer, is_decode=position > 0)
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = torch.tensor(position)
        return cache

    def _resized(self, tensor: torch.Tensor, context: int) -> torch.Tensor:
        if self.is_shape_only:
            return torch.empty((*tensor.shape[:2], context, tensor.shape[3]), dtype=tensor.dtype, device="meta")
        return torch.nn.functional.pad(tensor, (0, 0, 0, context - tensor.shape[2]))

    def inputs(
        self,
        tokens: list[int],
        context: int,
        position: int,
        *,
        last: int | None = None,
        parents: list[int] | None = None,
    ) -> dict[str, Any]:
        """Return the arguments of `step` for a pass over `tokens`, which are written from `position`.

        With `parents`, the tokens form a tree: each follows the token at that index, or the cache where it is -1.
        """
        depths = torch.arange(len(tokens))
        inputs = {"input_ids": torch.tensor([tokens] * self.batch), "cache": self.cache_of(context, position)}
        if last is not None:
            inputs["last"] = torch.tensor([last])
        if parents is not None:
            sees = _visibility(parents)
            depths = sees.sum(1) - 1
            mask = torch.full((1, 1, len(tokens), context), torch.finfo(self._dtype).min, dtype=self._dtype)
            mask[..., :position] = 0
            mask[..., position : position + len(tokens)].masked_fill_(sees, 0)
            inputs["attention_mask"] = mask
        if self.takes_positions:
            # Padding and guesses may lie past the model's last position. Their results are never used.
            limit = position_limit(self.config) or position + len(tokens)
            inputs["position_ids"] = (position + depths).clamp_max(limit - 1)[None]
        return inputs
