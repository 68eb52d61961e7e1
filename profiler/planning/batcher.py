"""Simulate one replica of a model that answers in one call, such as an embedder."""

from math import inf

from neuronscope.profiler.planning.arrivals import Arrivals
from neuronscope.profiler.planning.history import History, Steps
from neuronscope.profiler.planning.load import Load
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.step_times import StepTimes


def run_batches(
    number: int, load: Load, server: Server, times: StepTimes, unpadded: StepTimes | None, kept_steps: int
) -> History:
    """Whenever the replica is free, run all the requests that wait, up to a batch, padded to the longest of them."""
    arrivals = Arrivals(load, number)
    records = arrivals.records
    steps: list[Steps] = []
    now_s = 0.0
    while arrivals.next_s < inf:
        start_s = max(now_s, arrivals.next_s)
        first = arrivals.next
        while arrivals.next_s <= start_s and arrivals.next - first < server.max_batch:
            arrivals.take(start_s)
        batch = slice(first, arrivals.next)
        lengths = load.prompt_tokens[batch]

        step_s = times.forward_s(len(lengths), int(lengths.max()))
        now_s = start_s + step_s
        records["first_token_s"][batch] = now_s
        if unpadded:
            records["prefill_padding_s"][batch] = max(
                step_s - unpadded.forward_s(len(lengths), round(lengths.mean())), 0
            )
        for position in range(first, arrivals.next):
            arrivals.finish(position, now_s)
        if len(steps) < kept_steps:
            steps.append(Steps(number, "forward", start_s, now_s, repeats=1, sequences=len(lengths), cache_tokens=0))
    return History(records, steps=steps)
