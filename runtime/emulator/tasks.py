"""Place tasks in time. Each resource does its own tasks one at a time, in a given order."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Task(Generic[Name]):
    name: Name
    duration_ns: int
    after: tuple[Name, ...] = ()
    """The task starts only when the tasks of these names have ended."""


def start_times_ns(queues: Sequence[Sequence[Task[Name]]], first_start_ns: int = 0) -> dict[Name, int]:
    """Start each task as early as it can. There is one queue for each resource."""
    starts_ns: dict[Name, int] = {}
    ends_ns: dict[Name, int] = {}
    done = [0] * len(queues)
    free_ns = [first_start_ns] * len(queues)
    waiting_for: dict[Name, list[int]] = defaultdict(list)
    ready = list(range(len(queues)))
    while ready:
        resource = ready.pop()
        queue = queues[resource]
        while done[resource] < len(queue):
            task = queue[done[resource]]
            unfinished = [name for name in task.after if name not in ends_ns]
            if unfinished:
                waiting_for[unfinished[0]].append(resource)
                break
            starts_ns[task.name] = max([free_ns[resource], *(ends_ns[name] for name in task.after)])
            free_ns[resource] = ends_ns[task.name] = starts_ns[task.name] + task.duration_ns
            done[resource] += 1
            ready += waiting_for.pop(task.name, ())
    if waiting_for:
        raise ValueError(f"These tasks are awaited, and can never run: {list(waiting_for)}")
    return starts_ns
