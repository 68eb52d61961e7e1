"""Size the dimensions that a file leaves open, and make up example inputs. Only names say what either is for."""

import re
from collections.abc import Sequence
from math import prod
from typing import Literal

import torch

from neuronscope.runtime.frontends.foreign import DeclaredInput, argument_name
from neuronscope.runtime.frontends.models.request import DEFAULT_IMAGE_SIDE, DEFAULT_TOKENS, Request
from neuronscope.runtime.frontends.pytorch.shape_only import is_large
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.declaration import flag_of
from neuronscope.traces.settings.workload import Workload

Meaning = Literal["batch", "seq", "past", "total", "height", "width", "channels"]

MAX_REAL_ELEMENTS = 2**30
MAX_ELEMENTS = 2**48
_PATTERNS: dict[Meaning, str] = {
    "total": r"total|past.*\+|\+.*past",
    "past": r"past|cache",
    "batch": r"batch|^(n|b|bs)$",
    "height": r"height|^h$",
    "width": r"width|^w$",
    "channels": r"channel|^c$",
    "seq": r"seq|len|token|time|frame|^(s|t|l)$",
}
"""A dimension has the first meaning whose pattern is found in its name."""
_OPTIONS: dict[Meaning, str] = {"batch": "batch", "seq": "seq", "height": "image_size", "width": "image_size"}
_MAX_INPUTS_LISTED = 4


def _meaning_of_name(name: str) -> Meaning | None:
    return next((meaning for meaning, pattern in _PATTERNS.items() if re.search(pattern, name, re.IGNORECASE)), None)


def _meaning_of_place(item: DeclaredInput, axis: int) -> Meaning:
    """Guess from its place what a dimension such as `unk__12` is."""
    named = [_meaning_of_name(name) for name in item.dimensions if isinstance(name, str)]
    if axis == 0 and "batch" not in named:
        return "batch"
    if len(item.dimensions) != 4 or axis == 0:
        return "seq"
    if "past" in item.name:
        return "past"
    channels_first: tuple[Meaning, ...] = ("channels", "height", "width")
    channels_last: tuple[Meaning, ...] = ("height", "width", "channels")
    has_channels_last = isinstance(item.dimensions[3], int) and isinstance(item.dimensions[1], str)
    return (channels_last if has_channels_last else channels_first)[axis - 1]


