"""A generation in words."""

from typing import NamedTuple

from neuronscope.profiler.analysis.comparisons import Direction
from neuronscope.profiler.analysis.generation import (
    against_greedy,
    best_guess_count,
    passes_saved,
    usd_per_thousand_requests,
)
from neuronscope.traces.schema import Generation, GuessCount, Hardware
from neuronscope.traces.units import format_number, format_seconds, format_share, format_usd, plural
from neuronscope.viewer.wording.figures import Figure
from neuronscope.viewer.wording.prices import describe_price

_METHODS = {"greedy": "Greedy", "speculative": "Speculative", "lookahead": "Look-ahead"}
GUESS_COLUMNS = ("Guesses", "A pass", "Matmul FLOP/byte", "Ridge", "Tokens a pass", "Speed-up")
GUESS_LEGEND = (
    "One pass reads the weights once for all its tokens, which moves the matmuls toward the ridge. "
    "Speed-ups are those to expect at this acceptance."
)


class GuessRow(NamedTuple):
    cells: list[str]
    """There is a cell for each of `GUESS_COLUMNS`."""
    speed_up: float
    direction: Direction
    """The direction compares the row with greedy decoding."""
    is_chosen: bool
    """The run checked this row's number of guesses."""


def describe_method(generation: Generation) -> str:
    tokens = f"{plural(generation.new_tokens, 'token')} after a prompt of {generation.prompt_tokens:,}"
    sentence = f"{_METHODS[generation.method]} decoding of {tokens}"
    if generation.model:
        sentence += f", by {generation.model}"
    if generation.draft:
        sentence += f", with the draft {generation.draft}"
    return sentence


def verdict(generation: Generation) -> str:
    first = f"{format_seconds(generation.ttft_s)} to the first token"
    if generation.tpot_s is None:
        return f"{first}."
    pace = f"{first}, then {format_seconds(generation.tpot_s)} a token"
    speed_up = generation.speed_up
    if speed_up is None:
        return f"{pace}."
    speed = f"{speed_up:.2f}× greedy decoding's speed"
    if speed_up < 1:
        return f"{pace}: {speed}, a slow-down."
    return f"{pace}: {speed}."


def figure_rows(generation: Generation, hardware: Hardware) -> list[Figure]:
    is_guessing = generation.greedy_tpot_s is not None
    prefill = "prefill, with the draft's" if generation.draft_passes else "prefill"
    greedy = f"greedy takes {format_seconds(generation.greedy_tpot_s)}" if is_guessing else ""
    rows = [
        Figure("First token", format_seconds(generation.ttft_s), prefill),
        Figure("Each token", format_seconds(generation.tpot_s), greedy),
        Figure("Tokens a second", format_number(generation.tokens_per_s), "while decoding"),
        Figure("Cost", format_usd(generation.usd_per_million), _describe_cost(generation, hardware)),
    ]
    if is_guessing:
        basis = "assumed" if generation.is_acceptance_assumed else "measured on this text"
        rows.append(Figure("Acceptance", format_share(generation.acceptance), basis))
        rows.append(Figure("Passes", f"{generation.target_passes:,}", _describe_passes(generation)))
    return rows


def _describe_cost(generation: Generation, hardware: Hardware) -> str:
    if hardware.usd_per_hour is None:
        return "the instance has no known price"
    requests = format_usd(usd_per_thousand_requests(generation))
    return f"per million new tokens, at {describe_price(hardware)}; {requests} for 1,000 such requests"


def _describe_passes(generation: Generation) -> str:
    saved = f"{passes_saved(generation):,} saved"
    if generation.draft_passes:
        return f"{saved}; the draft made {generation.draft_passes:,}"
    return saved


def guess_rows(generation: Generation) -> list[GuessRow]:
    """Return a row for each number of guesses that one pass could check."""
    return [
        GuessRow(_guess_cells(count), count.speed_up, against_greedy(count), count.is_chosen)
        for count in generation.by_guesses
    ]


def conclude_guesses(generation: Generation) -> str:
    """Name the best of the compared numbers of guesses, and how to ask for it."""
    best = best_guess_count(generation)
    if best.guesses == 0:
        return "At this acceptance, no number of guesses that was compared beats greedy decoding."
    guesses = "1 guess" if best.guesses == 1 else f"{best.guesses} guesses"
    sentence = f"The best of those compared is {guesses} a pass, at an expected {best.speed_up:.2f}×"
    if best.is_chosen:
        return f"{sentence}, as in this run."
    return f"{sentence}: use --speculation-length {best.guesses}."


def _guess_cells(count: GuessCount) -> list[str]:
    return [
        str(count.guesses or "none"),
        format_seconds(count.pass_s),
        format_number(count.intensity),
        format_number(count.ridge),
        f"{count.tokens_per_pass:.2f}",
        f"{count.speed_up:.2f}×",
    ]
