"""The figures that follow from those that a generation records."""

from neuronscope.profiler.analysis.comparisons import Direction, compare
from neuronscope.traces.schema import Generation, GuessCount


def against_greedy(count: GuessCount) -> Direction:
    """Say whether checking this many guesses in a pass beats greedy decoding, whose speed-up is 1."""
    return compare(1, count.speed_up, prefer="higher").direction


def best_guess_count(generation: Generation) -> GuessCount:
    """Return the compared number of guesses with the greatest speed-up, or the fewest where several tie."""
    return max(generation.by_guesses, key=lambda count: (count.speed_up, -count.guesses))


def usd_per_thousand_requests(generation: Generation) -> float | None:
    return None if generation.usd_per_request is None else generation.usd_per_request * 1000


def passes_saved(generation: Generation) -> int:
    """Return how many fewer passes the target model made than in greedy decoding, which makes one for each token."""
    return generation.new_tokens - generation.target_passes
