"""The shapes of the steps in which a model is served."""

from typing import Literal, NamedTuple

from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.settings.workload import Workload

LEAST_BUCKET = 128
"""AWS's libraries pad lengths to powers of two from this one."""


class StepShape(NamedTuple):
    """The shape of one pass through a model. Each shape has its own program."""

    phase: Literal["prefill", "decode", "forward"]
    batch: int
    width: int
    """The pass reads this many tokens of each sample. In an encoder-decoder's prefill, they are the encoder's."""
    context: int = 0
    """The cache has room for this many positions. A prefill fills the last of them, and attends to them all."""

    def describe(self) -> str:
        if self.phase != "decode":
            return f"{self.phase} of {self.width}"
        if self.width > 1:
            return f"check of {self.width}, cache of {self.context}"
        return f"decode, cache of {self.context}"

    @property
    def workload(self) -> Workload:
        is_one_token = self.phase == "decode" and self.width == 1
        return Workload(self.phase, self.batch, None if is_one_token else self.width, self.context or None)


def whole_tiles(length: int) -> int:
    return ceil_div(length, LEAST_BUCKET) * LEAST_BUCKET


def bucket_for(length: int, longest: int) -> int:
    """Return the padded length that holds `length` tokens.

    Buckets are powers of two from 128, as in AWS's libraries. The last is cut down to the whole tiles that hold the
    longest sequence.
    """
    power_of_two = max(LEAST_BUCKET, 1 << (length - 1).bit_length())
    return min(power_of_two, whole_tiles(max(length, longest)))


def buckets_below(max_len: int) -> tuple[int, ...]:
    """List the buckets that a server compiles beside its full length."""
    buckets = {bucket_for(1 << power, max_len) for power in range(max_len.bit_length())}
    return tuple(sorted(bucket for bucket in buckets if bucket < max_len))
