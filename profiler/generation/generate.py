"""Decode, and sum up what it took."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from neuronscope.profiler.analysis.summary import usd_for
from neuronscope.profiler.analysis.tables import ProgramTables
from neuronscope.profiler.generation import strategies
from neuronscope.profiler.generation.decoder import Decoder
from neuronscope.profiler.generation.loading import Loaded, load
from neuronscope.profiler.generation.strategies import AcceptanceCounter, Lookahead, expected_tokens
from neuronscope.profiler.recording.session import Session
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import DoesNotFitError, InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Generation, GuessCount, Trace
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import NS_PER_S, format_bytes

COMPARED_LENGTHS = (1, 2, 4, 8)

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    max_new_tokens: int
    draft: str | None = None
    speculation_length: int = 4
    lookahead: Lookahead | None = None
    acceptance: float | None = None

    @property
    def method(self) -> str:
        return "speculative" if self.draft else "lookahead" if self.lookahead else "greedy"

    @property
    def width(self) -> int:
        """Tokens in one pass of the target."""
        return self.speculation_length + 1 if self.draft else self.lookahead.width if self.lookahead else 1


def _check_method(plan: Plan, decoders: list[Decoder], longest: int) -> None:
    for decoder in decoders if plan.method != "greedy" else ():
        stepper = decoder.stepper
        if not stepper.can_go_back:
            raise InputError(
                f"{decoder.name} has a recurrent state, which cannot take back a wrong guess. Decode it plainly."
            )
        is_windowed = stepper.has_sliding_window and longest > (getattr(stepper.config, "sliding_window", 0) or 0)
        if plan.lookahead and (is_windowed or not stepper.takes_positions or getattr(stepper.config, "alibi", False)):
            raise InputError(
                f"--lookahead sets each token's position and mask, and {decoder.name} makes its own, as a sliding "
                "window or ALiBi does. Use --draft instead."
            )


def _check_room(decoders: list[Decoder]) -> None:
    """The draft shares the target's cores."""
    programs = [[path.program for path in decoder.paths.values()] for decoder in decoders]
    needed = [max(program.peak_memory_bytes for program in own) for own in programs]
    if sum(needed) > (room_bytes := programs[0][0].device.memory_bytes):
        raise DoesNotFitError(
            f"The model ({format_bytes(needed[0])} a core) and its draft ({format_bytes(needed[1])}) do not fit "
            f"together in {format_bytes(room_bytes)}. Raise --tp, or use a smaller draft."
        )


def _stop_tokens(model: Any) -> set[int]:
    given = model.generation_config.eos_token_id
    return set(given if isinstance(given, list) else [given]) - {None}


def generate(
    request: Request, plan: Plan, options: Options, progress: Progress, *, advice: bool, command: str
) -> Trace:
    if plan.acceptance is not None:
        request = dataclasses.replace(request, shape_only=True)
    progress("Loading the model", 0, 0)
    loaded, session = load(request, plan.draft, plan.max_new_tokens), Session(advice=advice)
    if loaded.why_shape_only and plan.method != "greedy" and plan.acceptance is None:
        raise InputError(
            f"This run is shape-only, because {loaded.why_shape_only}, so no guess can be checked. State the share "
            "that you expect to hold, as in --acceptance 0.7."
        )
    longest = len(loaded.prompt) + plan.max_new_tokens
    owners = zip(loaded.names, loaded.models, (options, replace(options, keep=None)), ("", " (draft)"), strict=False)
    decoders = [
        Decoder(name + role, model, request.batch or 1, own, longest, session) for name, model, own, role in owners
    ]
    _check_method(plan, decoders, longest)

    progress("Prefill", 0, plan.max_new_tokens)
    tokens, judge = [*loaded.prompt, decoders[0].prefill(loaded.prompt)], AcceptanceCounter(plan.acceptance)
    for draft in decoders[1:]:
        draft.prefill([min(token, draft.stepper.config.vocab_size - 1) for token in loaded.prompt])
    stops = set() if loaded.why_shape_only else _stop_tokens(loaded.models[0])
    passes = _passes(plan, decoders, tokens, judge)
    while len(tokens) < longest and tokens[-1] not in stops:
        progress("Decoding", len(tokens) - len(loaded.prompt), plan.max_new_tokens)
        for token in next(passes):
            tokens += [token] * (len(tokens) < longest and tokens[-1] not in stops)
    _check_room(decoders)

    progress("Comparing with other ways", 0, 0)
    generation = _summed_up(plan, loaded, decoders, tokens[len(loaded.prompt) :], judge)
    trace = session.trace(command)
    return Trace(replace(trace.manifest, generation=generation), trace.tables)


