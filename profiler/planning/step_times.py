"""Time a server's steps from emulated programs."""

from collections.abc import Callable
from functools import cache, lru_cache
from math import inf
from typing import Protocol

from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.running.step_shapes import LEAST_BUCKET, StepShape

ShapeTime = Callable[[StepShape], float]
"""Such a function gives the seconds that one step of a shape takes, from its emulated program."""
_KEPT_PROMPTS = 4096
"""The times of this many pairs of a prompt's new and cached tokens are remembered."""


class StepTimes(Protocol):
    """The time of each kind of step."""

    def prefill_s(self, tokens: int, cached: int, decoding: int = 0, context: float = 0) -> float:
        """Time a step that reads `tokens` of a prompt, after `cached` earlier ones.

        It may also decode for `decoding` sequences, whose mean length is `context`.
        """

    def decode_s(self, sequences: int, mean_context: float, longest: int) -> float:
        """Time a step that decodes for some sequences."""

    def forward_s(self, samples: int, tokens: int) -> float:
        """Time one call of a model that does not generate, on samples that are padded to `tokens`."""

    def steady_until(self, longest: int) -> float:
        """Return the length up to which a decode step's time changes only in proportion to the sequences' lengths."""


class CompiledSteps:
    """Steps with static shapes. Each pays for its whole bucket, and a decode step for its whole batch."""

    def __init__(self, time_s: ShapeTime, server: Server) -> None:
        self._time_s = cache(time_s)
        self._server = server
        self._prompt_s = lru_cache(_KEPT_PROMPTS)(self._find_prompt_s)
        self._decode_s = cache(self._find_decode_s)

    def prefill_s(self, tokens: int, cached: int, decoding: int = 0, context: float = 0) -> float:
        return self._prompt_s(tokens, cached)

    def _find_prompt_s(self, tokens: int, cached: int) -> float:
        server = self._server
        width = server.padded(tokens)
        if server.chunk_tokens:
            width = min(width, server.chunk_tokens)
        if cached and not server.chunk_tokens:
            # A cached prefix and the rest of the prompt each have a bucket.
            context = min(server.padded(cached) + width, server.max_len)
        else:
            context = server.padded(cached + width)
        return self._time_s(StepShape("prefill", 1, width, context))

    def decode_s(self, sequences: int, mean_context: float, longest: int) -> float:
        return self._decode_s(self._server.padded(longest))

    def _find_decode_s(self, bucket: int) -> float:
        return self._time_s(StepShape("decode", self._server.max_batch, 1, bucket))

    def forward_s(self, samples: int, tokens: int) -> float:
        # The model is compiled for each power of two of samples.
        batch = min(1 << (samples - 1).bit_length(), self._server.max_batch)
        return self._time_s(StepShape("forward", batch, self._server.padded(tokens)))

    def steady_until(self, longest: int) -> float:
        return self._server.padded(longest)


class DynamicSteps:
    """Steps of any size, without padding. A size between two emulated ones is interpolated.

    Each emulated size is `growth` times the one before.
    """

    def __init__(self, time_s: ShapeTime, server: Server, growth: int = 2) -> None:
        self._time_s = cache(time_s)
        self._server = server
        self._growth = growth
        self._decode_ends_s = cache(self._find_decode_ends_s)
        self._prompt_s = lru_cache(_KEPT_PROMPTS)(self._find_prompt_s)

    def prefill_s(self, tokens: int, cached: int, decoding: int = 0, context: float = 0) -> float:
        # The decoding sequences' tokens go through the same matmuls as the prompt's, and add only their attention.
        time_s = self._prompt_s(tokens + decoding, cached)
        if decoding:
            time_s += max(self.decode_s(decoding, context, 0) - self.decode_s(decoding, 0, 0), 0)
        return time_s

    def decode_s(self, sequences: int, mean_context: float, longest: int) -> float:
        # Attention reads each position once, so the shortest and the longest cache give the time for any other.
        shortest_s, longest_s = self._decode_ends_s(sequences)
        span = self._server.max_len - LEAST_BUCKET
        if span <= 0:
            return longest_s
        return shortest_s + (longest_s - shortest_s) * min(max(mean_context - LEAST_BUCKET, 0) / span, 1)

    def forward_s(self, samples: int, tokens: int) -> float:
        def for_batch_s(batch: int) -> float:
            return self._between_lengths(tokens, lambda size: self._time_s(StepShape("forward", batch, size)))

        return self._between_batches(samples, for_batch_s)

    def steady_until(self, longest: int) -> float:
        return inf

    def _find_decode_ends_s(self, sequences: int) -> tuple[float, float]:
        def time_s(context: int) -> float:
            lower, upper = _decode_batches_around(sequences, self._server.max_batch)
            return _interpolate(
                sequences, lower, upper, lambda batch: self._time_s(StepShape("decode", batch, 1, context))
            )

        return time_s(min(LEAST_BUCKET, self._server.max_len)), time_s(self._server.max_len)

    def _find_prompt_s(self, tokens: int, cached: int) -> float:
        """Several prompts together may be longer than any one. Time then grows in proportion."""
        width = min(tokens, self._server.max_len)
        return self._between_lengths(width, lambda size: self._prefill_after_s(size, cached)) * tokens / width

    def _prefill_after_s(self, width: int, cached: int) -> float:
        """Time a prefill of an emulated width, between an empty cache and a full one."""
        return _interpolate(
            width + cached, width, self._server.max_len, lambda size: self._time_s(StepShape("prefill", 1, width, size))
        )

    def _between_lengths(self, length: int, time_s: Callable[[int], float]) -> float:
        return self._between_sizes(length, 16, self._server.max_len, time_s)

    def _between_batches(self, batch: int, time_s: Callable[[int], float]) -> float:
        return self._between_sizes(batch, 1, self._server.max_batch, time_s)

    def _between_sizes(self, size: int, least: int, most: int, time_s: Callable[[int], float]) -> float:
        lower = min(least, most)
        while lower * self._growth < min(size, most):
            lower *= self._growth
        return _interpolate(size, lower, min(lower * self._growth, most), time_s)


def _decode_batches_around(sequences: int, most: int) -> tuple[int, int]:
    """A small batch waits for its weights, so its time is nearly linear, and few sizes need to be emulated."""
    lower, upper = 1, 8
    while upper < sequences:
        lower, upper = upper, 32 if upper == 8 else 2 * upper
    return lower, min(upper, 1 << (most - 1).bit_length())


def _interpolate(size: float, lower: int, upper: int, time_s: Callable[[int], float]) -> float:
    """Interpolate between two sizes. At or past either of them, only that one is emulated."""
    if size <= lower:
        return time_s(lower)
    if size >= upper:
        return time_s(upper)
    lower_s = time_s(lower)
    return lower_s + (time_s(upper) - lower_s) * (size - lower) / (upper - lower)
