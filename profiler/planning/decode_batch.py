"""The requests that decode together in a replica."""

from heapq import heappop, heappush

from neuronscope.profiler.planning.arrivals import Slot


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

    def take_finished(self) -> list[Slot]:
        """Remove the sequences that have ended, and fill in their time in decode steps, with its padding."""
        finished = []
        while self._by_end and self._by_end[0][0] <= self._steps:
            _, _, sequence, decode_s, padding_s = heappop(self._by_end)
            self._total_length -= sequence.length + sequence.decode_steps * self._tokens_per_step
            self.size -= 1
            sequence.decode_s = self._decode_s - decode_s
            sequence.decode_padding_s = self._padding_s - padding_s
            finished.append(sequence)
        while self._by_length and self._by_length[0][1] <= self._steps:
            heappop(self._by_length)
        return finished
