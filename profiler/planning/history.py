"""What happened to each request of a simulation, and in each step."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

REQUEST_FIELDS = np.dtype(
    [
        ("replica", np.int32),
        ("position", np.int32),  # This many requests came to the replica before it.
        ("prompt_tokens", np.int32),
        ("cached_tokens", np.int32),  # The prefix cache already held this much of the prompt.
        ("output_tokens", np.int32),
        ("arrival_s", float),
        ("start_s", float),  # The request waits in the queue until then.
        ("first_token_s", float),
        ("end_s", float),
        ("decode_s", float),  # It spends this long in decode steps. For the rest, others' prefills stall it.
        ("prefill_padding_s", float),  # Of its prefill and its decode steps, this much goes to padding.
        ("decode_padding_s", float),
    ]
)


class Steps(NamedTuple):
    """A run of like steps on one replica."""

    replica: int
    kind: Literal["prefill", "decode", "mixed", "forward"]
    start_s: float
    end_s: float
    repeats: int
    sequences: int
    """This many requests held a slot."""
    cache_tokens: int
    """Their prompts and outputs took this much of the cache."""


@dataclass(frozen=True)
class History:
    """The record of one simulation."""

    requests: np.ndarray
    """There is an item of `REQUEST_FIELDS` for each request that was served."""
    refused: int = 0
    """This many requests were too long for the server."""
    steps: list[Steps] = field(default_factory=list)
    """The steps are kept only on request, and up to a limit."""

    @property
    def cached_share(self) -> float:
        """The prefix cache held this share of the prompts' tokens."""
        return float(self.requests["cached_tokens"].sum() / self.requests["prompt_tokens"].sum())
