"""The workers that compile and emulate: this machine's processes, or those of a Dask cluster."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from neuronscope.profiler.sweep.worker import start_worker
from neuronscope.traces.errors import InputError, describe

MAX_WORKERS = 16
CONNECT_TIMEOUT_S = 5

_Result = TypeVar("_Result")

Progress = Callable[[str, int, int], None]
"""Such a function is told the current step, how many set-ups are done, and how many there are in all."""


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes that start meanwhile never see a signal to the whole group. It is for the parent, which ends them."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextmanager
def _local_workers() -> Iterator[Executor]:
    other_children = set(multiprocessing.active_children())
    with stop_signals_blocked():  # Making a pool starts Python's resource tracker.
        pool = ProcessPoolExecutor(
            max_workers=min(os.cpu_count() or 1, MAX_WORKERS),
            mp_context=multiprocessing.get_context("spawn"),
            initializer=start_worker,
            initargs=(gc.get_threshold()[0],),
        )
    try:
        yield pool
    finally:
        # Shutting down alone would wait for the set-ups in progress, whose rows nobody will read.
        for worker in set(multiprocessing.active_children()) - other_children:
            worker.kill()
        pool.shutdown(cancel_futures=True)


@contextmanager
def _dask_workers(scheduler: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask. Install it with `pip install 'neuronscope[dask]'`.") from error
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler} ({describe(error)}). Start one with `dask scheduler`, and give "
            "its address, such as tcp://127.0.0.1:8786."
        ) from error
    with client:
        pool = client.get_executor(pure=False)
        try:
            yield pool
        finally:
            pool.shutdown(wait=False)  # This cancels the set-ups that are not done.


@contextmanager
def _own_thread() -> Iterator[Executor]:
    pool = ThreadPoolExecutor(max_workers=1)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def workers(scheduler: str | None, *, in_process: bool = False) -> AbstractContextManager[Executor]:
    """Open a pool of a Dask scheduler's workers, or else of this machine's processes.

    `in_process` starts no process, since each would run again the script that called the library.
    """
    if scheduler is not None:
        return _dask_workers(scheduler)
    return _own_thread() if in_process else _local_workers()


def result_of(future: Future[_Result]) -> _Result:
    try:
        return future.result()
    except Exception as error:
        raise InputError(
            f"A worker failed ({describe(error)}). Each needs this version of neuronscope, and about 1 GiB of memory."
        ) from error
