"""One replica's requests, from their arrival to their end."""

from collections import deque
from math import inf

import numpy as np

from neuronscope.profiler.planning.history import REQUEST_FIELDS
from neuronscope.profiler.planning.load import Load


class Arrivals:
    """A first-come queue. It hands out positions in `records`, in which the server fills in each request's times."""

    def __init__(self, load: Load, replica: int) -> None:
        self.records = np.zeros(len(load), REQUEST_FIELDS)
        self.records["replica"] = replica
        self.records["prompt_tokens"] = load.prompt_tokens
        self.records["output_tokens"] = load.output_tokens
        self.next = 0
        """This is the position of the first request that has not been taken."""
        self._is_closed_loop = load.arrival_s is None
        first_times_s = [0.0] * (load.users or 0) if load.arrival_s is None else load.arrival_s.tolist()
        self._times_s = deque(first_times_s)

    @property
    def next_s(self) -> float:
        """The next request arrives, or arrived, at this time. It is infinite if none is on its way."""
        if self._times_s and self.next < len(self.records):
            return self._times_s[0]
        return inf

    def take(self, now_s: float) -> int:
        """Start the next request, and return its position."""
        position = self.next
        self.next += 1
        self.records["arrival_s"][position] = self._times_s.popleft()
        self.records["start_s"][position] = now_s
        return position

    def finish(self, position: int, now_s: float) -> None:
        """End a request. Its user, if it has one, sends another at once."""
        self.records["end_s"][position] = now_s
        if self._is_closed_loop:
            self._times_s.append(now_s)
