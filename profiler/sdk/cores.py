"""Choose the cores of a traced module. They are numbered from 0 among those that the process may use."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from neuronscope.traces.errors import InputError
from neuronscope.traces.units import plural

ANY = -1
"""As a first core, this is the next in turn. As a count, it is one core."""
ALL = 0
"""As a count, this is every core from the first on."""


class Spread(NamedTuple):
    """How a `DataParallel` divides the calls that it makes."""

    device_ids: Sequence[int] | None
    dim: int
    is_batch_dynamic: bool


class _ThisThread(threading.local):
    cores: tuple[int, int] | None = None
    """Modules that are loaded now go to this first core and this number of cores."""
    spread: Spread | None = None


this_thread = _ThisThread()


@contextmanager
def loading_on(first: int, count: int) -> Iterator[None]:
    earlier, this_thread.cores = this_thread.cores, (first, count)
    try:
        yield
    finally:
        this_thread.cores = earlier


@contextmanager
def spreading(spread: Spread) -> Iterator[None]:
    earlier, this_thread.spread = this_thread.spread, spread
    try:
        yield
    finally:
        this_thread.spread = earlier


def checked_range(start_nc: int, nc_count: int) -> tuple[int, int]:
    is_whole = isinstance(start_nc, int) and isinstance(nc_count, int)
    if not is_whole or start_nc < ANY or nc_count < ANY or nc_count == 0:
        raise InputError(
            f"start_nc={start_nc!r} and nc_count={nc_count!r} name no cores. Give a first core from 0 and a count "
            "from 1, or -1 to leave either open."
        )
    return start_nc, nc_count


def cores_in_range(first: int, count: int, available: int, turns: Iterator[int]) -> tuple[int, ...]:
    if count == ALL:
        return tuple(range(available))
    count = max(count, 1)
    if first == ANY:
        first = next(turns) % max(available // count, 1) * count
    return tuple(range(first, first + min(count, available + 1)))


def check_cores(cores: Sequence[int], available: int, instance: str) -> None:
    if max(cores) >= available:
        raise InputError(
            f"The script asks for core {max(cores)}, and its process has room for the model on "
            f"{plural(available, 'core')} of {instance}, numbered from 0. Give `inspect` a larger --instance, or "
            "check NEURON_RT_VISIBLE_CORES and NEURON_RT_NUM_CORES."
        )
