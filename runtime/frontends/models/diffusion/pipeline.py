"""Load a diffusers pipeline from its configurations, and find the programs that make one batch of images."""

import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from neuronscope.runtime.executor.arguments import TORCH_DTYPES, dtype_name
from neuronscope.runtime.frontends.models.diffusion.components import (
    build_component,
    diffusers_class,
)
from neuronscope.runtime.frontends.models.diffusion.rehearsal import Rehearsal
from neuronscope.runtime.frontends.models.diffusion.stand_ins import ModelStandIn, TokenizerStandIn
from neuronscope.runtime.frontends.models.huggingface import HuggingFaceSource
from neuronscope.runtime.frontends.models.layout import PIPELINE_INDEX, location_of, name_of
from neuronscope.runtime.frontends.models.made_up_inputs import position_limit
from neuronscope.runtime.frontends.models.model_files import find_model_file, read_model_json
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder
from neuronscope.runtime.frontends.models.request import DEFAULT_TOKENS, MAX_PIXELS, MODEL_DTYPES, Request
from neuronscope.runtime.ir.chain import Chain
from neuronscope.traces.errors import InputError, NeuronscopeError, describe
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Diffusion
from neuronscope.traces.units import format_count

_LONGEST_PROMPT_TOKENS = 512
"""A tokenizer is given this limit where no configuration names one, as for T5. Pipelines then pass their own."""


class PipelineLoader:
    """The components of one pipeline, built without weights."""

    def __init__(self, reference: LocalFolder | HubId, request: Request) -> None:
        _check_request(request)
        self._request = request
        self._location = location_of(reference)
        self._name = name_of(reference)
        self._notes: list[Note] = []
        index = self._required_json(PIPELINE_INDEX)
        self._class = diffusers_class(index.get("_class_name"), self._name)
        self._parameters = inspect.signature(self._class.__call__).parameters
        if "num_frames" in self._parameters or not {"prompt", "num_inference_steps"} <= self._parameters.keys():
            raise InputError(
                f"{self._name} is a {self._class.__name__}, and only pipelines from text to images are modelled. Name "
                "the folder of one of its components, or pass that as file.py:name."
            )
        accepted = inspect.signature(self._class.__init__).parameters
        entries = {name: entry for name, entry in index.items() if name in accepted}
        self._settings = {name: entry for name, entry in entries.items() if not _names_component(entry)}
        self._entries = {name: entry for name, entry in entries.items() if _names_component(entry)}
        self._classes = {name: self._component_class(name, *entry) for name, entry in self._entries.items()}

    def _component_class(self, name: str, library: str | None, class_name: str | None) -> Any:
        """Return the class of a model or a scheduler, or None for any other component."""
        if library == "diffusers":
            return diffusers_class(class_name, f"The {name} of {self._name}")
        if library != "transformers" or "tokenizer" in name or "Processor" in str(class_name):
            return None
        found = getattr(transformers, str(class_name), None)
        if found is None and "FeatureExtractor" not in str(class_name):
            raise InputError(
                f"The {name} of {self._name} is a {class_name}, which transformers {transformers.__version__} does "
                "not have. Run `pip install --upgrade transformers`."
            )
        return found if found and issubclass(found, torch.nn.Module) else None

    def _json(self, filename: str) -> dict[str, Any] | None:
        return read_model_json(self._location, filename, self._request.revision)

    def _required_json(self, filename: str) -> dict[str, Any]:
        entries = self._json(filename)
        if entries is None:
            raise InputError(f"{self._name} has no {filename}. Copy that file from the published model.")
        return entries

    def _dtype(self, configs: dict[str, dict[str, Any]]) -> torch.dtype:
        """Return the pipeline's type. diffusers records none, but a text encoder that was saved with it does."""
        if self._request.dtype:
            return TORCH_DTYPES[self._request.dtype]
        for name, config in configs.items():
            dtype = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
            if isinstance(dtype, torch.dtype) and dtype_name(dtype) in MODEL_DTYPES:
                self._notes.append(
                    Note(f"The pipeline is in {dtype_name(dtype)}, as its {name} is. --dtype sets that.")
                )
                return dtype
        self._notes.append(Note("No configuration names a type, so the pipeline is in fp32. --dtype sets that."))
        return torch.float32

    def _models(self) -> dict[str, torch.nn.Module]:
        classes = {name: found for name, found in self._classes.items() if found and issubclass(found, torch.nn.Module)}
        configs = {name: self._required_json(f"{name}/config.json") for name in classes}
        dtype = self._dtype(configs)
        models = {}
        for name, model_class in classes.items():
            if issubclass(model_class, diffusers.ModelMixin):
                models[name] = build_component(model_class, configs[name], dtype, name)
                continue
            file = find_model_file(self._location, f"{name}/config.json", self._request.revision)
            assert file is not None
            models[name] = _text_encoder(model_class, file.parent, dtype)
        return models

    def _tokenizer(self, name: str, models: dict[str, Any]) -> TokenizerStandIn:
        limits = [(self._json(f"{name}/tokenizer_config.json") or {}).get("model_max_length"), _LONGEST_PROMPT_TOKENS]
        encoder = models.get(name.replace("tokenizer", "text_encoder"))
        if encoder is not None:
            limits.append(position_limit(encoder.config))
        limit = min(limit for limit in limits if isinstance(limit, int))
        return TokenizerStandIn(limit, self._request.seq or DEFAULT_TOKENS)

    def _pipeline(self, models: dict[str, torch.nn.Module], rehearsal: Rehearsal) -> Any:
        components: dict[str, Any] = {}
        for name, (library, _) in self._entries.items():
            if name in models:
                components[name] = ModelStandIn(name, models[name], rehearsal.call)
            elif self._classes[name]:
                components[name] = self._classes[name].from_config(self._required_json(f"{name}/scheduler_config.json"))
            elif library and "tokenizer" in name:
                components[name] = self._tokenizer(name, models)
            else:
                components[name] = None
                if library not in (None, "transformers"):
                    self._notes.append(Note(f"Its {name} is left out of the time and the memory."))
        for name, parameter in inspect.signature(self._class).parameters.items():
            if parameter.default is parameter.empty and name not in self._settings:
                components.setdefault(name, None)
        pipeline = self._class(**components, **self._settings)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments of the pipeline's call. What the user did not give is left to its own defaults."""
        request = self._request
        wanted: dict[str, tuple[str, Any]] = {}
        if request.image_size:
            width, height = request.image_sides
            wanted |= {"width": ("--image-size", width), "height": ("--image-size", height)}
        if request.seq:
            wanted["max_sequence_length"] = ("--seq", request.seq)
        for name, (flag, _) in wanted.items():
            if name not in self._parameters:
                raise InputError(f"{flag} cannot be used with {self._name}: its pipeline has no {name} to set.")
        arguments = {name: value for name, (_, value) in wanted.items()}
        fixed: dict[str, Any] = {"output_type": "pt", "use_resolution_binning": False, "clean_caption": False}
        if request.guidance == "none":
            fixed |= {"guidance_scale": 1.0, "true_cfg_scale": 1.0}
        elif "true_cfg_scale" in self._parameters and self._parameters["true_cfg_scale"].default > 1:
            fixed["negative_prompt"] = [" "] * (request.batch or 1)  # Such a pipeline is guided only if it gets one.
        arguments |= {name: value for name, value in fixed.items() if name in self._parameters}
        steps = request.steps or self._parameters["num_inference_steps"].default
        if not isinstance(steps, int):
            raise InputError(f"{self._name} has no number of steps of its own. Give --steps.")
        return arguments | {"prompt": ["a prompt"] * (request.batch or 1), "num_inference_steps": steps}

    def chain(self, progress: Callable[[str], None]) -> Chain:
        """Run the pipeline's own code on stand-ins, and return the programs that it calls."""
        request = self._request
        batch = request.batch or 1
        arguments = self._arguments()
        models = self._models()
        rehearsal = Rehearsal(models, 2 * batch if request.guidance == "split" else None, progress)
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
                images = self._pipeline(models, rehearsal)(**arguments)[0]
            height, width = images.shape[-2:]
        except NeuronscopeError:
            raise
        except Exception as error:
            raise InputError(
                f"{self._name} failed to make an image from a prompt alone ({describe(error)}). Check its "
                "configurations and the options, or name the folder of one of its components."
            ) from error
        guidance = _guidance_of(rehearsal, batch, arguments["num_inference_steps"])
        if request.guidance not in (None, guidance):
            raise InputError(f"--guidance {request.guidance} does not suit the pipeline of {self._name}. Leave it out.")
        diffusion = Diffusion(
            model=self._name,
            width=width,
            height=height,
            steps=arguments["num_inference_steps"],
            batch=batch,
            guidance=guidance,
            notes=(*self._notes, *self._assumptions(models, rehearsal)),
        )
        return Chain(tuple(rehearsal.links), tuple(rehearsal.calls), diffusion)

    def _assumptions(self, models: dict[str, torch.nn.Module], rehearsal: Rehearsal) -> list[Note]:
        notes = []
        if self._request.steps is None:
            notes.append(Note("The steps are the pipeline's default. A distilled model needs fewer: give --steps."))
        for name in sorted(models.keys() - {link.component for link in rehearsal.links}):
            notes.append(Note(f"Its {name} is not called for a prompt alone, and is left out of the memory."))
        notes.append(Note("The host's work between calls, such as the tokenizer's and the scheduler's, is not timed."))
        return notes


