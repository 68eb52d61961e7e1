"""Example inputs for Hugging Face text, vision and speech models, from their configuration."""

import inspect
from typing import Any

import torch

from neuronscope.runtime.frontends.models.model_files import read_model_json
from neuronscope.runtime.frontends.models.request import DEFAULT_IMAGE_SIDE, DEFAULT_TOKENS, Built, Request
from neuronscope.runtime.frontends.models.tokenizer import tokenizer_for_prompt
from neuronscope.runtime.frontends.pytorch.call import has_meta_weights
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.workload import Workload

DEFAULT_AUDIO_SAMPLES = 16_000
_BYTE_VALUES = 256
"""A model with no vocabulary reads bytes or characters."""
_AUDIO_INPUTS = ("input_features", "input_values")


def position_limit(config: Any) -> int | None:
    """Return the most positions that a model allows, or None if it names no limit."""
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def check_positions(config: Any, positions: int, flag: str) -> None:
    limit = position_limit(config)
    if limit is not None and positions > limit:
        raise InputError(
            f"A sequence of {positions} tokens is longer than the model allows: it has {limit} positions. "
            f"Use a shorter {flag}."
        )


def random_tokens(config: Any, batch: int, length: int) -> torch.Tensor:
    """Draw ids from the middle of the vocabulary, since special tokens lie at its ends."""
    vocab_size = getattr(config, "vocab_size", _BYTE_VALUES)
    low = vocab_size // 4
    high = max(vocab_size // 2, low + 1)
    return torch.randint(low, high, (batch, length), generator=torch.Generator().manual_seed(0))


def text_inputs(config: Any, location: str, request: Request, *, pad_left: bool = False) -> dict[str, torch.Tensor]:
    """Return the tokens of the prompt, padded to `--seq` with a mask, or random tokens if there is no prompt."""
    batch = request.batch or 1
    if request.prompt is None:
        length = request.seq or min(DEFAULT_TOKENS, position_limit(config) or DEFAULT_TOKENS)
        check_positions(config, length, "--seq")
        return {"input_ids": random_tokens(config, batch, length)}
    tokenizer = tokenizer_for_prompt(location, request)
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


def _image_size(config: Any, location: str, revision: str | None) -> tuple[int, ...]:
    """Return the height and width that the model's preprocessor gives, or else those that its configuration names."""
    processor = read_model_json(location, "preprocessor_config.json", revision) or {}
    size = (
        processor.get("crop_size") or processor.get("size") or getattr(config, "image_size", None) or DEFAULT_IMAGE_SIDE
    )
    if isinstance(size, dict):
        if "height" in size:
            return size["height"], size["width"]
        size = size.get("shortest_edge", DEFAULT_IMAGE_SIDE)
    return (size, size) if isinstance(size, int) else tuple(size)


def _image_shape(config: Any, location: str, revision: str | None) -> tuple[int, ...]:
    """Return the shape of one image, or of one clip for a video model."""
    shape = (getattr(config, "num_channels", 3), *_image_size(config, location, revision))
    return (config.num_frames, *shape) if hasattr(config, "num_frames") else shape


def _cannot_make_up(name: str) -> InputError:
    return InputError(
        f"Inputs named {name} cannot be made up. Pass the model as file.py:name, with its own example inputs."
    )


def _audio_shape(config: Any, name: str, length: int | None) -> tuple[int, ...]:
    """Return the shape of one sample of the audio input of this name."""
    bins = getattr(config, "num_mel_bins", None)
    if name == "input_values":
        if bins:  # A spectrogram transformer takes a fixed window, and any other model a waveform.
            return config.max_length, bins
        samples = length or DEFAULT_AUDIO_SAMPLES
        return (config.audio_channels, samples) if hasattr(config, "audio_channels") else (samples,)
    if bins and hasattr(config, "max_source_positions"):  # The encoder's stem halves the frames.
        return bins, 2 * config.max_source_positions
    width = bins or getattr(config, "feature_projection_input_dim", None)
    width = width or getattr(config, "input_feat_per_channel", None)
    if not width:
        raise _cannot_make_up(name)
    return length or DEFAULT_TOKENS, width


def random_values(model: Any, batch: int, shape: tuple[int, ...]) -> torch.Tensor:
    device = "meta" if has_meta_weights(model) else "cpu"
    return torch.randn(batch, *shape, generator=torch.Generator().manual_seed(0), device=device).to(model.dtype)


def _text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True) if hasattr(config, "decoder") else config.get_text_config()


def main_input_name(model: Any) -> str:
    names = model.main_input_name
    return names if isinstance(names, str) else names[0]


def main_inputs(model: Any, main: str, location: str, request: Request) -> dict[str, Any]:
    """Make up the text, image or audio for a model whose main input is named `main`."""
    config = model.config
    batch = request.batch or 1
    accepted = inspect.signature(model.forward).parameters
    encoder_config = getattr(config, "encoder", None) or getattr(config, "encoder_config", None) or config
    # A model that compares text with images needs both. A chat model is profiled on text alone.
    takes_both = "input_ids" in accepted and "pixel_values" in accepted
    needs_both = takes_both and (main != "input_ids" or not model.can_generate())
    inputs: dict[str, Any] = {}
    if main == "input_ids" or needs_both:
        inputs |= text_inputs(_text_config(config), location, request)
    if main == "pixel_values" or needs_both:
        vision_config = getattr(config, "vision_config", None) or encoder_config
        inputs["pixel_values"] = random_values(model, batch, _image_shape(vision_config, location, request.revision))
    elif main in _AUDIO_INPUTS:
        length = None if config.is_encoder_decoder else request.seq  # With a decoder, --seq counts its tokens.
        inputs[main] = random_values(model, batch, _audio_shape(encoder_config, main, length))
    elif main != "input_ids":
        raise _cannot_make_up(main)
    return inputs


def forward_call(model: Any, location: str, request: Request) -> Built:
    """Make up the inputs for one call of a model without a cache."""
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    main = main_input_name(model)
    inputs = main_inputs(model, main, location, request)
    tokens = inputs.get("input_ids")
    notes = []
    if tokens is not None and "pixel_values" in accepted and "pixel_values" not in inputs:
        notes.append(Note("The inputs are text only, so the image encoder did not run."))
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        if tokens is None:
            tokens = text_inputs(_text_config(config), location, request)["input_ids"]
            inputs["decoder_input_ids"] = tokens
        else:
            if request.prompt is None and isinstance(getattr(config, "eos_token_id", None), int):
                tokens[:, -1] = config.eos_token_id  # An encoder-decoder's classifier looks for this token.
            inputs["decoder_input_ids"] = tokens.clone()
    if tokens is None:
        request.check_not_given("prompt", reason="it takes no text")
        if request.seq and main == "pixel_values":
            notes.append(Note("--seq has no effect on a model that takes only images."))
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    workload = Workload(batch=request.batch or 1, seq=None if tokens is None else tokens.shape[1])
    return Built(model=model, kwargs=inputs, workload=workload, notes=tuple(notes))
