"""The load on a whole service, and the requests by which any number of replicas are simulated under it."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Literal, NamedTuple

import numpy as np

from neuronscope.profiler.planning.load import Lengths, Load, load_at_rate, load_of_users
from neuronscope.traces.units import format_number, plural

REQUESTS = 10_000
"""A made-up load has this many requests, so that a hundred lie past the 99th percentile."""
_ROUNDS = 6
"""Each user sends at least this many requests. The first two and the last are not counted."""


class Share(NamedTuple):
    """Requests that are dealt to some replicas."""

    load: Load
    counted: range
    """The requests at these positions in a replica's queue find the server in its steady state."""
    replicas: int = 1
    simulated: int = 1
    """The first so many of the replicas stand for them all."""
    copies: int = 1
    """The service has this many such groups of replicas."""


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """A load is given by one of a rate, a number of users, and a recording."""

    rate_per_s: float | None = None
    arrivals: Literal["poisson", "even"] = "poisson"
    users: int | None = None
    recording: Load | None = None
    prompt: Lengths | None = None
    output: Lengths | None = None
    """The lengths are None for a recording, and until the model has given its defaults."""
    max_len: int | None = None
    """Longer requests are refused, and so put no load on the servers."""

    def describe(self) -> str:
        if self.recording is not None:
            rate = self.recording.rate_per_s
            pace = "all at once" if rate is None else f"{format_number(rate)} a second"
            return f"{plural(len(self.recording), 'recorded request')}, {pace}"
        text = plural(self.users, "user") if self.users else f"{self.rate_per_s:,.8g} requests/s"
        if self.output and self.output.most:
            return f"{text}, {self.prompt} tokens in and {self.output} out"
        return f"{text} of {self.prompt} tokens" if self.prompt and self.prompt.most > 1 else text

    @property
    def lengths(self) -> tuple[Lengths, Lengths]:
        assert self.prompt is not None
        assert self.output is not None
        return self.prompt, self.output

    @cached_property
    def longest(self) -> int:
        """Return the most tokens in a request, with its output."""
        if self.recording is not None:
            return int((self.recording.prompt_tokens + self.recording.output_tokens).max())
        return sum(lengths.most for lengths in self.lengths)

    def whole(self, count: int = REQUESTS) -> Load:
        """Return the requests to the whole service, with those that will be refused. A recording is never cut."""
        if self.recording is not None:
            return self.recording
        if self.users:
            return load_of_users(self.users, *self.lengths, count)
        return load_at_rate(self.rate_per_s or 1, self.arrivals, *self.lengths, count)

    def accepted(self, load: Load) -> Load:
        if self.max_len is None or self.longest <= self.max_len:
            return load
        return load.select(np.flatnonzero(load.prompt_tokens + load.output_tokens <= self.max_len))

    @cached_property
    def accepted_share(self) -> float:
        whole = self.whole()
        return len(self.accepted(whole)) / len(whole)

    @cached_property
    def accepted_rate_per_s(self) -> float | None:
        """This is None for users, and for requests that all come at once."""
        if self.recording is not None:
            return self.accepted(self.recording).rate_per_s
        return None if self.rate_per_s is None else self.rate_per_s * self.accepted_share

    def scaled(self, factor: float) -> "Traffic":
        """Return this many times the load."""
        if self.recording is not None:
            assert self.recording.arrival_s is not None
            return replace(self, recording=replace(self.recording, arrival_s=self.recording.arrival_s / factor))
        if self.users:
            return replace(self, users=max(round(self.users * factor), 1))
        return replace(self, rate_per_s=(self.rate_per_s or 0) * factor)

    def shares(self, replicas: int, slots: int, count: int) -> list[Share]:
        """Return what to simulate, in about `count` requests. Replicas that have like loads are simulated once."""
        if self.recording is not None:
            load = self.accepted(self.recording)
            simulated = replicas if count >= REQUESTS else min(ceil(count * replicas / len(load)), replicas)
            return [Share(load, range(len(load)), replicas, simulated)]
        if self.users:
            each, left_over = divmod(self.users, replicas)
            groups = ((each + 1, left_over), (each, replicas - left_over))
            return [
                self.closed_share(users, slots, count)._replace(copies=copies)
                for users, copies in groups
                if users and copies
            ]
        load = load_at_rate(self.rate_per_s or 1, self.arrivals, *self.lengths, max(count, 8 * slots), replicas)
        load = self.accepted(load)
        # The first requests find an empty server, and the last are stalled by no later ones.
        edge = min(2 * slots, len(load) // 8)
        return [Share(load, range(edge, len(load) - edge // 2))]

    def closed_share(self, users: int, slots: int, count: int, replicas: int = 1) -> Share:
        """Return requests of this load's lengths, as that many users would send them to one of the `replicas`."""
        count = max(count, _ROUNDS * users)
        load = self._sample(count, replicas)
        # Users who start together and ask for the same length would stay in step for ever, as no real ones do. So each
        # starts at another point of a first answer.
        spread = min(users, slots)
        output_tokens = load.output_tokens.copy()
        output_tokens[:users] = np.ceil(output_tokens[:users] * (np.arange(users) % spread + 1) / spread)
        load = replace(load, output_tokens=output_tokens, arrival_s=None, users=users)
        return Share(load, range(2 * users, count - users))

    def _sample(self, count: int, replicas: int) -> Load:
        """Return that many accepted requests, repeated if there are too few."""
        load = self.accepted(self.whole(count if self.longest <= (self.max_len or 0) else max(count, REQUESTS)))
        if load.prefix_blocks is None:
            step = max(len(load) / count, 1)
            return load.select((np.arange(count) * step).astype(int) % len(load))
        # The replicas' shares follow each other, since one alone may be too small to have the load's mean lengths.
        # A replica finds only those prefixes that it has met itself, and a repeat must not count as one.
        replica_of_request = np.arange(len(load)) % replicas
        chosen = np.resize(replica_of_request.argsort(kind="stable"), count)
        sample = load.select(chosen)
        assert sample.prefix_blocks is not None
        blocks = [
            tuple(hash((position // len(load), replica, block)) for block in ids)
            for position, (replica, ids) in enumerate(zip(chosen % replicas, sample.prefix_blocks, strict=True))
        ]
        return replace(sample, prefix_blocks=blocks)