def _passes(plan: Plan, decoders: list[Decoder], tokens: list[int], judge: AcceptanceCounter) -> Iterator[list[int]]:
    if plan.draft:
        return strategies.speculative(decoders[0], decoders[1], tokens, plan.speculation_length, judge)
    if plan.lookahead:
        return strategies.lookahead(decoders[0], tokens, plan.lookahead, judge)
    return strategies.greedy(decoders[0], tokens)


def _summed_up(
    plan: Plan, loaded: Loaded, decoders: list[Decoder], new: list[int], judge: AcceptanceCounter
) -> Generation:
    target, start, steps = decoders[0], len(loaded.prompt), len(new) - 1
    record = next(iter(target.paths.values())).record
    ttft_s = sum(decoder.prefill_ns for decoder in decoders) / NS_PER_S
    decode_s = sum(decoder.decode_ns for decoder in decoders) / NS_PER_S
    streams = record.replicas * target.stepper.batch
    tpot_s = decode_s / steps if steps else None
    is_guessing = plan.method != "greedy" and steps > 0
    greedy_ns = sum(target.for_timing(1, start + step).record.latency_ns for step in range(steps * is_guessing))
    return Generation(
        method=plan.method,
        prompt_tokens=start,
        new_tokens=len(new),
        token_ids=None if loaded.why_shape_only else tuple(new),
        text=None if loaded.tokenizer is None else loaded.tokenizer.decode(new, skip_special_tokens=True),
        ttft_s=ttft_s,
        tpot_s=tpot_s,
        tokens_per_s=tpot_s and streams / tpot_s,
        usd_per_million=tpot_s and usd_for(record.hardware, tpot_s / streams * 1e6),
        usd_per_request=usd_for(record.hardware, (ttft_s + decode_s) / streams),
        target_passes=target.passes,
        draft_passes=sum(draft.passes for draft in decoders[1:]),
        acceptance=judge.acceptance,
        is_acceptance_assumed=plan.acceptance is not None,
        greedy_tpot_s=greedy_ns / steps / NS_PER_S if is_guessing else None,
        by_guesses=tuple(_by_guesses(plan, decoders, start, judge.acceptance or 0)) if is_guessing else (),
        notes=tuple(_notes(plan, loaded, decoders)),
    )


def _by_guesses(plan: Plan, decoders: list[Decoder], position: int, acceptance: float) -> Iterator[GuessCount]:
    """Each is compiled and emulated, for the first cache length."""
    counts = sorted({0, *COMPARED_LENGTHS, plan.speculation_length}) if plan.draft else [0, plan.width - 1]
    draft_ns = sum(draft.for_timing(1, position).record.latency_ns for draft in decoders[1:])
    plain_ns = decoders[0].for_timing(1, position).record.latency_ns
    for count in counts:
        path = decoders[0].for_timing(count + 1, position)
        intensity, ridge = ProgramTables(path.trace, 0, 1).weight_products or (None, None)
        depth = min(count, plan.lookahead.ngram - 1) if plan.lookahead else count
        round_ns = path.record.latency_ns + draft_ns * (count and count + acceptance**count)
        yield GuessCount(
            guesses=count,
            is_chosen=count == plan.width - 1,
            pass_s=path.record.latency_ns / NS_PER_S,
            intensity=intensity,
            ridge=ridge,
            tokens_per_pass=expected_tokens(acceptance, depth),
            speed_up=plain_ns * expected_tokens(acceptance, depth) / round_ns,
        )


def _notes(plan: Plan, loaded: Loaded, decoders: list[Decoder]) -> Iterator[Note]:
    if loaded.why_shape_only:
        reason = loaded.why_shape_only if plan.acceptance is None else "the acceptance is assumed"
        yield Note(f"Shape-only, because {reason}: no text was computed.")
    elif loaded.is_made_up:
        yield Note(
            "The prompt is made-up tokens. Give --prompt for real text, and for an acceptance that means something."
        )
    if plan.method != "greedy" and decoders[0].stepper.batch > 1:
        yield Note("Every sample has the same prompt, so all accept alike. Real batches wait for their slowest.")
    if any(decoder.stepper.has_sliding_window for decoder in decoders):
        yield Note("Sliding-window layers keep a full cache here, so past their window the time is too high.")
