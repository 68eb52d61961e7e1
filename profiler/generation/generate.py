"""Generate tokens with a model, and return the trace of all its passes."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn.functional import pad

from neuronscope.profiler.generation import strategies
from neuronscope.profiler.generation.acceptance import AcceptanceCounter
from neuronscope.profiler.generation.decoder import Decoder
from neuronscope.profiler.generation.loading import Loaded, load
from neuronscope.profiler.generation.plan import Plan
from neuronscope.profiler.generation.summary import summarize
from neuronscope.profiler.recording.session import Session
from neuronscope.profiler.running.huge_batch import check_batch, is_huge
from neuronscope.profiler.running.lazy_model import LazyModel
from neuronscope.profiler.running.step_shapes import LEAST_BUCKET, bucket_for
from neuronscope.runtime.frontends.models.made_up_inputs import position_limit
from neuronscope.runtime.frontends.models.prompts import Prompt
from neuronscope.runtime.frontends.models.reference import HubId, LocalFolder
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.models.stepping import Stepper
from neuronscope.traces.errors import DoesNotFitError, InputError
from neuronscope.traces.schema import Trace
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import format_bytes

Progress = Callable[[str, int, int], None]
"""A progress callback takes the name of a step, the tokens done and the tokens in all."""


def generate(
    request: Request, plan: Plan, options: Options, progress: Progress, *, advice: bool, command: str
) -> Trace:
    """Load the models, decode as the plan says, and return the trace with the generation's figures."""
    if plan.acceptance is not None:
        request = dataclasses.replace(request, shape_only=True)
    progress("Loading the model", 0, 0)
    prefill = dataclasses.replace(request, phase="prefill")
    if is_huge(prefill) and isinstance(request.reference, LocalFolder | HubId):
        check_batch(LazyModel(prefill), prefill, options)
    loaded = load(request, plan.draft, plan.max_new_tokens)
    session = Session(advice=advice)
    _check_acceptance_is_known(plan, loaded)
    longest = len(loaded.prompt) + plan.max_new_tokens
    decoders = _make_decoders(loaded, plan, options, longest, session)
    if plan.makes_guesses:
        for decoder in decoders:
            _check_can_guess(plan, decoder, longest)

    counter = AcceptanceCounter(plan.acceptance)
    new_tokens = _decode(plan, loaded, decoders, counter, progress)
    _check_fit_together(decoders)

    progress("Comparing with other ways", 0, 0)
    generation = summarize(plan, loaded, decoders, new_tokens, counter.acceptance)
    return session.trace(command, generation=generation)


def _make_decoders(loaded: Loaded, plan: Plan, options: Options, longest: int, session: Session) -> list[Decoder]:
    """Return the target's decoder, and then the draft's if there is one."""
    # Look-ahead gives all layers one mask, so all keep the whole context. It never outruns a window.
    spare_slots = longest + plan.width + LEAST_BUCKET if plan.lookahead else plan.width - 1
    decoders: list[Decoder] = []
    for name, model, prompt in zip(loaded.names, loaded.models, loaded.prompts, strict=True):
        if decoders:
            name = f"{name} (draft)"
            options = replace(options, keep=None)  # --keep names modules of the target.
        stepper = Stepper(model, _with_padded_source(prompt, model))
        decoders.append(Decoder(name, stepper, options, session, longest=longest, spare_slots=spare_slots))
    return decoders


def _with_padded_source(prompt: Prompt, model: Any) -> Prompt:
    """Pad an encoder's text to its bucket."""
    if "input_ids" not in prompt.source:
        return prompt
    tokens = prompt.source["input_ids"]
    width = bucket_for(prompt.length, prompt.length)
    padding = (0, min(width, position_limit(model.config) or width) - prompt.length)
    source = {"input_ids": pad(tokens, padding), "attention_mask": pad(torch.ones_like(tokens), padding)}
    return dataclasses.replace(prompt, source=source)


