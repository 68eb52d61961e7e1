"""Load one component of a diffusers pipeline, such as its `unet` folder, with inputs made up from its signature."""

import inspect
from pathlib import Path
from typing import Any

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.frontends.models.diffusion.components import (
    build_component,
    diffusers_class,
)
from neuronscope.runtime.frontends.models.layout import location_of, name_of
from neuronscope.runtime.frontends.models.model_files import read_model_json
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder
from neuronscope.runtime.frontends.models.request import Built, NoWeightsError, Request
from neuronscope.traces.errors import InputError, describe
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.workload import Workload

_USUAL_SCALE = 8
"""Most autoencoders make each side of an image this many times shorter."""
_USUAL_IMAGE_SIDE = 1024
_USUAL_TEXT_TOKENS = 77
_PACKED_SIDE = 2
"""A transformer that is given the position of each token takes squares of latents, of this side, as its tokens."""
_TIME_IDS = 6
"""A U-Net that is conditioned on sizes takes the original size, the corner of the crop, and the target size."""


def _first_of(config: Any, *names: str) -> Any:
    return next((config[name] for name in names if config.get(name)), None)


def _scale_of(autoencoder: Any) -> int:
    """Return how many times an autoencoder shortens each side: it halves them between each two of its blocks."""
    blocks = _first_of(autoencoder, "block_out_channels", "encoder_block_out_channels")
    return 2 ** (len(blocks) - 1) if blocks else _USUAL_SCALE


class ComponentSource:
    """The loader of a denoiser, or of an autoencoder, whose decoder it calls."""

    takes_batch = True

    def __init__(self, reference: LocalFolder | HubId, request: Request) -> None:
        self.request = request
        self.name = name_of(reference)
        self._location = location_of(reference)
        request.check_not_given("phase", "prompt", reason="it is a component of a diffusion pipeline")
        request.check_not_given("steps", "guidance", reason="it is called once. Name the whole pipeline")
        self._entries = read_model_json(self._location, "config.json", request.revision) or {}
        self._class = diffusers_class(self._entries["_class_name"], self.name)
        self._dtype = TORCH_DTYPES[request.dtype or "fp32"]

    def check_has_weights(self) -> None:
        folder = Path(self._location)
        if folder.is_dir() and not any(folder.glob("diffusion_pytorch_model[.-][sb0]*")):
            raise NoWeightsError("its folder holds no weights, or only variants of them")

    def _model(self, *, shape_only: bool) -> Any:
        if shape_only:
            return build_component(self._class, self._entries, self._dtype, self.name)
        self.check_has_weights()
        try:
            return self._class.from_pretrained(self._location, revision=self.request.revision).to(self._dtype).eval()
        except Exception as error:
            if isinstance(error, OSError) and not Path(self._location).is_dir():
                raise NoWeightsError("its weights could not be downloaded") from error
            raise InputError(
                f"Cannot load the weights of {self.name} ({describe(error)}). Replace them, or pass --shape-only."
            ) from error

    def _scale(self) -> int:
        """Return the scale of the autoencoder in the neighbouring folder, if there is one."""
        pipeline = Path(self._location).resolve().parent
        has_neighbour = Path(self._location).is_dir()
        return _scale_of((read_model_json(str(pipeline), "vae/config.json", None) if has_neighbour else None) or {})

    def _latent_sides(self, own_side: Any, scale: int) -> tuple[int, int]:
        """Return the height and the width of the latents."""
        if self.request.image_size:
            width, height = self.request.image_sides
            if width % scale or height % scale:
                raise InputError(f"Each side of --image-size must be a multiple of {scale} for {self.name}.")
            return height // scale, width // scale
        side = own_side or _USUAL_IMAGE_SIDE // scale
        return (side, side) if isinstance(side, int) else (side[0], side[1])

    def build(self, *, shape_only: bool, batch: int | None = None) -> Built:
        model = self._model(shape_only=shape_only)
        config = model.config
        batch = batch or self.request.batch or 1
        generator = torch.Generator().manual_seed(0)

        def values(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device="meta" if shape_only else "cpu").to(self._dtype)

        is_autoencoder = hasattr(model, "decode") and "latent_channels" in config
        scale = _scale_of(config) if is_autoencoder else self._scale()
        own_side = config.get("sample_size")
        args: tuple[torch.Tensor, ...]
        if is_autoencoder:
            height, width = self._latent_sides(own_side // scale if isinstance(own_side, int) else None, scale)
            call, args, kwargs = model.decode, (values(batch, config.latent_channels, height, width),), {}
        else:
            height, width = self._latent_sides(own_side, scale)
            shapes = _denoiser_shapes(model, batch, height, width, self.request.seq or _USUAL_TEXT_TOKENS)
            call, args, kwargs = model, (), _filled(shapes, values)
        notes = [
            Note(f"This is one call, on {height} × {width} latents of a {width * scale} × {height * scale} image.")
        ]
        if self.request.dtype is None:
            notes.append(Note("Its configuration names no type, so it is in fp32. --dtype sets that."))
        text = kwargs.get("encoder_hidden_states")
        workload = Workload(batch=batch, seq=None if text is None else text.shape[1])
        return Built(model=call, args=args, kwargs=kwargs, workload=workload, notes=tuple(notes))


def _filled(shapes: dict[str, Any], values: Any) -> dict[str, Any]:
    return {
        name: _filled(shape, values) if isinstance(shape, dict) else values(*shape) for name, shape in shapes.items()
    }


def _denoiser_shapes(model: Any, batch: int, height: int, width: int, tokens: int) -> dict[str, Any]:
    """Return the shape of each input that a denoiser's signature and configuration call for."""
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    channels = config.get("in_channels")
    shapes: dict[str, Any] = {"timestep": (batch,)}
    shapes["sample"] = shapes["hidden_states"] = (batch, channels, height, width)
    if "img_ids" in accepted:
        patches = (height // _PACKED_SIDE) * (width // _PACKED_SIDE)
        axes = len(config.get("axes_dims_rope", ()))
        shapes |= {"hidden_states": (batch, patches, channels), "img_ids": (patches, axes), "txt_ids": (tokens, axes)}
    text_width = _first_of(config, "caption_channels", "joint_attention_dim", "encoder_hid_dim", "cross_attention_dim")
    if isinstance(text_width, int):
        shapes["encoder_hidden_states"] = (batch, tokens, text_width)
    if config.get("pooled_projection_dim"):
        shapes["pooled_projections"] = (batch, config.pooled_projection_dim)
    if config.get("guidance_embeds"):
        shapes["guidance"] = (batch,)
    if config.get("time_cond_proj_dim"):
        shapes["timestep_cond"] = (batch, config.time_cond_proj_dim)
    if config.get("addition_embed_type") == "text_time":
        pooled_width = config.projection_class_embeddings_input_dim - _TIME_IDS * config.addition_time_embed_dim
        shapes["added_cond_kwargs"] = {"text_embeds": (batch, pooled_width), "time_ids": (batch, _TIME_IDS)}
    elif hasattr(model, "use_additional_conditions"):
        shapes["added_cond_kwargs"] = {"resolution": (batch, 2), "aspect_ratio": (batch, 1)}
    unknown = [
        name
        for name, parameter in accepted.items()
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD and name not in shapes
    ]
    if unknown or not channels:
        raise InputError(
            f"The inputs of a {type(model).__name__} cannot be made up. Name its whole pipeline, or pass it as "
            "file.py:name, with its own example inputs."
        )
    return {name: shape for name, shape in shapes.items() if name in accepted}
