"""From where a service's time goes, the changes that might help. None has been tried yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import numpy as np

from neuronscope.profiler.advice.diagnoses import host, memory, parallelism, precision
from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject
from neuronscope.profiler.analysis import request_time
from neuronscope.profiler.planning.history import History
from neuronscope.profiler.planning.load import Load
from neuronscope.profiler.planning.prefix_cache import repeated_share
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.running.step_shapes import whole_tiles
from neuronscope.traces.units import format_number, format_share, plural

_CHUNK_TOKENS = 512
_SPARE_SLOTS = 1.25
"""A smaller batch limit still holds this many times the batch that is rarely exceeded."""
_STEP_DIAGNOSES = (
    precision.fp32_matmuls,
    memory.weight_streaming,
    memory.cache_streaming,
    precision.bf16_matmuls,
    host.logits_copy,
    parallelism.collectives,
)
"""These are the diagnoses of a single program that also bear on a server."""


@dataclass(frozen=True, kw_only=True)
class Diagnosed:
    """A simulated service that is being diagnosed."""

    server: Server
    load: Load
    history: History
    steps: Sequence[Subject]
    """The servers spend their time in programs like these."""
    generates: bool

    @property
    def mean_latency_s(self) -> float:
        return request_time.mean_request_time(self.history.requests).total_s

    @property
    def mean_service_s(self) -> float:
        """This leaves out the queue, which in an overloaded server would dwarf all that causes it."""
        requests = self.history.requests
        return float((requests["end_s"] - requests["start_s"]).mean())

    @property
    def step_shares(self) -> dict[str, float]:
        """Each kind of step takes this share of the time in which the first replica is busy."""
        shares = request_time.step_shares(request_time.steps_of_replica(self.history, 0))
        idle = shares.pop("idle")
        return {kind: share / (1 - idle) for kind, share in shares.items()}


class Suggestion(NamedTuple):
    diagnosis: Diagnosis
    weight: float
    """The change might save about this share of the time. Suggestions are tried in this order."""


def suggestions_for(service: Diagnosed) -> list[Suggestion]:
    diagnoses = (_padded_prompts, _batch_limit, _stalls, _repeated_prefixes, _slow_steps, _wider_split)
    found = [suggestion for diagnose in diagnoses for suggestion in diagnose(service)]
    return sorted(found, key=lambda suggestion: -suggestion.weight)


def _padded_prompts(service: Diagnosed) -> Iterator[Suggestion]:
    """Suggest buckets that lie closer to the prompts' lengths."""
    server, requests = service.server, service.history.requests
    if not server.has_static_shapes or server.chunk_tokens:
        return
    lengths = requests["prompt_tokens"] - requests["cached_tokens"]
    wanted = {whole_tiles(int(length)) for length in np.percentile(lengths, [50, 99], method="higher")}
    buckets = tuple(sorted({*server.buckets, *(bucket for bucket in wanted if bucket < server.max_len)}))

    def mean_padded(buckets: tuple[int, ...]) -> float:
        sizes = np.array([*buckets, server.max_len])
        return float(sizes[np.searchsorted(sizes, lengths)].mean())

    before, after = mean_padded(server.buckets), mean_padded(buckets)
    if after <= (1 - NOTABLE_SHARE) * before:
        diagnosis = Diagnosis(
            "Compile buckets that fit the prompts",
            f"The mean prompt has {format_number(float(lengths.mean()))} tokens, and is padded to "
            f"{format_number(before)}. These buckets would pad it to {format_number(after)}.",
            change={"buckets": buckets},
        )
        yield Suggestion(diagnosis, (1 - after / before) * (1 - service.step_shares.get("decode", 0)))


