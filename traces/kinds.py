"""The kinds of core and of price. They stand apart from the schema, so that `--help` need not import NumPy."""

from typing import Literal

CoreKind = Literal["neuron", "gpu", "roofline"]
PriceKind = Literal["on-demand", "Capacity Block"]
