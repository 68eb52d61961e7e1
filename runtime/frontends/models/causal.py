"""The two phases of a generating model, against a cache that stays on the device and is updated in place."""

import copy
import inspect
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from transformers.cache_utils import StaticLayer

from neuronscope.runtime.frontends.models.caches import cache_argument, new_cache, set_phase, with_windows
from neuronscope.runtime.frontends.models.images import has_vision_tower
from neuronscope.runtime.frontends.models.made_up_inputs import check_positions, position_limit, random_tokens
from neuronscope.runtime.frontends.models.prompts import Prompt, make_prompt
from neuronscope.runtime.frontends.models.request import DEFAULT_TOKENS, Built, Request
from neuronscope.runtime.frontends.models.stepping import encoder_inputs, prepare_cache, step
from neuronscope.runtime.frontends.pytorch.call import has_meta_weights
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.workload import Workload

_PLAIN_LAYERS: WeakKeyDictionary[Any, list[StaticLayer]] = WeakKeyDictionary()
"""These are the layers of an earlier cache, for each model without weights whose cache has only plain layers."""


def generating_class(config: Any) -> Any:
    """Return the Auto class that loads a model for prefill and decode, or None if the model generates no text."""
    kind = type(config)
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder and not is_encoder
    # A checkpoint may hold only the language model of a family that can also see.
    is_text_only = not has_vision_tower(config) or any(name.endswith("CausalLM") for name in config.architectures or ())
    if is_causal and is_text_only:
        return transformers.AutoModelForCausalLM
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if kind in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    has_own_code = hasattr(config, "auto_map") and not config.is_encoder_decoder and not is_encoder
    return transformers.AutoModelForCausalLM if is_causal or has_own_code else None


def causal_call(model: Any, location: str, request: Request) -> Built:
    """Make up the inputs and the cache for one prefill or one decode step."""
    config = model.config.get_text_config(decoder=True)
    batch = request.batch or 1
    is_decode = request.phase == "decode"
    has_encoder = model.config.is_encoder_decoder
    if is_decode:
        request.check_not_given("prompt", reason="decode is timed on one token, whatever it is")
    # In decode, a model without an encoder sees nothing of its prompt but the length of the cache.
    prompt = make_prompt(model, location, replace(request, seq=1) if is_decode and not has_encoder else request)
    tokens = random_tokens(config, batch, 1) if is_decode else prompt.tokens
    context = request.context or _default_context(model, prompt, request)
    if context < tokens.shape[1]:
        raise InputError(f"A cache of {context} positions cannot hold {tokens.shape[1]} tokens. Raise --context.")
    check_positions(config, context, "--context" if request.context or is_decode else "prompt")

    cache = _prepared_cache(model, prompt, batch, context)
    set_phase(cache, is_decode=is_decode)
    inputs: dict[str, Any] = {"input_ids": tokens}
    if prompt.mask is not None:
        inputs["attention_mask"] = prompt.mask
    function = model
    if has_encoder:
        function = MethodType(step, model)
        inputs |= {"cache": cache, **encoder_inputs(prompt.source, is_decode=is_decode)}
    elif prompt.image and not is_decode:
        # The model itself would return the image's features too, which a server leaves on the device.
        function = MethodType(step, model)
        inputs |= {"cache": cache, "last": 1, **prompt.image.prefill_inputs(model, tokens, prompt.mask)}
    else:
        inputs |= {cache_argument(model): cache, "use_cache": True}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            inputs["logits_to_keep"] = 1

    seq = cache.encoded_shape[0] if has_encoder else tokens.shape[1]
    workload = Workload(phase=request.phase or "", batch=batch, seq=None if is_decode else seq, context=context)
    annotate = None if is_decode else partial(with_windows, model=model)
    return Built(model=function, kwargs=inputs, workload=workload, notes=prompt.notes, annotate=annotate)


def _prepared_cache(model: Any, prompt: Prompt, batch: int, context: int) -> Any:
    """Return a cache that knows its shapes. Learning them takes a call of the model, so they are reused if possible."""
    cache = new_cache(model, context)
    if model in _PLAIN_LAYERS:
        cache.layers = [_resized(layer, batch, context) for layer in _PLAIN_LAYERS[model]]
        return cache
    prepare_cache(model, cache, batch, prompt.source)
    can_reuse = has_meta_weights(model) and not model.config.is_encoder_decoder
    if can_reuse and all(type(layer) is StaticLayer and layer.is_initialized for layer in cache.layers):
        _PLAIN_LAYERS[model] = cache.layers
    return cache


def _resized(layer: StaticLayer, batch: int, context: int) -> StaticLayer:
    def resized(tensor: Any) -> torch.Tensor:
        return torch.empty((batch, tensor.shape[1], context, tensor.shape[3]), dtype=tensor.dtype, device="meta")

    layer = copy.copy(layer)
    layer.keys, layer.values = resized(layer.keys), resized(layer.values)
    layer.batch_size, layer.max_cache_len = batch, context
    return layer


def _default_context(model: Any, prompt: Prompt, request: Request) -> int:
    if model.config.is_encoder_decoder:
        limit = position_limit(model.config.get_text_config(decoder=True)) or DEFAULT_TOKENS
        return request.seq or min(DEFAULT_TOKENS, limit)
    if request.phase == "prefill":
        return prompt.length
    return (request.seq or DEFAULT_TOKENS) + (prompt.image.tokens if prompt.image else 0)
