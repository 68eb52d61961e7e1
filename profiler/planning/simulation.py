"""Share a load among replicas, and simulate each."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from neuronscope.profiler.analysis.serving import Tally
from neuronscope.profiler.planning.arrivals import Arrivals, Sink
from neuronscope.profiler.planning.batcher import run_batches
from neuronscope.profiler.planning.history import REQUEST_FIELDS, History, Steps
from neuronscope.profiler.planning.load import Load
from neuronscope.profiler.planning.replica import Replica
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.step_times import StepTimes
from neuronscope.profiler.planning.traffic import Share


def tally(share: Share, server: Server, times: StepTimes) -> Tally:
    """Serve requests that all fit the server, and sum them up as they end. The memory does not grow with them."""
    found = Tally()

    def count(requests: np.ndarray) -> None:
        positions = requests["position"]
        found.add(requests[(positions >= share.counted.start) & (positions < share.counted.stop)])

    for number, load in enumerate(islice(_shares(share.load, share.replicas), share.simulated)):
        _run_replica(number, load, server, times, count)
    return found


def simulate(
    load: Load,
    server: Server,
    times: StepTimes,
    replicas: int = 1,
    *,
    unpadded: StepTimes | None = None,
    kept_steps: int = 0,
) -> History:
    """Serve a load, and keep a record of each request.

    With `unpadded` times, the history says how much time went to padding. It keeps about `kept_steps` runs of steps.
    """
    longest = min(server.max_len, server.cache_tokens or server.max_len)
    accepted = load.select(np.flatnonzero(load.prompt_tokens + load.output_tokens <= longest))

    blocks = [np.zeros(0, REQUEST_FIELDS)]
    steps = []
    for number, share in enumerate(_shares(accepted, replicas)):
        steps += _run_replica(number, share, server, times, blocks.append, unpadded, kept_steps // replicas)
    requests = np.concatenate(blocks)
    order = np.lexsort((requests["replica"], requests["position"], requests["arrival_s"]))
    return History(requests=requests[order], refused=len(load) - len(accepted), steps=steps)


def _run_replica(
    number: int,
    load: Load,
    server: Server,
    times: StepTimes,
    sink: Sink,
    unpadded: StepTimes | None = None,
    kept_steps: int = 0,
) -> list[Steps]:
    """A model that does not generate has a load with no output tokens."""
    arrivals = Arrivals(load, number, sink)
    if load.output_tokens.max(initial=0):
        steps = Replica(load, arrivals, server, times, unpadded, kept_steps).run()
    else:
        steps = run_batches(arrivals, server, times, unpadded, kept_steps)
    arrivals.flush()
    return steps


def _shares(load: Load, replicas: int) -> Iterator[Load]:
    """Deal the requests to the replicas in turn, as a round-robin balancer does. Each user stays with one replica."""
    if load.users is None:
        for number in range(min(replicas, len(load))):
            yield load.select(slice(number, None, replicas))
        return
    positions = np.arange(len(load))
    replica_of_request = positions % load.users % replicas
    for number in range(min(replicas, load.users)):
        users = len(range(number, load.users, replicas))
        yield load.select(positions[replica_of_request == number], users)
