"""One replica's requests, from their arrival to their end. Only those that are under way take memory."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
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
    starts = range(0, len(values), BLOCK_REQUESTS)
    return chain.from_iterable(values[first : first + BLOCK_REQUESTS].tolist() for first in starts)


class Arrivals:
    """A first-come queue. The server fills in the times of each request that it takes, and then finishes it."""

    def __init__(self, load: Load, replica: int, sink: Sink) -> None:
        self.replica = replica
        self._sink = sink
        self._has_users = load.arrival_s is None
        times_s = repeat(0.0, len(load)) if load.arrival_s is None else _items(load.arrival_s)
        self._requests = zip(_items(load.prompt_tokens), _items(load.output_tokens), times_s, strict=True)
        self._users_ready_s = deque([0.0] * (load.users or 0))
        self._finished: list[tuple[Any, ...]] = []
        self._position = -1
        self.next_prompt_tokens = self.next_output_tokens = 0
        self.next_s = inf
        """The next request arrives, or arrived, at this time. It is infinite if none is on its way."""
        self._needs_user = False
        """There is a next request, but every user still waits for an answer."""
        self._advance()

    def _advance(self) -> None:
        self._position += 1
        self.next_prompt_tokens, self.next_output_tokens, self.next_s = next(self._requests, (0, 0, inf))
        if self._has_users and self.next_s < inf:
            self._needs_user = not self._users_ready_s
            self.next_s = inf if self._needs_user else self._users_ready_s.popleft()

    def take(self, now_s: float) -> Slot:
        """Start the next request."""
        slot = Slot(self.replica, self._position, self.next_prompt_tokens, self.next_output_tokens, self.next_s, now_s)
        self._advance()
        return slot

    def finish(self, slot: Slot, now_s: float) -> None:
        """End a request. Its user, if it has one, sends another at once."""
        slot.end_s = now_s
        if self._needs_user:
            self._needs_user, self.next_s = False, now_s
        elif self._has_users:
            self._users_ready_s.append(now_s)
        self._finished.append(_as_record(slot))
        if len(self._finished) == BLOCK_REQUESTS:
            self.flush()

    def flush(self) -> None:
        """Hand on the requests that have ended."""
        if self._finished:
            self._sink(np.array(self._finished, REQUEST_FIELDS))
            self._finished.clear()
