"""Load the model that a service runs, and settle what the user left to it: the lengths and their limit."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any

import numpy as np

from neuronscope.profiler.planning.load import Lengths
from neuronscope.profiler.planning.overhead import OVERHEAD_BAND
from neuronscope.profiler.planning.pooled_costs import PooledCosts
from neuronscope.profiler.planning.prefix_cache import repeated_share
from neuronscope.profiler.planning.service import Service
from neuronscope.profiler.planning.traffic import Traffic
from neuronscope.profiler.running.graph_cache import ModelCache
from neuronscope.profiler.running.step_graphs import ForwardGraphs, GeneratingGraphs, is_made_to_generate
from neuronscope.profiler.running.step_shapes import whole_tiles
from neuronscope.runtime.frontends.models.request import DEFAULT_TOKENS, Request
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.units import format_seconds, format_share

_DEFAULT_LENGTHS = Lengths(DEFAULT_TOKENS, DEFAULT_TOKENS)
_NO_TOKENS = Lengths(0, 0)
_FEW_REQUESTS = 2000
"""Of fewer recorded requests, under twenty lie past the 99th percentile."""


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """A model with its service, in which the lengths and `max_len` are now known."""

    service: Service
    costs: PooledCosts
    draft_costs: PooledCosts | None = None
    generates: bool
    fixed_batch: int | None = None
    """The model takes no other batch size than this."""
    notes: tuple[Note, ...] = ()
    outcomes: dict[Hashable, Any] = field(default_factory=dict, init=False)
    """Set-ups whose steps cost the same share their simulations of this service here."""

    @property
    def max_len(self) -> int:
        assert self.service.max_len is not None
        return self.service.max_len


def load_served_model(request: Request, service: Service) -> ServedModel:
    served = _generating(request, service) if _generates(request, service) else _forward(request, service)
    return replace(served, notes=served.notes + _notes_on_load(served.service))


def _generates(request: Request, service: Service) -> bool:
    output = service.traffic.output
    if output is not None:
        if output.most and request.phase == "forward":
            raise InputError("--phase forward answers in one call, with no --output-tokens. Leave out one of them.")
        return output.most > 0
    recording = service.traffic.recording
    if request.phase == "forward" or (recording is not None and not recording.output_tokens.any()):
        return False
    return is_made_to_generate(request)


def _generating(request: Request, service: Service) -> ServedModel:
    traffic = service.traffic
    notes = []
    if traffic.recording is None:
        if traffic.prompt is None or traffic.output is None:
            notes.append(Note(f"--prompt-tokens and --output-tokens are {DEFAULT_TOKENS} where they are not given."))
        traffic = replace(traffic, prompt=traffic.prompt or _DEFAULT_LENGTHS, output=traffic.output or _DEFAULT_LENGTHS)
    else:
        # Even a request that was cut short has run its prefill, which gives one token.
        output_tokens = np.maximum(traffic.recording.output_tokens, 1)
        traffic = replace(traffic, recording=replace(traffic.recording, output_tokens=output_tokens))

    models = [GeneratingGraphs(request)]
    if service.speculation:
        models.append(GeneratingGraphs(replace(request, model=service.speculation.draft, revision=None)))
        _check_draft(*models)
        if not all(model.can_go_back for model in models):
            raise InputError("A recurrent state cannot forget a wrong guess. Leave out --draft.")
        acceptance = format_share(service.speculation.acceptance)
        notes.append(Note(f"{acceptance} of the draft's guesses are assumed to hold; `generate` measures that share."))
    limit = min((model.position_limit for model in models if model.position_limit), default=None)
    service = _with_max_len(service, traffic, limit)
    for model in models:
        model.encoded_tokens = service.max_len or 1
    if models[0].has_encoder:
        if service.chunk_tokens or service.has_prefix_cache:
            raise InputError(
                "An encoder reads its whole prompt at once. Leave out --chunked-prefill and --prefix-cache."
            )
        notes.append(Note.warning("the decoder's caches are timed as if each held both the prompt and the output."))
    host_s = service.overhead.step_us / 1e6
    notes.append(
        Note(
            f"Each prefill, and on Neuron each decode step, includes {format_seconds(host_s)} ± {OVERHEAD_BAND:.0%} "
            "for the server itself, as fitted to measured servers. Only plans count that time."
        )
    )
    costs, *draft_costs = (PooledCosts(model) for model in models)
    return ServedModel(
        service=service, costs=costs, draft_costs=next(iter(draft_costs), None), generates=True, notes=tuple(notes)
    )


def _check_draft(target: GeneratingGraphs, draft: GeneratingGraphs) -> None:
    def check() -> None:
        from neuronscope.profiler.generation.loading import check_vocabulary

        check_vocabulary(target.capturer.source, draft.capturer.source)

    requests = (target.request, draft.request)
    ModelCache(*requests).answer(("same vocabulary", requests), None, check)


def _forward(request: Request, service: Service) -> ServedModel:
    only_for_tokens = {
        "--max-ttft": service.targets.ttft_s,
        "--max-tpot": service.targets.tpot_s,
        "--chunked-prefill": service.chunk_tokens,
        "--prefix-cache": service.has_prefix_cache,
        "--draft": service.speculation,
    }
    for flag, value in only_for_tokens.items():
        if value:
            raise InputError(
                f"{flag} is for a model that generates, and this one answers in one call. Leave it out; such a "
                "model's target is --max-latency."
            )
    traffic = service.traffic
    has_lengths = traffic.prompt is not None or traffic.recording is not None
    graphs = ForwardGraphs(request, has_lengths=has_lengths)
    notes = [Note("The times are those of the queue and the model's call. The server's own work is left out.")]
    if traffic.recording is None:
        own_tokens = graphs.example.workload.seq or 1
        traffic = replace(traffic, prompt=traffic.prompt or Lengths(own_tokens, own_tokens), output=_NO_TOKENS)
    else:
        if traffic.recording.output_tokens.any():
            notes.append(Note("The model does not generate, so the recorded output lengths are ignored."))
        no_outputs = np.zeros_like(traffic.recording.output_tokens)
        traffic = replace(traffic, recording=replace(traffic.recording, output_tokens=no_outputs))
    if not has_lengths:
        if service.max_len or service.buckets:
            raise InputError("--max-len and --buckets need the requests' lengths. Add --prompt-tokens.")
        service = replace(service, max_len=traffic.longest, buckets=())
    fixed_batch = None if graphs.takes_batch else graphs.example.workload.batch
    if fixed_batch and set(service.max_batches) - {fixed_batch}:
        raise InputError(f"The batch of {graphs.name} is fixed at {fixed_batch}. Leave out --max-batch.")
    service = _with_max_len(service, traffic, graphs.position_limit)
    return ServedModel(
        service=service, costs=PooledCosts(graphs), generates=False, fixed_batch=fixed_batch, notes=tuple(notes)
    )


def _with_max_len(service: Service, traffic: Traffic, position_limit: int | None) -> Service:
    """Without `--max-len`, the server takes the longest request, as far as the model's positions go."""
    needed = max(service.buckets) if service.buckets else 0
    max_len = service.max_len or max(needed, whole_tiles(traffic.longest) if traffic.longest > needed else 0)
    if position_limit and max_len > position_limit:
        if service.max_len or needed > position_limit:
            raise InputError(f"The model has only {position_limit:,} positions. Lower --max-len or --buckets.")
        max_len = position_limit
    if needed > max_len:
        raise InputError(f"A bucket of {needed:,} is longer than --max-len {max_len}. Leave it out.")
    traffic = replace(traffic, max_len=max_len)
    if not traffic.accepted_share:
        remedy = "Raise --max-len" if service.max_len else "The model has no more positions, so shorten them"
        raise InputError(f"Every request would be refused: with its output, each is past {max_len:,} tokens. {remedy}.")
    return replace(service, traffic=traffic, max_len=max_len)


