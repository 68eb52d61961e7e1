"""One pass of a generating model over a few tokens, against a static cache whose position the caller sets."""

import copy
import inspect
from types import MethodType
from typing import Any

import torch
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from neuronscope.runtime.frontends.models.caches import (
    WindowLayer,
    cache_argument,
    new_cache,
    self_attention_part,
    set_phase,
    window_lengths,
)
from neuronscope.runtime.frontends.models.made_up_inputs import position_limit, random_tokens
from neuronscope.runtime.frontends.models.prompts import Prompt
from neuronscope.runtime.frontends.pytorch.call import has_meta_weights, warm_up
from neuronscope.traces.errors import InputError


def step(
    model: Any, input_ids: torch.Tensor, cache: Any, last: torch.Tensor | int | None = None, **inputs: Any
) -> dict[str, torch.Tensor]:
    """Return the logits after each token, or after those that `last` gives: by position, or as a count from the end."""
    model_selects_last = last is not None and "logits_to_keep" in inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder:
        inputs = _for_encoder_decoder(model, input_ids, cache, **inputs)
    else:
        inputs["input_ids"] = input_ids
    for name, numbers in inputs.pop("constants", {}).items():
        inputs[name] = torch.tensor(numbers)
    if model_selects_last:
        inputs["logits_to_keep"] = last
    logits: torch.Tensor = model(**inputs, **{cache_argument(model): cache}, use_cache=True).logits
    if last is not None and not model_selects_last:
        logits = logits[:, -last:] if isinstance(last, int) else logits[:, last]
    return {"logits": logits}


def _for_encoder_decoder(
    model: Any, input_ids: torch.Tensor, cache: Any, source: dict[str, torch.Tensor], **decoder_inputs: Any
) -> dict[str, Any]:
    """Name the decoder's inputs as an encoder-decoder takes them, beside the encoder's."""
    batch = input_ids.shape[0]
    own_cache = self_attention_part(cache)
    if "attention_mask" not in decoder_inputs and not any(own_cache.is_sliding):
        # Some decoders would make a mask as long as their position, which a program of fixed shapes cannot.
        decoder_inputs["attention_mask"] = torch.ones(batch, own_cache.get_max_length(), dtype=torch.bool)
    inputs = {f"decoder_{name}": value for name, value in (decoder_inputs | {"input_ids": input_ids}).items()}
    if all(cache.is_updated.values()):
        # The decoder must be given the encoder's output, though it reads only the cache that was made from it.
        unread = torch.empty((batch, *cache.encoded_shape), dtype=model.dtype)
        inputs["encoder_outputs"] = cache.encoded_class(last_hidden_state=unread)
    return inputs | source


def encoder_inputs(source: dict[str, torch.Tensor], *, is_decode: bool) -> dict[str, Any]:
    """Return what `step` needs of an encoder's inputs. In decode, that is only the mask of their padding."""
    if is_decode:
        source = {name: value for name, value in source.items() if name == "attention_mask"}
    return {"source": source}


