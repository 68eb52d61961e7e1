"""Caches of fixed size that stay on the device: for self-attention, for a sliding window, and for cross-attention."""

import inspect
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from transformers.cache_utils import StaticLayer

from neuronscope.runtime.ir.graph import Graph, Node
from neuronscope.runtime.ops import operator_of

KeysAndValues = tuple[torch.Tensor, torch.Tensor]


class WindowLayer(StaticLayer):  # type: ignore[misc]
    """The cache of a sliding window, as a ring: position p is kept in slot p modulo the number of slots.

    The layer that transformers has for this counts its position in Python, which a program cannot follow.
    """

    is_sliding = True

    def __init__(self, window: int) -> None:
        super().__init__(max_cache_len=1)
        self.window = window
        self.wraps = False
        """The context is longer than the ring. Until it is, the layer is like any other."""
        self.prompt_end: torch.Tensor | None = None
        """In prefill, this is the position of the last token that is not padding."""

    def _positions_in_slots(self, newest: torch.Tensor) -> torch.Tensor:
        """Return the position that each slot holds. An empty slot gets a future one, which a causal mask hides."""
        slots = torch.arange(self.max_cache_len)
        return torch.maximum(newest - (newest - slots) % self.max_cache_len, slots)

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        if not self.wraps:
            return self.max_cache_len, 0
        if self.prompt_end is not None:
            return query_length, 0
        # A mask takes each key's position to be its slot plus the offset, so each slot gets an offset of its own.
        positions = self._positions_in_slots(self.cumulative_length + (query_length - 1))
        return self.max_cache_len, positions - torch.arange(self.max_cache_len)

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> KeysAndValues:
        if not self.wraps:
            super().update(key_states, value_states, *args, **kwargs)
            return self.keys, self.values
        if self.prompt_end is not None:
            kept = self._positions_in_slots(self.prompt_end)
            self.keys.copy_(key_states.index_select(2, kept))
            self.values.copy_(value_states.index_select(2, kept))
            return key_states, value_states
        slots = (torch.arange(key_states.shape[2]) + self.cumulative_length) % self.max_cache_len
        self.keys.index_copy_(2, slots, key_states)
        self.values.index_copy_(2, slots, value_states)
        return self.keys, self.values


class CrossLayer(StaticLayer):  # type: ignore[misc]
    """The keys and values of an encoder's output. Prefill writes them whole, and decode only reads them."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> KeysAndValues:
        if not self.is_initialized:
            self.max_cache_len = key_states.shape[2]
            self.lazy_initialization(key_states, value_states)
        return self.keys.copy_(key_states), self.values.copy_(value_states)


def cache_argument(model: Any) -> str:
    """Return the name of the argument by which a model takes its cache."""
    accepted = inspect.signature(model.forward).parameters
    for name in ("cache", "cache_params"):
        if name in accepted:
            return name
    return "past_key_values"


def new_cache(model: Any, context: int) -> Any:
    """Return an empty cache for a model. It learns its shapes from the first call that uses it."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=context)
    if not model.config.is_encoder_decoder:
        return cache
    # Some configurations count only the encoder's layers under the usual name.
    depth = getattr(model.config, "num_decoder_layers", None) or len(cache.layers)
    cache.layers[depth:] = []
    cache.layers += [StaticLayer(context) for _ in range(depth - len(cache.layers))]
    cross_cache = transformers.Cache(layers=[CrossLayer(1) for _ in range(depth)])
    return transformers.EncoderDecoderCache(cache, cross_cache)


def self_attention_part(cache: Any) -> Any:
    """Return the part of a cache that grows with the decoder's own tokens."""
    return cache.self_attention_cache if isinstance(cache, transformers.EncoderDecoderCache) else cache


def set_phase(cache: Any, *, is_decode: bool) -> None:
    """Set a cache to write at its last position for decode, and otherwise at its first.

    Writing the last position of a sliding window costs what a write to a ring buffer would.
    """
    if isinstance(cache, transformers.EncoderDecoderCache):
        cache.is_updated = dict.fromkeys(cache.is_updated, is_decode)
    for layer in self_attention_part(cache).layers:
        if hasattr(layer, "cumulative_length"):
            position = layer.max_cache_len - 1 if is_decode else 0
            layer.cumulative_length = torch.tensor(position)
            if hasattr(layer, "cumulative_length_int"):
                layer.cumulative_length_int = position
        if hasattr(layer, "has_previous_state"):
            earlier = layer.has_previous_state
            layer.has_previous_state = dict.fromkeys(earlier, is_decode) if isinstance(earlier, dict) else is_decode


def window_lengths(model: Any) -> dict[int, int]:
    """Return the window of each layer that has one, by the layer's index. A chunk counts as a window of its length."""
    layers = transformers.StaticCache(config=model.config, max_cache_len=2**62).layers
    return {index: layer.max_cache_len for index, layer in enumerate(layers) if getattr(layer, "is_sliding", False)}


def with_windows(graph: Graph, model: Any, *, follows_cache: bool = False) -> Graph:
    """Tell each attention in a prefill which keys it sees, which only its mask's values show.

    A sliding layer has a window. With `follows_cache`, the queries are the last of the keys, and not the first.
    """
    lengths = window_lengths(model)
    if not lengths and not follows_cache:
        return graph
    in_decoder = set(model.get_decoder().modules())
    windows = {
        name: lengths.get(getattr(module, "layer_idx", -1))
        for name, module in model.named_modules()
        if module in in_decoder
    }

    def marked(node: Node) -> Node:
        # With an encoder, prefill reads one token of the decoder's, so there is nothing to skip.
        if operator_of(node).family == "attention" and node.get("attn_mask") and node["query"].shape[-2] > 1:
            cached_keys = max(node["key"].shape[-2] - node["query"].shape[-2], 0) if follows_cache else 0
            return replace(node, window=windows.get(node.module), cached_keys=cached_keys)
        return node

    return replace(graph, nodes=tuple(map(marked, graph.nodes)))