def _notes_on_load(service: Service) -> tuple[Note, ...]:
    traffic = service.traffic
    notes = []
    whole = traffic.whole()
    accepted = traffic.accepted(whole)
    refused = len(whole) - len(accepted)
    if refused:
        tokens_share = format_share(1 - accepted.prompt_tokens.sum() / whole.prompt_tokens.sum())
        notes.append(
            Note.warning(
                f"{refused:,} of {len(whole):,} requests are refused, since with their output they are longer than "
                f"--max-len {service.max_len}. They have {tokens_share} of the prompts' tokens. All figures are those "
                "of the others."
            )
        )
    served = len(accepted)
    if traffic.recording is not None and service.targets.given and served < _FEW_REQUESTS:
        slowest = f"{ceil(served / 100)} of {served:,}"
        notes.append(Note(f"Each p99 rests on the slowest {slowest} requests. A longer recording gives a surer plan."))
    if service.has_prefix_cache and whole.prefix_blocks is None:
        notes.append(Note.warning("--prefix-cache saves nothing here: only --requests with hash_ids share prefixes."))
    elif service.has_prefix_cache:
        notes.append(
            Note(
                f"{format_share(repeated_share(accepted))} of the prompts' tokens repeat an earlier prompt. Replicas "
                "take requests in turn, and each finds only what it has read itself and still has room for."
            )
        )
    return tuple(notes)