def prepare_cache(model: Any, cache: Any, batch: int, source: dict[str, torch.Tensor]) -> None:
    """Call the model once, since a cache learns its shapes from the first call that uses it."""
    tokens = random_tokens(model.config.get_text_config(decoder=True), batch, 1)
    inputs = {cache_argument(model): cache, "use_cache": True}
    if not model.config.is_encoder_decoder:
        warm_up(model, inputs | {"input_ids": tokens})
        return

    def keep_form(_module: Any, _inputs: Any, output: Any) -> None:
        cache.encoded_class = type(output)
        cache.encoded_shape = tuple(output.last_hidden_state.shape[1:])

    with model.get_encoder().register_forward_hook(keep_form):
        warm_up(model, inputs | source | {"decoder_input_ids": tokens})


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
    """A model with its cache. It makes the inputs of each pass, and `step` is the function to capture."""

    def __init__(self, model: Any, prompt: Prompt) -> None:
        self.model = model
        self.step = MethodType(step, model)
        self.batch = len(prompt.tokens)
        self.config = model.config.get_text_config(decoder=True)
        self.has_encoder = bool(model.config.is_encoder_decoder)
        self.is_shape_only = has_meta_weights(model)
        positions_name = "decoder_position_ids" if self.has_encoder else "position_ids"
        self.takes_positions = positions_name in inspect.signature(model.forward).parameters
        self._prompt = prompt
        self._position_shift = 0
        """An image whose tokens are numbered by row and column moves the positions of all that follows by this."""
        self._stream_lengths_by_context: dict[int, list[dict[str, int]]] = {}

        self.cache = new_cache(model, 1)
        layers = self_attention_part(self.cache).layers
        windows = window_lengths(model)
        self.shortest_window = min(windows.values(), default=None)
        for index, window in windows.items():
            if type(layers[index]) is StaticSlidingWindowLayer:
                layers[index] = WindowLayer(window)
            elif hasattr(layers[index], "compressed_states"):
                raise InputError(
                    f"{type(model).__name__} pools its past beside a sliding window, and counts its position in "
                    "Python, which a program cannot follow. Time one step with `run --phase prefill` or `decode`."
                )
        self.can_go_back = all(type(layer) in (StaticLayer, WindowLayer) for layer in layers)
        """A recurrent state cannot forget a token, so it can take neither padding nor guesses."""
        prepare_cache(model, self.cache, self.batch, prompt.source)
        if not self.is_shape_only:
            for layer in layers:
                _zero_state(layer)

    def _cache_of(self, context: int, position: int, spare_slots: int, last: int | None) -> Any:
        """Return the cache with room for `context` positions, set to write from `position`. Its contents are kept."""
        cache = copy.copy(self.cache)
        if self.has_encoder:
            cache.self_attention_cache = copy.copy(cache.self_attention_cache)
        own_cache = self_attention_part(cache)
        own_cache.layers = [copy.copy(layer) for layer in own_cache.layers]
        set_phase(cache, is_decode=position > 0)
        for index, layer in enumerate(own_cache.layers):
            slots = context
            if isinstance(layer, WindowLayer):
                slots = min(context, layer.window + spare_slots)
                layer.wraps = slots < context
                layer.prompt_end = torch.tensor(last) if layer.wraps and last is not None else None
            if getattr(layer, "keys", None) is not None and layer.max_cache_len != slots:
                layer.keys = self._resized(layer.keys, 2, slots)
                layer.values = self._resized(layer.values, 2, slots)
                if getattr(layer, "compressed_states", None):
                    lengths = self._stream_lengths(context)[index]
                    streams = layer.compressed_states.items()
                    layer.compressed_states = {name: self._resized(held, 1, lengths[name]) for name, held in streams}
                layer.max_cache_len = slots
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = torch.tensor(position)
        return cache

    def _stream_lengths(self, context: int) -> list[dict[str, int]]:
        """Return the length of each further stream that a layer keeps, such as an indexer's keys.

        A stream may pool several positions in one entry, and only a call of the model tells how many.
        """
        if context not in self._stream_lengths_by_context:
            cache = new_cache(self.model, context)
            prepare_cache(self.model, cache, self.batch, self._prompt.source)
            self._stream_lengths_by_context[context] = [
                {name: stream.shape[1] for name, stream in getattr(layer, "compressed_states", {}).items()}
                for layer in self_attention_part(cache).layers
            ]
        return self._stream_lengths_by_context[context]

    def _resized(self, tensor: torch.Tensor, axis: int, length: int) -> torch.Tensor:
        if self.is_shape_only:
            shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
            return torch.empty(shape, dtype=tensor.dtype, device="meta")
        later_axes = (0, 0) * (tensor.ndim - axis - 1)
        return torch.nn.functional.pad(tensor, (*later_axes, 0, length - tensor.shape[axis]))

    def inputs(
        self,
        tokens: list[int],
        context: int,
        position: int,
        *,
        spare_slots: int,
        last: int | None = None,
        parents: list[int] | None = None,
    ) -> dict[str, Any]:
        """Return the arguments of `step` for a pass over `tokens`, which are written from `position`.

        A sliding window keeps `spare_slots` more positions, so that as many wrong guesses overwrite none that it needs.
        `last` is the end of the prompt, in prefill.
        With `parents`, the tokens form a tree: each follows the token at that index, or the cache where it is -1.
        """
        depths = torch.arange(len(tokens))
        input_ids = torch.tensor([tokens] * self.batch)
        inputs = {"input_ids": input_ids, "cache": self._cache_of(context, position, spare_slots, last)}
        if self.has_encoder:
            inputs |= encoder_inputs(self._prompt.source, is_decode=last is None)
        elif last is not None:
            inputs["last"] = torch.tensor([last])
        if parents is not None:
            sees = _visibility(parents)
            depths = sees.sum(1) - 1
            dtype = self.model.dtype
            mask = torch.full((1, 1, len(tokens), context), torch.finfo(dtype).min, dtype=dtype)
            mask[..., :position] = 0
            mask[..., position : position + len(tokens)].masked_fill_(sees, 0)
            inputs["attention_mask"] = mask
        if self.takes_positions:
            # Padding and guesses may lie past the model's last position. Their results are never used.
            limit = position_limit(self.config) or position + len(tokens)
            inputs["position_ids"] = (position + self._position_shift + depths).clamp_max(limit - 1)[None]
        if self._prompt.image and last is not None:
            inputs |= self._prompt.image.prefill_inputs(self.model, input_ids)
            if self.takes_positions:
                self._position_shift = int(inputs["position_ids"][..., last].max()) - last
        return inputs
