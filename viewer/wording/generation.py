"""A generation in words, and in the terminal."""

from neuronscope.traces.schema import Generation, Hardware
from neuronscope.traces.units import format_number, format_seconds, format_share, format_usd, plural

_METHODS = {"greedy": "Greedy", "speculative": "Speculative", "lookahead": "Look-ahead"}
GUESS_COLUMNS = ("Guesses", "A pass", "Matmul FLOP/byte", "Ridge", "Tokens a pass", "Speed-up")
GUESS_LEGEND = (
    "One pass reads the weights once for all its tokens, which moves the matmuls toward the ridge. "
    "Speed-ups are those to expect at this acceptance."
)


def title(generation: Generation) -> str:
    tokens = f"{plural(generation.new_tokens, 'token')} after a prompt of {generation.prompt_tokens:,}"
    return f"{_METHODS[generation.method]} decoding of {tokens}"


def verdict(generation: Generation) -> str:
    first = f"{format_seconds(generation.ttft_s)} to the first token"
    if generation.tpot_s is None:
        return f"{first}."
    pace = f"{first}, then {format_seconds(generation.tpot_s)} a token"
    if (ratio := generation.speed_up) is None:
        return f"{pace}."
    return f"{pace}: {ratio:.2f}× greedy decoding's speed" + (", a slow-down." if ratio < 1 else ".")


def figures(generation: Generation, hardware: Hardware) -> list[tuple[str, str, str]]:
    """Name, figure and remark."""
    request = f"{format_usd(generation.usd_per_request and generation.usd_per_request * 1000)} for 1,000 such requests"
    cost = (
        f"per million new tokens; {request}" if hardware.usd_per_hour is not None else "the instance has no known price"
    )
    is_guessing = generation.greedy_tpot_s is not None
    rows = [
        (
            "First token",
            format_seconds(generation.ttft_s),
            "prefill" + ", with the draft's" * bool(generation.draft_passes),
        ),
        (
            "Each token",
            format_seconds(generation.tpot_s),
            f"greedy takes {format_seconds(generation.greedy_tpot_s)}" * is_guessing,
        ),
        ("Tokens a second", format_number(generation.tokens_per_s), "while decoding"),
        ("Cost", format_usd(generation.usd_per_million), cost),
    ]
    if is_guessing:
        drafted = f"; the draft made {generation.draft_passes:,}" * bool(generation.draft_passes)
        rows += [
            (
                "Acceptance",
                format_share(generation.acceptance),
                "assumed" if generation.is_acceptance_assumed else "measured on this text",
            ),
            (
                "Passes",
                f"{generation.target_passes:,}",
                f"{generation.new_tokens - generation.target_passes:,} saved{drafted}",
            ),
        ]
    return rows


def guess_rows(generation: Generation) -> list[tuple[bool, list[str]]]:
    """Whether it is this run's, and its cells."""
    return [
        (
            row.is_chosen,
            [
                str(row.guesses or "none"),
                format_seconds(row.pass_s),
                format_number(row.intensity),
                format_number(row.ridge),
                f"{row.tokens_per_pass:.2f}",
                f"{row.speed_up:.2f}×",
            ],
        )
        for row in generation.by_guesses
    ]
