"""How a server schedules its requests."""

from bisect import bisect_left

from msgspec import Struct


class Server(Struct, frozen=True, kw_only=True):
    """The settings of one replica's server."""

    max_batch: int
    max_len: int
    """A request whose prompt and output together are longer than this is refused."""
    has_static_shapes: bool
    """On Neuron, each step runs a compiled shape, and a prefill runs alone.

    On a GPU, a step runs only the sequences that are present, and prefills share their steps with decoding.
    """
    buckets: tuple[int, ...] = ()
    """With static shapes, lengths are padded to the first of these rising ones that holds them, or to `max_len`."""
    chunk_tokens: int | None = None
    """One step reads at most this many tokens of prompts."""
    has_prefix_cache: bool = False
    cache_tokens: int | None = None
    """The cache has room for this many tokens in all. None means that only the slots limit it."""
    tokens_per_step: float = 1.0
    """Each decode step gives a sequence this many tokens on average. It is more than one with a draft."""
    sampling_s: float = 0.0
    """In a decode step, the host takes this long to choose the tokens of each sequence that is present."""

    def padded(self, length: int) -> int:
        """Return the compiled length that holds this many tokens."""
        position = bisect_left(self.buckets, length)
        return self.buckets[position] if position < len(self.buckets) else self.max_len
