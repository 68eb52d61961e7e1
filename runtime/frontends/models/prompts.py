"""What a generating model is given: text, text with an image, or the input of its encoder."""

from dataclasses import dataclass, field
from typing import Any

import torch

from neuronscope.runtime.frontends.models.images import Image, has_vision_tower, made_up_image
from neuronscope.runtime.frontends.models.made_up_inputs import main_input_name, main_inputs, text_inputs
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note

TEXT_ONLY = Note(
    "The prompt has no image, so the vision tower does not run. Its weights count in memory. --image-size adds one."
)


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: torch.Tensor
    """The decoder reads these in prefill. After an encoder, that is only the token that starts the answer."""
    mask: torch.Tensor | None = None
    image: Image | None = None
    source: dict[str, torch.Tensor] = field(default_factory=dict)
    """These are the inputs of an encoder-decoder's encoder."""
    notes: tuple[Note, ...] = ()

    @property
    def length(self) -> int:
        """Count the tokens that the user gave, to the encoder if it takes text, and otherwise to the decoder."""
        return self.source.get("input_ids", self.tokens).shape[1]


def make_prompt(model: Any, location: str, request: Request) -> Prompt:
    """Make up a prompt of the request's size, or tokenize the one that it has."""
    image = made_up_image(model, request.image_sides, request.batch or 1) if request.image_size else None
    if model.config.is_encoder_decoder:
        return _for_encoder(model, location, request)
    text = text_inputs(model.config.get_text_config(decoder=True), location, request, pad_left=True)
    tokens, mask = text["input_ids"], text.get("attention_mask")
    if image is None:
        return Prompt(tokens, mask, notes=(TEXT_ONLY,) if has_vision_tower(model.config) else ())

    is_placeholder = tokens == image.token_id
    if request.prompt is not None and is_placeholder.any():
        raise InputError("--image-size puts the image before the text. Leave its placeholder out of the prompt.")
    tokens = torch.nn.functional.pad(tokens - is_placeholder.long(), (image.tokens, 0), value=image.token_id)
    if mask is not None:
        mask = torch.nn.functional.pad(mask, (image.tokens, 0), value=1)
    size = f"{image.size[0]} × {image.size[1]} pixels"
    if image.size != request.image_sides:
        size += ", a size that the vision tower takes"
    text_of_note = (
        f"Each prompt starts with one made-up image of {size}. It adds {image.tokens:,} tokens, and the tower runs "
        "only in prefill. The host's resizing is not timed, and nor are further crops that a processor may add."
    )
    return Prompt(tokens, mask, image, notes=(Note(text_of_note),))


def _start_token(model: Any) -> int:
    """Return the token with which a decoder starts, from the first place that names one."""
    for name in "decoder_start_token_id", "bos_token_id", "pad_token_id":
        for config in model.generation_config, model.config, model.config.get_text_config(decoder=True):
            token = getattr(config, name, None)
            if isinstance(token, int):
                return token
    return 0


def _for_encoder(model: Any, location: str, request: Request) -> Prompt:
    main = main_input_name(model)
    source = main_inputs(model, main, location, request)
    if main == "input_ids":
        given = f"{source[main].shape[1]:,} tokens"
    else:
        request.check_not_given("prompt", reason="its encoder takes no text")
        given = f"made-up {main} of shape {list(source[main].shape[1:])}"
    text = (
        f"Prefill runs the encoder on {given}, fills the cross-attention cache, and decodes from one start token. "
        "Decode only reads that cache. The encoder's weights count in memory in both."
    )
    tokens = torch.full((request.batch or 1, 1), _start_token(model))
    return Prompt(tokens, source=source, notes=(Note(text),))
