"""What a loader knows of a model's weights beyond their shapes.

It is kept on the weights themselves, so that it reaches each graph that reads them, however the model is wrapped.
"""

from typing import NamedTuple, TypeVar

import torch

from neuronscope.traces.notes import Note

AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)

_STORAGE = "neuronscope_storage"
_PROVENANCE = "neuronscope_provenance"


class Provenance(NamedTuple):
    """What holds for a whole model."""

    notes: tuple[Note, ...] = ()
    cache_format: str | None = None
    """The checkpoint asks for its KV cache in this stored format."""

    def joined(self, other: "Provenance") -> "Provenance":
        return Provenance(tuple(dict.fromkeys((*self.notes, *other.notes))), self.cache_format or other.cache_format)


def mark_storage(weight: torch.Tensor, stored_as: str, stored_bits: float) -> None:
    """Say that a weight ships in a stored format, at this many bits for each element."""
    setattr(weight, _STORAGE, (stored_as, stored_bits))


def storage_of(weight: torch.Tensor) -> tuple[str | None, float | None]:
    return getattr(weight, _STORAGE, (None, None))


def mark_model(model: torch.nn.Module, provenance: Provenance) -> None:
    """Add to what each of a model's weights says of the model."""
    for weight in model.parameters():
        setattr(weight, _PROVENANCE, provenance_of(weight).joined(provenance))


def provenance_of(weight: torch.Tensor) -> Provenance:
    return getattr(weight, _PROVENANCE, Provenance())


def with_marks_of(weight: torch.Tensor, stand_in: AnyTensor) -> AnyTensor:
    """Copy a weight's marks to the tensor that stands in for it, and return that tensor."""
    for mark in (_STORAGE, _PROVENANCE):
        if hasattr(weight, mark):
            setattr(stand_in, mark, getattr(weight, mark))
    return stand_in
