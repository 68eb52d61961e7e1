"""The shapes of the steps in which a model is served."""

from typing import Literal, NamedTuple

LEAST_BUCKET = 128
"""AWS's libraries pad lengths to powers of two from this one."""


class StepShape(NamedTuple):
    """The shape of one pass through a model. Each shape has its own program."""

    phase: Literal["prefill", "decode", "forward"]
    batch: int
    width: int
    """The pass reads this many tokens of each sample."""
    context: int = 0
    """The cache has room for this many positions. A prefill fills the last of them, and attends to them all."""
