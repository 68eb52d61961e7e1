"""Split a recording at its `ProfilerStep` scopes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from neuronscope.traces.notes import Note
from neuronscope.traces.recordings import Step
from neuronscope.traces.units import NS_PER_S, format_seconds, format_share, plural

_NOTABLE_SHARE = 0.1


class Mark(NamedTuple):
    """A step's scope on the host."""

    name: str
    start_us: float
    duration_us: float


def steps_of(marks: Sequence[Mark], issued_us: np.ndarray, ops: pa.Table) -> tuple[Step, ...]:
    """Give each step the rows that the host issued during it. The device may run them well after it has ended."""
    order = np.argsort(issued_us, kind="stable")
    issued_us = issued_us[order]
    times_ns, starts_ns, durations_ns = (ops[name].to_numpy()[order] for name in ("time_ns", "start_ns", "duration_ns"))
    steps = []
    for mark in marks:
        own = slice(*np.searchsorted(issued_us, (mark.start_us, mark.start_us + mark.duration_us)))
        has_rows = own.start < own.stop
        step = Step(
            name=mark.name,
            duration_ns=round(mark.duration_us * 1000),
            busy_ns=int(times_ns[own].sum()),
            start_ns=int(starts_ns[own].min()) if has_rows else 0,
            end_ns=int((starts_ns[own] + durations_ns[own]).max()) if has_rows else 0,
        )
        steps.append(step)
    return tuple(steps)


def step_notes(steps: Sequence[Step], ops: pa.Table) -> Iterator[Note]:
    """Say where the steps do not account for the recording."""
    full = [step for step in steps if not step.is_empty]
    if len(full) < len(steps):
        empty = plural(len(steps) - len(full), "step")
        yield Note(f"The file marks {empty} without any work, which the typical step and the spread leave out.")
    if not full:
        return
    all_ns = int(ops["time_ns"].to_numpy().sum())
    busy_ns = sum(step.busy_ns for step in full)
    if all_ns - busy_ns > _NOTABLE_SHARE * all_ns:
        yield Note.warning(f"{format_share(1 - busy_ns / all_ns)} of the work lies outside every step.")
    steps_ns = sum(step.duration_ns for step in full)
    if busy_ns > (1 + _NOTABLE_SHARE) * steps_ns:
        yield Note.warning(
            f"the steps take {format_seconds(steps_ns / NS_PER_S)} on the host, but the work that they launch takes "
            f"{format_seconds(busy_ns / NS_PER_S)}, so the steps look too short. Synchronize the device before step()."
        )