class OpenSizes:
    """The shapes of a file's inputs, as a request settles them. Each `batch` below replaces that of the request."""

    def __init__(self, inputs: Sequence[DeclaredInput], request: Request) -> None:
        self._inputs = inputs
        self._request = request
        self._meanings: dict[tuple[str, int], Meaning] = {}
        by_name: dict[str, Meaning] = {}
        for item in inputs:
            for axis, name in enumerate(item.dimensions):
                if isinstance(name, str):
                    meaning = _meaning_of_name(name) or _meaning_of_place(item, axis)
                    is_shared = name not in ("", "?")
                    self._meanings[item.name, axis] = by_name.setdefault(name, meaning) if is_shared else meaning
        self._open = set(self._meanings.values())
        self.takes_batch = "batch" in self._open
        request.check_not_given("prompt", reason="it has no tokenizer. Give `capture` its ids in a .npy file")
        if "past" not in self._open:
            request.check_not_given("phase", reason="it takes no cache of past keys and values")
        self._check_sizes_are_open()

    def _check_sizes_are_open(self) -> None:
        """Refuse a size that the file has fixed, unless it is the size that was asked for."""
        request = self._request
        shape = self._main_shape(None)
        is_fixed_as_asked = {
            "batch": shape[:1] == [request.batch],
            "seq": request.seq in shape[1:],
            "image_size": request.image_size is not None and set(request.image_sides) <= set(shape[1:]),
        }
        settable = {_OPTIONS.get(meaning) for meaning in self._open}
        for option, is_as_asked in is_fixed_as_asked.items():
            if option not in settable and not is_as_asked:
                reason = f"it leaves no such dimension open in {self._listed(None)}. Export it again to change that"
                request.check_not_given(option, reason=reason)

    def _sizes(self, batch: int | None) -> dict[Meaning, int]:
        request = self._request
        width, height = request.image_sides if request.image_size else (DEFAULT_IMAGE_SIDE, DEFAULT_IMAGE_SIDE)
        seq = request.seq or DEFAULT_TOKENS
        past = 0
        if request.phase == "decode":
            past = (request.context or seq) - 1
            seq = 1
        elif request.context not in (None, seq):
            raise InputError(f"The cache of {request.model} grows to fit its tokens, so prefill takes no --context.")
        return {
            "batch": batch or request.batch or 1,
            "seq": seq,
            "past": past,
            "total": past + seq,
            "height": height,
            "width": width,
        }

    def _shape(self, item: DeclaredInput, batch: int | None) -> list[int]:
        sizes = self._sizes(batch) | {"channels": item.channels or 3}
        return [
            sizes[self._meanings[item.name, axis]] if isinstance(length, str) else length
            for axis, length in enumerate(item.dimensions)
        ]

    def _main_shape(self, batch: int | None) -> list[int]:
        return next((self._shape(item, batch) for item in self._inputs if len(item.dimensions) > 1), [])

    def _listed(self, batch: int | None) -> str:
        shown = [f"{item.name} {self._shape(item, batch)}" for item in self._inputs[:_MAX_INPUTS_LISTED]]
        rest = len(self._inputs) - len(shown)
        return ", ".join(shown) + (f" and {rest} more" if rest else "")

    def workload(self, batch: int | None) -> Workload | None:
        """Return None if the batch is fixed, which leaves it to the shapes of the inputs."""
        sizes = self._sizes(batch)
        request = self._request
        samples = sizes["batch"] if self.takes_batch else [*self._main_shape(batch), 1][0]
        if request.uses_cache:
            seq = None if request.phase == "decode" else sizes["seq"]
            return Workload(phase=str(request.phase), batch=samples, seq=seq, context=sizes["total"])
        return Workload(batch=samples, seq=sizes["seq"] if "seq" in self._open else None) if self.takes_batch else None

    def notes(self, batch: int | None) -> tuple[Note, ...]:
        if not self._inputs:
            return ()
        text = f"The inputs are made up: {self._listed(batch)}."
        flags = list(dict.fromkeys(flag_of(option) for meaning, option in _OPTIONS.items() if meaning in self._open))
        if flags:
            text += f" {' and '.join(flags)} {'set' if len(flags) > 1 else 'sets'} the sizes that the file leaves open."
        if "past" in self._open and not self._request.uses_cache:
            text += " The cache is empty; --phase decode fills it."
        if "past" not in self._open:
            return (Note(text),)
        copied = (
            "The file has its cache as inputs and outputs, so each call copies it from and to the host, and --kv-dtype "
            "does not apply. A server keeps the cache on the device: for that, run the model's Hugging Face id."
        )
        return (Note(text), Note(copied))

    def example(self, batch: int | None, *, shape_only: bool) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        example = {}
        for item in self._inputs:
            shape = self._shape(item, batch)
            needs_values = not (shape_only and is_large(shape, item.dtype))
            if prod(max(length, 1) for length in shape) > (MAX_REAL_ELEMENTS if needs_values else MAX_ELEMENTS):
                raise InputError(
                    f"The input '{item.name}' of shape {shape} is too large to make up. Use smaller sizes."
                )
            if needs_values:
                example[argument_name(item.name)] = _values(item, shape, self._sizes(batch), generator).to(item.dtype)
            else:
                example[argument_name(item.name)] = torch.empty(shape, dtype=item.dtype, device="meta")
        return example


def _values(
    item: DeclaredInput, shape: list[int], sizes: dict[Meaning, int], generator: torch.Generator
) -> torch.Tensor:
    name = item.name.lower()
    is_float = item.dtype.is_floating_point
    if "mask" in name:
        return torch.ones(shape)
    if "use_cache" in name:  # This input chooses the branch of a merged decoder.
        return torch.full(shape, sizes["past"] > 0)
    if "position" in name and shape and not is_float:
        return (torch.arange(shape[-1]) + sizes["past"]).expand(shape).contiguous()
    if re.search("type|segment", name) and not is_float:
        return torch.zeros(shape)
    if item.table_rows:  # Special tokens lie at the ends of a vocabulary.
        lowest = item.table_rows // 4
        return torch.randint(lowest, max(item.table_rows // 2, lowest + 1), shape, generator=generator)
    if is_float:
        # A vector or a lone number is more likely a setting than data, and may have to be positive.
        return torch.randn(shape, generator=generator) if len(shape) > 1 else torch.ones(shape)
    if item.dtype == torch.uint8:
        return torch.randint(256, shape, generator=generator)
    return torch.full(shape, sizes["seq"] if re.search("len(gth)?s?($|_)", name) else 1)
