"""A made-up image for a vision-language model, in the form that its processor would give."""

import inspect
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from transformers.image_processing_utils import select_best_resolution

from neuronscope.runtime.frontends.models.made_up_inputs import random_values
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.errors import CaptureError, InputError

MAX_PIXELS = 4096 * 4096
Size = tuple[int, int]
"""A size is a width and a height, in pixels."""

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


@dataclass(frozen=True, slots=True)
class Image:
    """One image for each sample."""

    inputs: dict[str, torch.Tensor]
    size: Size
    """The vision tower sees the image at this size."""
    token_id: int
    tokens: int
    """The image takes this many positions of the prompt, which hold `token_id`."""

    def placed_among(self, model: Any, input_ids: torch.Tensor) -> dict[str, Any]:
        """Return the image as the model's processor would, with what marks its tokens."""
        accepted = inspect.signature(model.forward).parameters
        return self.inputs | {name: (input_ids == self.token_id).long() for name in _TOKEN_TYPES if name in accepted}

    def prefill_inputs(self, model: Any, input_ids: torch.Tensor, mask: torch.Tensor | None = None) -> dict[str, Any]:
        """Return the arguments of `step` that bring the image into a prefill of these tokens."""
        inputs = self.placed_among(model, input_ids)
        # Some models number an image's tokens by row and column. Servers work that out on the host.
        if hasattr(model.base_model, "get_rope_index"):
            inputs["position_ids"], _ = model.base_model.get_rope_index(input_ids, attention_mask=mask, **inputs)
        # A program is compiled for one size of image, so what describes that size is no input.
        sizes = {name: inputs.pop(name).tolist() for name in self.inputs if name != "pixel_values"}
        return inputs | {"constants": sizes}


def has_vision_tower(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def _one_number(size: Any) -> int:
    return int(size if isinstance(size, int) else size[0])


def _merged_patches(config: Any) -> int:
    """Return how many patches along each side become one token, where the tower takes images of any size."""
    vision = config.vision_config
    places = (vision, "spatial_merge_size"), (config, "spatial_merge_size"), (vision, "pooling_kernel_size")
    return max(getattr(owner, name, None) or 1 for owner, name in places)


def _pixel_inputs(model: Any, size: Size, batch: int) -> tuple[dict[str, torch.Tensor], Size]:
    """Return the images as the model's arguments ask for them, and the size that they really have."""
    config = model.config
    vision = config.vision_config
    accepted = inspect.signature(model.get_image_features).parameters | inspect.signature(model.forward).parameters
    channels = getattr(vision, "num_channels", None) or getattr(vision, "in_channels", 3)
    patch = _one_number(vision.patch_size)
    merged = _merged_patches(config)

    def in_patches(shrunk_by: float = 1) -> tuple[int, int, Size]:
        columns, rows = (max(round(side / shrunk_by / patch / merged), 1) * merged for side in size)
        return rows, columns, (columns * patch, rows * patch)

    rows, columns, rounded = in_patches()
    if "image_grid_thw" in accepted:  # The patches of all images come in one list, with each image's grid.
        patch_values = channels * getattr(vision, "temporal_patch_size", 1) * patch**2
        pixels = random_values(model, batch * rows * columns, (patch_values,))
        return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, rows, columns]] * batch)}, rounded
    if "image_position_ids" in accepted:  # Each patch comes with its column and row.
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(-1).repeat(batch, 1, 1)
        pixels = random_values(model, batch, (rows * columns, channels * patch**2))
        return {"pixel_values": pixels, "image_position_ids": places}, rounded

    own_side = _one_number(vision.image_size)
    if hasattr(config, "image_grid_pinpoints"):  # The image comes in tiles, after a small copy of the whole.
        height, width = select_best_resolution(size[::-1], config.image_grid_pinpoints)
        tiles = 1 + ceil_div(height, own_side) * ceil_div(width, own_side)
        pixels = random_values(model, batch, (tiles, channels, own_side, own_side))
        return {"pixel_values": pixels, "image_sizes": torch.tensor([size[::-1]] * batch)}, size
    if "image_sizes" in accepted and getattr(vision, "rope_parameters", None):  # Any size fits, up to the tower's own.
        _, _, (width, height) = in_patches(shrunk_by=max(max(size) / own_side, 1))
        pixels = random_values(model, batch, (channels, height, width))
        return {"pixel_values": pixels, "image_sizes": torch.tensor([[height, width]] * batch)}, (width, height)
    if "pixel_attention_mask" in accepted:
        # Each sample has a list of images, from which the model drops the blank ones. So these need values.
        one_image = torch.randn(1, 1, channels, own_side, own_side, generator=torch.Generator().manual_seed(0))
        pixels = one_image.to(model.dtype).expand(batch, -1, -1, -1, -1)
    else:
        pixels = random_values(model, batch, (channels, own_side, own_side))
    return {"pixel_values": pixels}, (own_side, own_side)


def _features(model: Any, **inputs: Any) -> Any:
    return model.get_image_features(**inputs, return_dict=True).pooler_output


def made_up_image(model: Any, size: Size, batch: int) -> Image:
    """Make up an image for each sample, and find how many tokens it becomes."""
    config = model.config
    if not has_vision_tower(config) or config.is_encoder_decoder:
        raise InputError("--image-size needs a model that reads an image among its tokens. Leave it out.")
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError("An image of more than 4096 × 4096 pixels is not modelled. Lower --image-size.")
    try:
        inputs, size = _pixel_inputs(model, size, batch)
        features = capture(MethodType(_features, model), (), inputs, shape_only=True).graph.outputs
        token_id = config.image_token_id
    except (AttributeError, CaptureError) as error:
        raise InputError(
            f"An image cannot be made up for this model. {str(error).rstrip('.')}. Leave out --image-size, or pass "
            "the model as file.py:name, with its own example inputs."
        ) from error
    tokens = sum(view.elements // view.shape[-1] for view in features) // batch
    return Image(inputs, size, token_id, tokens)
