"""Sum up what a generation took, and compare it with other numbers of guesses."""

from collections.abc import Iterator

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.summary import usd_for
from neuronscope.profiler.generation.acceptance import expected_tokens
from neuronscope.profiler.generation.decoder import Decoder
from neuronscope.profiler.generation.loading import Loaded
from neuronscope.profiler.generation.plan import Plan
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Generation, GuessCount
from neuronscope.traces.units import NS_PER_S

COMPARED_LENGTHS = (1, 2, 4, 8)
"""A run with a draft is compared with these speculation lengths."""
_LOGIT_RULES = {
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_decoder_ids": None,
}
"""These settings of a generation config make transformers choose other tokens, unless they have these values."""


def summarize(
    plan: Plan, loaded: Loaded, decoders: list[Decoder], new_tokens: list[int], acceptance: float | None
) -> Generation:
    """Return the figures of a finished generation. `decoders` holds the target, and then the draft if there is one."""
    target, *drafts = decoders
    prompt_length = len(loaded.prompt)
    decoded_count = len(new_tokens) - 1  # Prefill gives the first token.
    prefill_record = next(iter(target.paths.values())).record
    hardware = prefill_record.hardware
    sequences = prefill_record.replicas * target.stepper.batch

    ttft_s = sum(decoder.prefill_ns for decoder in decoders) / NS_PER_S
    decode_s = sum(decoder.decode_ns for decoder in decoders) / NS_PER_S
    tpot_s = decode_s / decoded_count if decoded_count else None

    greedy_tpot_s = None
    by_guesses: tuple[GuessCount, ...] = ()
    if plan.makes_guesses and decoded_count > 0:
        greedy_tpot_s = _greedy_tpot_s(target, prompt_length, decoded_count)
        by_guesses = tuple(_compare_guess_counts(plan, decoders, prompt_length, acceptance or 0))

    return Generation(
        method=plan.method,
        model=loaded.names[0],
        draft=loaded.names[1] if drafts else None,
        prompt_tokens=loaded.prompts[0].length,
        new_tokens=len(new_tokens),
        token_ids=None if loaded.why_shape_only else tuple(new_tokens),
        text=None if loaded.tokenizer is None else loaded.tokenizer.decode(new_tokens, skip_special_tokens=True),
        ttft_s=ttft_s,
        tpot_s=tpot_s,
        tokens_per_s=sequences / tpot_s if tpot_s else None,
        usd_per_million=usd_for(hardware, tpot_s / sequences * 1e6) if tpot_s else None,
        usd_per_request=usd_for(hardware, (ttft_s + decode_s) / sequences),
        target_passes=target.passes,
        draft_passes=sum(draft.passes for draft in drafts),
        acceptance=acceptance,
        is_acceptance_assumed=plan.acceptance is not None,
        greedy_tpot_s=greedy_tpot_s,
        by_guesses=by_guesses,
        notes=tuple(_notes(plan, loaded, decoders)),
    )


def _greedy_tpot_s(target: Decoder, prompt_length: int, decoded_count: int) -> float:
    """Return the time for each token that plain greedy decoding of the same tokens would take."""
    positions = range(prompt_length, prompt_length + decoded_count)
    total_ns = sum(target.pass_ns(1, position) for position in positions)
    return total_ns / decoded_count / NS_PER_S


def _compare_guess_counts(
    plan: Plan, decoders: list[Decoder], position: int, acceptance: float
) -> Iterator[GuessCount]:
    """Compile and emulate a pass for each number of guesses, with the cache at its first length."""
    target, *drafts = decoders
    chosen_count = plan.width - 1
    counts = sorted({0, *COMPARED_LENGTHS, chosen_count}) if plan.draft else [0, chosen_count]
    draft_pass_ns = sum(draft.pass_ns(1, position) for draft in drafts)
    greedy_pass_ns = target.pass_ns(1, position)
    for count in counts:
        _, trace = target.pass_program(count + 1, position)
        pass_ns = target.pass_ns(count + 1, position)
        intensity, ridge = ProgramTables(trace, 0, 1).weight_matmuls or (None, None)
        # Look-ahead spreads its guesses over several n-grams, and only one of those can be accepted.
        guesses_in_a_row = min(count, plan.lookahead.depth) if plan.lookahead else count
        tokens_per_pass = expected_tokens(acceptance, guesses_in_a_row)
        round_ns = pass_ns + draft_pass_ns * _expected_draft_passes(count, acceptance)
        yield GuessCount(
            guesses=count,
            is_chosen=count == chosen_count,
            pass_s=pass_ns / NS_PER_S,
            intensity=intensity,
            ridge=ridge,
            tokens_per_pass=tokens_per_pass,
            speed_up=greedy_pass_ns * tokens_per_pass / round_ns,
        )


def _expected_draft_passes(guess_count: int, acceptance: float) -> float:
    """The draft makes one pass for each guess, and one more to catch up after a round in which all of them held."""
    if guess_count == 0:
        return 0
    return guess_count + acceptance**guess_count


def _notes(plan: Plan, loaded: Loaded, decoders: list[Decoder]) -> Iterator[Note]:
    if loaded.why_shape_only:
        reason = loaded.why_shape_only if plan.acceptance is None else "the acceptance is assumed"
        yield Note(f"Shape-only, because {reason}: no text was computed.")
    elif loaded.is_made_up and (not loaded.prompts[0].source or "input_ids" in loaded.prompts[0].source):
        yield Note(
            "The prompt is made-up tokens. Give --prompt for real text, and for an acceptance that means something."
        )
    if plan.makes_guesses and decoders[0].stepper.batch > 1:
        yield Note("Every sample has the same prompt, so all accept alike. Real batches wait for their slowest.")
    yield from loaded.prompts[0].notes
    if plan.draft and loaded.prompts[0].image:
        yield Note("The draft reads the image's placeholders, but not the image.")
    rules = loaded.models[0].generation_config
    ignored = [name for name, neutral in _LOGIT_RULES.items() if (getattr(rules, name, None) or neutral) != neutral]
    if ignored and not loaded.why_shape_only:
        yield Note(f"Each token is the most likely one. The model's own settings of {', '.join(ignored)} are not used.")