def _decode(
    plan: Plan, loaded: Loaded, decoders: list[Decoder], counter: AcceptanceCounter, progress: Progress
) -> list[int]:
    """Prefill, then decode up to a stop token or the plan's limit. Return the new tokens."""
    target, *drafts = decoders
    prompt = loaded.prompt
    progress("Prefill", 0, plan.max_new_tokens)
    rules = loaded.models[0].generation_config
    tokens = [*prompt, target.prefill(prompt)]
    if len(prompt) == 1 and rules.forced_bos_token_id is not None:
        tokens[-1] = rules.forced_bos_token_id
    for draft in drafts:
        draft.prefill([draft.clamp_token(token) for token in prompt])
    stop_tokens = set() if loaded.why_shape_only else _stop_tokens(loaded.models[0])

    def is_finished() -> bool:
        return len(tokens) >= len(prompt) + plan.max_new_tokens or tokens[-1] in stop_tokens

    passes = _start_strategy(plan, decoders, tokens, counter)
    while not is_finished():
        progress("Decoding", len(tokens) - len(prompt), plan.max_new_tokens)
        for token in next(passes):
            tokens.append(token)
            if is_finished():
                break
    if len(tokens) == len(prompt) + plan.max_new_tokens and isinstance(rules.forced_eos_token_id, int):
        tokens[-1] = rules.forced_eos_token_id
    return tokens[len(prompt) :]


def _start_strategy(
    plan: Plan, decoders: list[Decoder], tokens: list[int], counter: AcceptanceCounter
) -> Iterator[list[int]]:
    target = decoders[0]
    if plan.draft:
        return strategies.speculative(target, decoders[1], tokens, plan.speculation_length, counter)
    if plan.lookahead:
        return strategies.lookahead(target, tokens, plan.lookahead, counter)
    return strategies.greedy(target, tokens)


def _stop_tokens(model: Any) -> set[int]:
    """A model's configuration gives one end-of-text token, a list of them, or None."""
    configured = model.generation_config.eos_token_id
    tokens = configured if isinstance(configured, list) else [configured]
    return {token for token in tokens if token is not None}


def _check_acceptance_is_known(plan: Plan, loaded: Loaded) -> None:
    if loaded.why_shape_only and plan.makes_guesses and plan.acceptance is None:
        raise InputError(
            f"This run is shape-only, because {loaded.why_shape_only}, so no guess can be checked. State the share "
            "that you expect to hold, as in --acceptance 0.7."
        )


def _check_can_guess(plan: Plan, decoder: Decoder, longest: int) -> None:
    stepper = decoder.stepper
    if not stepper.can_go_back:
        raise InputError(
            f"{decoder.name} has a recurrent state, which cannot take back a wrong guess. Decode it plainly."
        )
    if not plan.lookahead:
        return
    outgrows_window = stepper.shortest_window is not None and longest > stepper.shortest_window
    if outgrows_window or not stepper.takes_positions or getattr(stepper.config, "alibi", False):
        raise InputError(
            f"--lookahead sets each token's position and mask, and {decoder.name} makes its own, as a sliding "
            "window, ALiBi or a relative bias does. Use --draft instead."
        )


def _check_fit_together(decoders: list[Decoder]) -> None:
    """The draft shares the target's cores, so their memory must hold the largest program of each."""
    programs_by_decoder = [[path.program for path in decoder.paths.values()] for decoder in decoders]
    needed_bytes = [max(program.peak_memory_bytes for program in programs) for programs in programs_by_decoder]
    capacity_bytes = programs_by_decoder[0][0].memory_capacity_bytes
    if sum(needed_bytes) > capacity_bytes:
        raise DoesNotFitError(
            f"The model ({format_bytes(needed_bytes[0])} a rank) and its draft ({format_bytes(needed_bytes[1])}) do "
            f"not fit together in {format_bytes(capacity_bytes)}. Raise --tp, or use a smaller draft."
        )
