"""The narrow formats in which weights, activations and caches can be stored."""

from math import ceil

from msgspec import Struct


class Format(Struct, frozen=True):
    element: str
    """What each value is rounded to, once it has been divided by its scale."""
    value_bits: int
    scale_bits: int = 0
    group: int | None = None
    """Values that share a scale. None is a whole output channel, or a whole token."""
    multiplies_as: str | None = None
    """The type of a product whose other side is quantized too."""

    def bits(self, channel_elements: int) -> float:
        """For each element, with its share of the scales."""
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
"""By the type of the product."""
