"""Example inputs for Hugging Face text, vision and speech models, from their configuration."""

import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from neuronscope.runtime.frontends.models.request import Built, Request
from neuronscope.runtime.frontends.pytorch.call import has_meta_weights
from neuronscope.traces.errors import InputError, describe
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.workload import Workload

DEFAULT_TOKENS = 128
DEFAULT_IMAGE_SIDE = 224
DEFAULT_AUDIO_SAMPLES = 16_000


def position_limit(config: Any) -> int | None:
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def check_positions(config: Any, positions: int, flag: str) -> None:
    if positions > (position_limit(config) or positions):
        raise InputError(
            f"A sequence of {positions} tokens is longer than the model allows: it has {position_limit(config)} "
            f"positions. Use a shorter {flag}."
        )


def random_tokens(config: Any, batch: int, length: int) -> torch.Tensor:
    """Ids from the middle of the vocabulary, since special tokens lie at its ends."""
    low, high = config.vocab_size // 4, max(config.vocab_size // 2, config.vocab_size // 4 + 1)
    return torch.randint(low, high, (batch, length), generator=torch.Generator().manual_seed(0))


def _tokenizer(location: str, trust_remote_code: bool) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FileNotFoundError("it has no vocabulary")
    return tokenizer


def find_tokenizer(location: str, request: Request) -> Any:
    """None where the model comes without one."""
    with suppress(Exception):
        return _tokenizer(location, request.trust_remote_code)
    return None


def text_inputs(config: Any, location: str, request: Request, *, pad_left: bool = False) -> dict[str, torch.Tensor]:
    batch = request.batch or 1
    if request.prompt is None:
        length = request.seq or min(DEFAULT_TOKENS, position_limit(config) or DEFAULT_TOKENS)
        check_positions(config, length, "--seq")
        return {"input_ids": random_tokens(config, batch, length)}
    try:
        tokenizer = _tokenizer(location, request.trust_remote_code)
    except Exception as error:
        raise InputError(
            f"--prompt needs the tokenizer of {location} ({describe(error)}). Use --seq instead."
        ) from error
    ids = tokenizer(request.prompt)["input_ids"]
    length = request.seq or len(ids)
    if not ids:
        raise InputError("The prompt is empty. Give some text, or use --seq.")
    if len(ids) > length:
        raise InputError(f"The prompt has {len(ids)} tokens, more than --seq {length}. Shorten it, or raise --seq.")
    check_positions(config, length, "--seq" if request.seq else "--prompt")
    tokens = torch.tensor([ids] * batch)
    if length == len(ids):
        return {"input_ids": tokens}
    padding = (length - len(ids), 0) if pad_left else (0, length - len(ids))
    return {
        "input_ids": torch.nn.functional.pad(tokens, padding, value=tokenizer.pad_token_id or 0),
        "attention_mask": torch.nn.functional.pad(torch.ones_like(tokens), padding),
    }


def _image_shape(config: Any, location: str) -> tuple[int, ...]:
    file = cached_file(location, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False)
    processor = json.loads(Path(file).read_bytes()) if file else {}
    size = (
        processor.get("crop_size") or processor.get("size") or getattr(config, "image_size", None) or DEFAULT_IMAGE_SIDE
    )
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else size.get("shortest_edge", DEFAULT_IMAGE_SIDE)
    frames = (config.num_frames,) if hasattr(config, "num_frames") else ()
    return *frames, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)


def _audio_shape(config: Any, name: str, length: int | None) -> tuple[int, ...]:
    bins = getattr(config, "num_mel_bins", None)
    if name == "input_values":  # A waveform, or for spectrogram transformers a fixed window of it.
        channels = (config.audio_channels,) if hasattr(config, "audio_channels") else ()
        return (config.max_length, bins) if bins else (*channels, length or DEFAULT_AUDIO_SAMPLES)
    if bins and hasattr(config, "max_source_positions"):  # The encoder's stem halves the frames.
        return bins, 2 * config.max_source_positions
    width = bins or getattr(config, "feature_projection_input_dim", None) or config.input_feat_per_channel
    return length or DEFAULT_TOKENS, width


def forward_call(model: Any, location: str, request: Request) -> Built:
    config, batch = model.config, request.batch or 1
    accepted = inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    text_config = config.get_text_config(decoder=True) if hasattr(config, "decoder") else config.get_text_config()
    # A model that compares text with images needs both. A chat model is profiled on text alone.
    is_paired = (
        "input_ids" in accepted and "pixel_values" in accepted and (main != "input_ids" or not model.can_generate())
    )
    inputs: dict[str, Any] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    notes = []
    if main == "input_ids" or is_paired:
        inputs |= text_inputs(text_config, location, request)
        if "pixel_values" in accepted and not is_paired:
            notes.append(Note("The inputs are text only, so the image encoder did not run."))
    if main == "pixel_values" or is_paired:
        shapes["pixel_values"] = _image_shape(
            getattr(config, "vision_config", None) or getattr(config, "encoder", config), location
        )
    elif main in ("input_features", "input_values"):
        shapes[main] = _audio_shape(
            getattr(config, "encoder", config), main, None if config.is_encoder_decoder else request.seq
        )
    elif main != "input_ids":
        raise InputError(
            f"Inputs named {main} cannot be made up. Pass the model as file.py:name, with its own example inputs."
        )
    generator, device = torch.Generator().manual_seed(0), "meta" if has_meta_weights(model) else "cpu"
    for name, shape in shapes.items():
        inputs[name] = torch.randn(batch, *shape, generator=generator, device=device).to(model.dtype)

    tokens = inputs.get("input_ids")
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        if tokens is not None and request.prompt is None and isinstance(getattr(config, "eos_token_id", None), int):
            tokens[:, -1] = config.eos_token_id  # Their classifiers look for it.
        tokens = text_inputs(text_config, location, request)["input_ids"] if tokens is None else tokens.clone()
        inputs["decoder_input_ids"] = tokens
    if tokens is None:
        request.refuse("it takes no text", "prompt")
        if request.seq and main == "pixel_values":
            notes.append(Note("--seq has no effect on a model that takes only images."))
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    workload = Workload(batch=batch, seq=None if tokens is None else tokens.shape[1])
    return Built(model=model, kwargs=inputs, workload=workload, notes=tuple(notes))
