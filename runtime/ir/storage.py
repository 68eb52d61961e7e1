"""The narrow formats in which weights, activations and caches can be stored."""

import re
from math import ceil

from msgspec import Struct


class Format(Struct, frozen=True):
    """A way to store values in fewer bits, with or without scales."""

    element: str
    """Each value is rounded to this type, once it has been divided by its scale."""
    value_bits: int
    scale_bits: int = 0
    group: int | None = None
    """This many values share a scale. None means a whole output channel, or a whole token."""
    multiplies_as: str | None = None
    """A matmul runs in this type if its other side is quantized too."""

    def bits(self, channel_elements: int) -> float:
        """Return the bits that each element takes, with its share of the scales."""
        scales = ceil(channel_elements / (self.group or channel_elements))
        return self.value_bits + self.scale_bits * scales / channel_elements


_CHECKPOINT_FORMAT = re.compile(r"(?P<kind>int|fp|nf)(?P<bits>[2-8]) by (?:channel|(?P<group>[1-9]\d{0,5}))")
_ARRAY_ROWS = 128


class _Formats(dict[str, Format]):
    """The formats by name. A checkpoint may bring others, whose names spell them out, as in `int4 by 32`.

    Such a format says how its values are timed. Their size, with the checkpoint's own scales, is in their buffer.
    """

    def __missing__(self, name: str) -> Format:
        found = _CHECKPOINT_FORMAT.fullmatch(name)
        if found is None:
            raise KeyError(name)
        element = found["kind"] + found["bits"]
        group = int(found["group"]) if found["group"] else None
        plain = self.get(element)
        # The array cannot apply a scale that changes within its inner axis, except in the MX formats.
        multiplies_as = plain.multiplies_as if plain and (group is None or group % _ARRAY_ROWS == 0) else None
        return Format(plain.element if plain else element, int(found["bits"]), 16, group, multiplies_as)


# The MX formats follow the Open Compute Project's Microscaling specification 1.0.
FORMATS = _Formats(
    int8=Format("int8", 8, 32, multiplies_as="int8"),
    int4=Format("int4", 4, 16, group=128),
    fp8=Format("fp8_e4m3", 8, 32, multiplies_as="fp8_e4m3"),
    mxfp8=Format("fp8_e4m3", 8, 8, group=32, multiplies_as="mxfp8"),
    mxfp4=Format("fp4_e2m1", 4, 8, group=32, multiplies_as="mxfp8"),
    bf16=Format("bf16", 16),
    fp16=Format("fp16", 16),
)
ACTIVATION_FORMATS = {"int8": "int8", "fp8_e4m3": "fp8", "mxfp8": "mxfp8"}
"""A matmul in each of these types takes its activations in this format."""


def format_name(element: str, group: int | None) -> str:
    """Name the format of values such as `int4`, of which `group` share a scale, or else a whole channel does."""
    if element in FORMATS and FORMATS[element].group == group:
        return element
    return f"{element} by {group or 'channel'}"


def is_format(name: str) -> bool:
    return name in FORMATS or _CHECKPOINT_FORMAT.fullmatch(name) is not None
