"""The order in which each stage runs its passes over the batches, as tasks."""

from collections.abc import Sequence
from typing import NamedTuple

from neuronscope.runtime.emulator.tasks import Task

FORWARD, BACKWARD, UPDATE = range(3)
"""These number a stage's passes. Inference has only the first."""


class Run(NamedTuple):
    """The name of a task: one run of one of a stage's passes."""

    stage: int
    which_pass: int
    batch: int


def forward_only(durations_ns: Sequence[Sequence[int]], batches: int) -> list[list[Task[Run]]]:
    """Return each stage's queue for inference. `durations_ns` has the time of each pass of each stage."""
    return [[_forward(durations_ns, stage, batch) for batch in range(batches)] for stage in range(len(durations_ns))]


def one_forward_one_backward(durations_ns: Sequence[Sequence[int]], batches: int) -> list[list[Task[Run]]]:
    """Return each stage's queue for a training step (Narayanan et al., 2021, section 2.2.1).

    A stage runs one forward pass ahead for each stage after it, and then alternates. With one stage, that is plain
    gradient accumulation. The updates wait for every stage, as the norm by which they clip is that of all gradients.
    """
    stages = len(durations_ns)
    last_backwards = tuple(Run(stage, BACKWARD, batches - 1) for stage in range(stages))
    queues = []
    for stage in range(stages):
        ahead = min(stages - 1 - stage, batches)
        queue = [_forward(durations_ns, stage, batch) for batch in range(ahead)]
        for batch in range(batches):
            if batch + ahead < batches:
                queue.append(_forward(durations_ns, stage, batch + ahead))
            after = (Run(stage + 1, BACKWARD, batch),) if stage + 1 < stages else ()
            queue.append(Task(Run(stage, BACKWARD, batch), durations_ns[stage][BACKWARD], after))
        queue.append(Task(Run(stage, UPDATE, 0), durations_ns[stage][UPDATE], last_backwards))
        queues.append(queue)
    return queues


def _forward(durations_ns: Sequence[Sequence[int]], stage: int, batch: int) -> Task[Run]:
    after = (Run(stage - 1, FORWARD, batch),) if stage else ()
    return Task(Run(stage, FORWARD, batch), durations_ns[stage][FORWARD], after)
