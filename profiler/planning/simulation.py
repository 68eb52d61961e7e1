"""Share a load among replicas, and simulate each."""

from collections.abc import Iterator

import numpy as np

from neuronscope.profiler.planning.batcher import run_batches
from neuronscope.profiler.planning.history import REQUEST_FIELDS, History
from neuronscope.profiler.planning.load import Load
from neuronscope.profiler.planning.replica import Replica
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.step_times import StepTimes


def simulate(
    load: Load,
    server: Server,
    times: StepTimes,
    replicas: int = 1,
    *,
    unpadded: StepTimes | None = None,
    kept_steps: int = 0,
) -> History:
    """Serve a load. A model that does not generate has a load with no output tokens.

    With `unpadded` times, the history says how much time went to padding. It keeps about `kept_steps` runs of steps.
    """
    longest = min(server.max_len, server.cache_tokens or server.max_len)
    accepted = load.select(np.flatnonzero(load.prompt_tokens + load.output_tokens <= longest))
    generates = bool(load.output_tokens.any())

    histories = []
    for number, share in enumerate(_shares(accepted, replicas)):
        arguments = (number, share, server, times, unpadded, kept_steps // replicas)
        histories.append(Replica(*arguments).run() if generates else run_batches(*arguments))
    requests = np.concatenate([np.zeros(0, REQUEST_FIELDS), *(history.requests for history in histories)])
    return History(
        requests=requests[np.argsort(requests["arrival_s"], kind="stable")],
        refused=len(load) - len(accepted),
        steps=[steps for history in histories for steps in history.steps],
    )


def _shares(load: Load, replicas: int) -> Iterator[Load]:
    """Deal the requests to the replicas in turn, as a round-robin balancer does. Each user stays with one replica."""
    positions = np.arange(len(load))
    if load.users is None:
        for number in range(min(replicas, len(load))):
            yield load.select(positions[number::replicas])
        return
    replica_of_request = positions % load.users % replicas
    for number in range(min(replicas, load.users)):
        users = len(range(number, load.users, replicas))
        yield load.select(positions[replica_of_request == number], users)
