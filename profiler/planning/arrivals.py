"""One replica's requests, from their arrival to their end. Only those that are under way take memory."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import Any

import numpy as np

from neuronscope.profiler.planning.history import REQUEST_FIELDS
from neuronscope.profiler.planning.load import Load

BLOCK_REQUESTS = 1024
"""Requests are read from their load, and handed on when they have ended, in blocks of this many."""

Sink = Callable[[np.ndarray], None]
"""Such a function is given requests that have ended, as items of `REQUEST_FIELDS`."""

_as_record = attrgetter(*REQUEST_FIELDS.names or ())


@dataclass(slots=True)
class Slot:
    """A request that has started. `REQUEST_FIELDS` explains the fields that it records."""

    replica: int
    position: int
    prompt_tokens: int
    output_tokens: int
    arrival_s: float
    start_s: float
    cached_tokens: int = 0
    first_token_s: float = 0.0
    end_s: float = 0.0
    decode_s: float = 0.0
    prefill_padding_s: float = 0.0
    decode_padding_s: float = 0.0
    length: int = 0
    """The cache holds this many tokens of its prompt."""
    decode_steps: int = 0

    @property
    def reserved_tokens(self) -> int:
        """Room for the whole request is set aside when it starts, so none is ever preempted."""
        return self.prompt_tokens + self.output_tokens


def _items(values: np.ndarray) -> Iterator[Any]:
    for first in range(0, len(values), BLOCK_REQUESTS):
        yield from values[first : first + BLOCK_REQUESTS].tolist()


class Arrivals:
    """A first-come queue. The server fills in the times of each request that it takes, and then finishes it."""

    def __init__(self, load: Load, replica: int, sink: Sink) -> None:
        self.replica = replica
        self._sink = sink
        self._lengths = zip(_items(load.prompt_tokens), _items(load.output_tokens), strict=True)
        self._times_s = None if load.arrival_s is None else _items(load.arrival_s)
        self._users_ready_s = deque([0.0] * (load.users or 0))
        self._finished: list[tuple[Any, ...]] = []
        self._position = -1
        self._advance()

    def _advance(self) -> None:
        lengths: tuple[int, int] | None = next(self._lengths, None)
        self._position += 1
        self._has_next = lengths is not None
        self.next_prompt_tokens, self.next_output_tokens = lengths or (0, 0)
        self._next_time_s: float = inf if self._times_s is None else next(self._times_s, inf)

    @property
    def next_s(self) -> float:
        """The next request arrives, or arrived, at this time. It is infinite if none is on its way."""
        if self._times_s is None and self._has_next and self._users_ready_s:
            return self._users_ready_s[0]
        return self._next_time_s

    def take(self, now_s: float) -> Slot:
        """Start the next request."""
        arrival_s = self._users_ready_s.popleft() if self._times_s is None else self._next_time_s
        slot = Slot(self.replica, self._position, self.next_prompt_tokens, self.next_output_tokens, arrival_s, now_s)
        self._advance()
        return slot

    def finish(self, slot: Slot, now_s: float) -> None:
        """End a request. Its user, if it has one, sends another at once."""
        slot.end_s = now_s
        if self._times_s is None:
            self._users_ready_s.append(now_s)
        self._finished.append(_as_record(slot))
        if len(self._finished) == BLOCK_REQUESTS:
            self.flush()

    def flush(self) -> None:
        """Hand on the requests that have ended."""
        if self._finished:
            self._sink(np.array(self._finished, REQUEST_FIELDS))
            self._finished.clear()
