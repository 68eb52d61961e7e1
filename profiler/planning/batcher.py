"""Simulate one replica of a model that answers in one call, such as an embedder."""

from math import inf

from neuronscope.profiler.planning.arrivals import Arrivals
from neuronscope.profiler.planning.history import Steps
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.step_times import StepTimes


def run_batches(
    arrivals: Arrivals, server: Server, times: StepTimes, unpadded: StepTimes | None, kept_steps: int
) -> list[Steps]:
    """Whenever the replica is free, run all the requests that wait, up to a batch, padded to the longest of them."""
    steps: list[Steps] = []
    now_s = 0.0
    while arrivals.next_s < inf:
        start_s = max(now_s, arrivals.next_s)
        batch = [arrivals.take(start_s)]
        while arrivals.next_s <= start_s and len(batch) < server.max_batch:
            batch.append(arrivals.take(start_s))
        lengths = [request.prompt_tokens for request in batch]

        step_s = times.forward_s(len(batch), max(lengths))
        now_s = start_s + step_s
        padding_s = 0.0
        if unpadded:
            padding_s = max(step_s - unpadded.forward_s(len(batch), round(sum(lengths) / len(batch))), 0)
        for request in batch:
            request.first_token_s = now_s
            request.prefill_padding_s = padding_s
            arrivals.finish(request, now_s)
        if len(steps) < kept_steps:
            steps.append(Steps(arrivals.replica, "forward", start_s, now_s, 1, sequences=len(batch), cache_tokens=0))
    return steps
