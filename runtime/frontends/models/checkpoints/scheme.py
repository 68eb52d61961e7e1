"""A checkpoint's quantization in one form, whichever tool wrote it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Literal

from neuronscope.runtime.ir.storage import format_name


@dataclass(frozen=True, slots=True)
class Packing:
    """How one weight matrix is stored."""

    kind: Literal["int", "fp", "nf"]
    value_bits: int
    scale_bits: float
    group: int | None = None
    """This many inputs share a scale. None means all of them."""
    outputs: int | None = 1
    """This many outputs share a scale. None means all of them."""
    zero_bits: int = 0
    """Each scale has a zero point of this size."""
    index_bits: int = 0
    """Each input has an index of this size, which says what group it is in."""

    def __post_init__(self) -> None:
        widths = range(2, 9) if self.kind == "int" else (4, 6, 8)
        if type(self.value_bits) is not int or self.value_bits not in widths:
            raise ValueError(f"weights of {self.value_bits!r} bits are not modelled")
        for size in (self.group, self.outputs):
            if size is not None and (type(size) is not int or not 0 < size < 10**6):
                raise ValueError(f"{size!r} is not the size of a group")

    @property
    def _is_microscaled(self) -> bool:
        return self.kind == "fp" and self.value_bits != 6 and (self.group, self.outputs, self.scale_bits) == (32, 1, 8)

    @property
    def format(self) -> str:
        """Return the name of the stored format in which such a weight is timed."""
        element = f"{self.kind}{self.value_bits}"
        return f"mx{element}" if self._is_microscaled else format_name(element, self.group)

    def bits(self, inputs: int, outputs: int) -> float:
        """Return the bits that each element of a matrix takes, with its share of all that is stored beside it."""
        scales = ceil(inputs / (self.group or inputs)) * ceil(outputs / (self.outputs or outputs))
        beside_bits = scales * (self.scale_bits + self.zero_bits) + inputs * self.index_bits
        return self.value_bits + beside_bits / (inputs * outputs)

    def describe(self) -> str:
        if self._is_microscaled:
            return self.format.upper()
        if self.outputs is None:
            span = "tensor"
        elif self.outputs > 1:
            span = f"block of {self.outputs} x {self.group}"
        else:
            span = f"group of {self.group}" if self.group else "channel"
        shared = "a scale and a zero point" if self.zero_bits else "a scale"
        return f"{self.kind.upper()}{self.value_bits} with {shared} for each {span}"


@dataclass(frozen=True, slots=True)
class Layer:
    """A weight that a checkpoint could have quantized."""

    names: tuple[str, ...]
    """Its module has these paths: in the model, and in the layouts that a checkpoint may have been saved in."""
    class_name: str
    role: Literal["linear", "experts", "head", "embedding"]
    inputs: int
    outputs: int
    is_in_language_model: bool
    """This is false in the image and audio parts of a model that also has a part for text."""
    is_in_dense_model: bool

    @property
    def is_hidden(self) -> bool:
        """Tell whether this is a matmul inside the model, which is what tools quantize unless they are told more."""
        return self.role in ("linear", "experts")


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheme:
    """All that a `quantization_config` says."""

    packing_of: Callable[[Layer], Packing | None]
    """The function gives None for a layer that is spared."""
    cache_format: str | None = None
    quantizes_activations: bool = False
    assumptions: tuple[str, ...] = ()
    """Each of these sentences says something that the configuration leaves open, or that is not modelled."""