def _batch_limit(service: Diagnosed) -> Iterator[Suggestion]:
    """Suggest more slots where they are often all taken, and fewer where a compiled batch is mostly empty."""
    server = service.server
    steps = request_time.steps_of_replica(service.history, 0)
    sequences = np.array([run.sequences for run in steps])
    durations_s = np.array([run.end_s - run.start_s for run in steps])
    full_share = float(np.average(sequences == server.max_batch, weights=durations_s))
    queue_share = request_time.slowest_request_time(service.history.requests).share("queue")
    slots = plural(server.max_batch, "slot")

    if full_share >= NOTABLE_SHARE / 2 and queue_share >= NOTABLE_SHARE:
        diagnosis = Diagnosis(
            "Raise the batch limit, so that fewer requests wait",
            f"The batch of {server.max_batch} is full for {format_share(full_share)} of the time that a replica works, "
            f"and the slowest requests spend {format_share(queue_share)} of theirs in the queue.",
            change={"max_batch": 2 * server.max_batch},
            reported_without_gain=True,
        )
        yield Suggestion(diagnosis, queue_share)
    elif server.has_static_shapes and service.generates:
        usual = int(np.percentile(sequences, 99, method="higher"))
        enough = ceil(_SPARE_SLOTS * usual)
        empty_share = 1 - enough / server.max_batch
        if empty_share >= 2 * NOTABLE_SHARE:
            diagnosis = Diagnosis(
                "Compile a smaller batch, with fewer empty slots",
                f"Each decode step pays for {slots}, and rarely finds more than {usual} of them taken.",
                change={"max_batch": enough},
            )
            # The weights are read whatever the batch, so only part of a step shrinks with it.
            yield Suggestion(diagnosis, empty_share * service.step_shares.get("decode", 0) / 2)


def _stalls(service: Diagnosed) -> Iterator[Suggestion]:
    """Suggest chunks, where they let decoding go on during a long prefill. With static shapes, they do not."""
    server, requests = service.server, service.history.requests
    if server.has_static_shapes or server.chunk_tokens or not service.generates:
        return
    share = float(request_time.request_parts_s(requests)["stalled"].mean()) / service.mean_service_s
    if share >= NOTABLE_SHARE and requests["prompt_tokens"].max() > _CHUNK_TOKENS:
        diagnosis = Diagnosis(
            "Read prompts in chunks, so that decoding goes on meanwhile",
            f"Once a request has started, others' prefills stall it for {format_share(share)} of its time.",
            change={"chunked_prefill": _CHUNK_TOKENS},
            reported_without_gain=True,
        )
        yield Suggestion(diagnosis, share)


def _repeated_prefixes(service: Diagnosed) -> Iterator[Suggestion]:
    load = service.load
    if service.server.has_prefix_cache or not load.prefix_blocks or not service.generates:
        return
    share = repeated_share(load)
    if share >= NOTABLE_SHARE:
        diagnosis = Diagnosis(
            "Keep a prefix cache",
            f"{format_share(share)} of the prompts' tokens repeat an earlier prompt.",
            change={"prefix_cache": True},
            reported_without_gain=True,
        )
        yield Suggestion(diagnosis, share * (1 - service.step_shares.get("decode", 0)))


def _slow_steps(service: Diagnosed) -> Iterator[Suggestion]:
    """Diagnose each step as `run` would. The server sets the batch, and its replicas fill each instance."""
    decode_share = service.step_shares.get("decode", 0)
    suggested = []
    for subject in sorted(service.steps, key=lambda subject: subject.workload.phase != "decode"):
        phase = subject.workload.phase
        step_share = decode_share if phase == "decode" else 1 - decode_share
        for diagnosis in (found for diagnose in _STEP_DIAGNOSES for found in diagnose(subject)):
            if not diagnosis.change or not diagnosis.activity or "batch" in diagnosis.change:
                continue
            change = {name: value for name, value in diagnosis.change.items() if name != "dp"}
            if change in suggested:
                continue
            suggested.append(change)
            evidence = f"In a {phase} step, {diagnosis.evidence}"
            # Half the bytes, or twice the peak, save at most half of an activity's time.
            weight = step_share * subject.share(diagnosis.activity) / 2
            yield Suggestion(replace(diagnosis, evidence=evidence, change=change), weight)


def _wider_split(service: Diagnosed) -> Iterator[Suggestion]:
    """Suggest fewer and quicker replicas, where requests spend their time in steps that a split would shorten."""
    subject = service.steps[0]
    options = subject.options
    cores = subject.tables.record.hardware.cores or options.cores
    wider = [tp for tp in subject.device.recommended_tp() if tp >= 2 * options.tp]
    if not wider or wider[0] * options.ep * options.pp > cores:
        return
    share = service.mean_service_s / service.mean_latency_s
    if share > 0.5:
        diagnosis = Diagnosis(
            f"Split each layer over more {subject.words.core}s, for fewer and quicker replicas",
            f"{format_share(share)} of a request's time goes to steps rather than to the queue, and each step runs on "
            f"{options.ranks} of the instance's {cores} {subject.words.core}s.",
            change={"tp": wider[0]},
        )
        yield Suggestion(diagnosis, NOTABLE_SHARE * share)
