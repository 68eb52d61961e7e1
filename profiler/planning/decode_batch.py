"""The requests that hold a slot in a replica."""

from dataclasses import dataclass
from heapq import heappop, heappush


@dataclass(slots=True)
class Slot:
    """A request that holds a slot."""

    position: int
    prompt_tokens: int
    output_tokens: int
    length: float
    """The cache holds this many tokens of its prompt."""
    decode_steps: int
    prefill_padding_s: float = 0.0

    @property
    def reserved_tokens(self) -> int:
        """Room for the whole request is set aside when it starts, so none is ever preempted."""
        return self.prompt_tokens + self.output_tokens


class DecodeBatch:
    """The sequences that decode. They all advance together, so a step costs the same work however many they are."""

    def __init__(self, tokens_per_step: float) -> None:
        self.size = 0
        self._tokens_per_step = tokens_per_step
        self._steps = 0
        self._decode_s = 0.0
        self._padding_s = 0.0
        self._total_length = 0.0
        self._by_end: list[tuple[int, int, Slot, float, float]] = []
        """Each entry holds the step at which a sequence ends, and both times as they stood when it joined."""
        self._by_length: list[tuple[float, int]] = []
        """Each entry holds the negative of a sequence's length at step 0, and the step at which it ends."""

    @property
    def mean_length(self) -> float:
        return self._total_length / self.size if self.size else 0

    @property
    def longest(self) -> float:
        return self._steps * self._tokens_per_step - self._by_length[0][0]

    @property
    def steps_to_next_end(self) -> int:
        return self._by_end[0][0] - self._steps

    def join(self, sequence: Slot) -> None:
        end = self._steps + sequence.decode_steps
        heappush(self._by_end, (end, sequence.position, sequence, self._decode_s, self._padding_s))
        heappush(self._by_length, (self._steps * self._tokens_per_step - sequence.length, end))
        self._total_length += sequence.length
        self.size += 1

    def advance(self, count: int, step_s: float, padding_s: float) -> None:
        self._steps += count
        self._decode_s += count * step_s
        self._padding_s += count * padding_s
        self._total_length += count * self._tokens_per_step * self.size

    def take_finished(self) -> list[tuple[Slot, float, float]]:
        """Remove the sequences that have ended. Return each with its time in decode steps, and their padding."""
        finished = []
        while self._by_end and self._by_end[0][0] <= self._steps:
            _, _, sequence, decode_s, padding_s = heappop(self._by_end)
            self._total_length -= sequence.length + sequence.decode_steps * self._tokens_per_step
            self.size -= 1
            finished.append((sequence, self._decode_s - decode_s, self._padding_s - padding_s))
        while self._by_length and self._by_length[0][1] <= self._steps:
            heappop(self._by_length)
        return finished
