"""The two phases of a causal language model, against a cache that stays on the device and is updated in place."""

import inspect
from typing import Any

import torch
import transformers

from neuronscope.runtime.frontends.models.made_up_inputs import check_positions, random_tokens, text_inputs
from neuronscope.runtime.frontends.models.request import DEFAULT_TOKENS, Built, Request
from neuronscope.runtime.frontends.pytorch.call import warm_up
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.workload import Workload


def cache_argument(model: Any) -> str:
    """Return the name of the argument by which a model takes its cache."""
    accepted = inspect.signature(model.forward).parameters
    for name in ("cache", "cache_params"):
        if name in accepted:
            return name
    return "past_key_values"


def causal_call(model: Any, location: str, request: Request) -> Built:
    """Make up the inputs and the cache for one prefill or one decode step."""
    config = model.config.get_text_config(decoder=True)
    batch = request.batch or 1
    accepted = inspect.signature(model.forward).parameters
    is_decode = request.phase == "decode"
    if is_decode:
        request.check_not_given("prompt", reason="decode is timed on one token, whatever it is")
        inputs: dict[str, Any] = {"input_ids": random_tokens(config, batch, 1)}
        context = request.context or request.seq or DEFAULT_TOKENS
    else:
        inputs = dict(text_inputs(config, location, request, pad_left=True))
        context = request.context or inputs["input_ids"].shape[1]
    seq = inputs["input_ids"].shape[1]
    if context < seq:
        raise InputError(f"A cache of {context} positions cannot hold {seq} tokens. Raise --context.")
    check_positions(config, context, "--context")

    cache = transformers.StaticCache(config=model.config, max_cache_len=context)
    fixed = {cache_argument(model): cache, "use_cache": True}
    if "logits_to_keep" in accepted:
        fixed["logits_to_keep"] = 1
    # The cache learns its shapes from the first call that uses it.
    warm_up(model, {"input_ids": random_tokens(config, batch, 1)} | fixed)
    for layer in cache.layers:
        set_write_position(layer, is_decode=is_decode)
    workload = Workload(phase=request.phase or "", batch=batch, seq=None if is_decode else seq, context=context)
    return Built(model=model, kwargs=inputs | fixed, workload=workload)


def set_write_position(layer: Any, *, is_decode: bool) -> None:
    """Set a layer of the cache to write at its last position for decode, and otherwise at its first.

    Writing the last position of a sliding window costs what a write to a ring buffer would.
    """
    if hasattr(layer, "cumulative_length"):
        position = layer.max_cache_len - 1 if is_decode else 0
        layer.cumulative_length = torch.tensor(position)
        if hasattr(layer, "cumulative_length_int"):
            layer.cumulative_length_int = position
    if hasattr(layer, "has_previous_state"):
        earlier = layer.has_previous_state
        layer.has_previous_state = dict.fromkeys(earlier, is_decode) if isinstance(earlier, dict) else is_decode
