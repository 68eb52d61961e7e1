"""The narrow formats in which weights, activations and caches can be stored."""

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


# The MX formats follow the Open Compute Project's Microscaling specification 1.0.
FORMATS = {
    "int8": Format("int8", 8, 32, multiplies_as="int8"),
    "int4": Format("int4", 4, 16, group=128),
    "fp8": Format("fp8_e4m3", 8, 32, multiplies_as="fp8_e4m3"),
    "mxfp8": Format("fp8_e4m3", 8, 8, group=32, multiplies_as="mxfp8"),
    "mxfp4": Format("fp4_e2m1", 4, 8, group=32, multiplies_as="mxfp8"),
    "bf16": Format("bf16", 16),
    "fp16": Format("fp16", 16),
}
ACTIVATION_FORMATS = {"int8": "int8", "fp8_e4m3": "fp8", "mxfp8": "mxfp8"}
"""A matmul in each of these types takes its activations in this format."""