def _guidance_of(rehearsal: Rehearsal, batch: int, steps: int) -> str:
    """Tell how the pipeline denoised with and without the prompt, from the calls of its denoiser."""
    called = [rehearsal.links[position] for position in rehearsal.calls]
    denoising = [link for link in called if link.component.startswith(("unet", "transformer"))]
    if any(link.copies > 1 for link in denoising):
        return "split"
    if any(link.graph.workload.batch == 2 * batch for link in denoising):
        return "pair"
    return "serial" if len(denoising) >= 2 * steps else "none"


def _names_component(entry: Any) -> bool:
    """The index gives a component as its library and its class, and any other entry is a setting."""
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(item, str | None) for item in entry)


def _text_encoder(model_class: Any, folder: Path, dtype: torch.dtype) -> Any:
    request = Request(model=str(folder), dtype=dtype_name(dtype))
    model = HuggingFaceSource(LocalFolder(str(folder), folder, folder), request, model_class).model(shape_only=True)
    model.config.get_text_config().use_cache = False  # A language model that only encodes needs no cache.
    return model


def _check_request(request: Request) -> None:
    if request.phase not in (None, "forward"):
        raise InputError(
            f"--phase {request.phase} cannot be used with {request.model}, which is a whole pipeline. To train its "
            "denoiser, name that component's folder."
        )
    request.check_not_given("prompt", reason="a pipeline takes the same time for any text")
    if request.shape_only is False:
        raise InputError(
            f"{request.model} is a pipeline, which is timed from its configurations alone. Leave out --no-shape-only, "
            "or name the folder of one of its components."
        )
    if (request.batch or 1) > request.largest_image_batch:
        raise InputError(
            f"A batch of more than {format_count(MAX_PIXELS)} pixels is not modelled. Lower --batch or --image-size."
        )
