"""The requests that a service receives."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np


class Lengths(NamedTuple):
    """Lengths in tokens are drawn evenly from this range, which includes both ends."""

    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.most:,}" if self.least == self.most else f"{self.least:,} to {self.most:,}"


@dataclass(frozen=True, kw_only=True)
class Load:
    """Some requests, in order of arrival. Either they have arrival times, or some users send them."""

    prompt_tokens: np.ndarray
    output_tokens: np.ndarray
    arrival_s: np.ndarray | None = None
    users: int | None = None
    """Each user sends a request as soon as the last one is answered."""
    prefix_blocks: list[tuple[int, ...]] | None = None
    """Each prompt is made of blocks with these ids. Prompts that start with the same ids start with the same text."""
    block_tokens: int = 512

    def __len__(self) -> int:
        return len(self.prompt_tokens)

    @property
    def rate_per_s(self) -> float | None:
        """This is the mean rate of arrivals. It is None for users, and if all the requests come at once."""
        if self.arrival_s is None or len(self) < 2 or self.arrival_s[-1] == self.arrival_s[0]:
            return None
        return (len(self) - 1) / float(self.arrival_s[-1] - self.arrival_s[0])

    def select(self, positions: np.ndarray | slice, users: int | None = None) -> "Load":
        """Return the requests at these positions, for that many of the users. A slice copies no array."""
        blocks = self.prefix_blocks
        if blocks is not None:
            blocks = blocks[positions] if isinstance(positions, slice) else [blocks[index] for index in positions]
        return Load(
            prompt_tokens=self.prompt_tokens[positions],
            output_tokens=self.output_tokens[positions],
            arrival_s=None if self.arrival_s is None else self.arrival_s[positions],
            users=users or self.users,
            prefix_blocks=blocks,
            block_tokens=self.block_tokens,
        )


def busiest_part(load: Load, count: int) -> Load:
    """Return the `count` requests in a row that arrive in the shortest time."""
    if load.arrival_s is None or len(load) <= count:
        return load
    first = int((load.arrival_s[count - 1 :] - load.arrival_s[: len(load) - count + 1]).argmin())
    return load.select(slice(first, first + count))


def _draw(lengths: Lengths, count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(lengths.least, lengths.most, size=count, endpoint=True)


def load_at_rate(
    rate_per_s: float,
    arrivals: Literal["poisson", "even"],
    prompt: Lengths,
    output: Lengths,
    count: int,
    every: int = 1,
) -> Load:
    """Make requests that arrive whatever the server does. The seeds are fixed, so every set-up meets the same ones.

    With `every`, they are the share of one of that many replicas, which take the requests in turn.
    """
    gaps = np.random.default_rng(0).gamma(every, size=count) if arrivals == "poisson" else np.ones(count)
    gaps[0] = 0
    # The gaps are scaled to the exact mean, so that chance does not change the load.
    arrival_s = gaps.cumsum() * (count - 1) / max(gaps.sum(), 1e-12) * every / rate_per_s
    return Load(prompt_tokens=_draw(prompt, count, 1), output_tokens=_draw(output, count, 2), arrival_s=arrival_s)


def load_of_users(users: int, prompt: Lengths, output: Lengths, count: int) -> Load:
    return Load(prompt_tokens=_draw(prompt, count, 1), output_tokens=_draw(output, count, 2), users=users)
