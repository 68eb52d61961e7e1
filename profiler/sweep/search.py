"""Capture each distinct shape once, and hand its set-ups to a pool of workers."""

import dataclasses
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from neuronscope.profiler.sweep.points import Grid, Setting
from neuronscope.profiler.sweep.rows import Sweep, SweepRow, ranked
from neuronscope.profiler.sweep.worker import evaluate, start_worker
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import InputError, NeuronscopeError, describe
from neuronscope.traces.notes import encode_note
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.settings.options import Options

MAX_WORKERS = 16
CONNECT_TIMEOUT_S = 5

Progress = Callable[[str, int, int], None]
"""The step, and the set-ups that are done, and in all."""


@contextmanager
def _workers(scheduler: str | None) -> Iterator[Executor]:
    if scheduler is None:
        count = min(os.cpu_count() or 1, MAX_WORKERS)
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), start_worker, gc.get_threshold()[:1])
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
        return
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
        yield client.get_executor(pure=False)


def _result(future: Future[SweepRow]) -> SweepRow:
    try:
        return future.result()
    except Exception as error:
        raise InputError(
            f"A worker failed ({describe(error)}). Each needs this version of neuronscope, and about 1 GiB of memory."
        ) from error


class _Search:
    def __init__(self, model: str | None, grid: Grid, progress: Progress) -> None:
        self._model, self._grid, self._progress = model, grid, progress
        self.name = model or "demo"
        self.refused: list[SweepRow] = []
        self.futures: list[Future[SweepRow]] = []

    def run(self, pool: Executor) -> None:
        self._progress("Loading PyTorch", 0, 0)
        from neuronscope.profiler.running.graph_loader import GraphLoader

        loader, failures, shapes = GraphLoader(), [], self._grid.shapes
        for number, shape in enumerate(shapes):
            expected = (len(self.futures) + len(self.refused)) * len(shapes) // max(number, 1)
            self._progress(f"Capturing shape {number + 1} of {len(shapes)}", self._done(), expected)
            try:
                graph, stored = loader.load(self._request(shape), shape.get("microbatches", 1))
            except NeuronscopeError as error:
                failures.append(error)
                settings = self._grid.settings(shape, None, Options())
                self.refused += [replace(_blank(setting), reason=str(error)) for setting in settings]
            else:
                self._submit(pool, shape, graph, stored)
        if len(failures) == len(shapes):
            raise failures[0]
        while wait(self.futures, 0.2).not_done:
            self._progress("Compiling and emulating", self._done(), len(self.futures) + len(self.refused))

    def _request(self, shape: Setting) -> Request:
        names = {field.name for field in dataclasses.fields(Request)}
        return Request(model=self._model, **{name: value for name, value in shape.items() if name in names})

    def _submit(self, pool: Executor, shape: Setting, graph: Graph, stored: Options) -> None:
        self.name, encoded = graph.name, msgspec.msgpack.encode(graph, enc_hook=encode_note)
        for setting in self._grid.settings(shape, graph, stored):
            options = parse_options(
                {name: setting[name] for name in setting.keys() & Options.__struct_fields__}, stored
            )
            self.futures.append(pool.submit(evaluate, encoded, options, _blank(setting)))

    def _done(self) -> int:
        return len(self.refused) + sum(future.done() for future in self.futures)


def _blank(setting: Setting) -> SweepRow:
    given = {name: value for name, value in setting.items() if value is not None}
    return SweepRow(args=as_flags(given), options=given)


def sweep(
    model: str | None, grid: Grid, max_latency_s: float | None, scheduler: str | None, progress: Progress
) -> Sweep:
    """On Ctrl-C, it gives what is done."""
    search, is_complete = _Search(model, grid, progress), True
    with _workers(scheduler) as pool:
        try:
            search.run(pool)
        except KeyboardInterrupt:
            is_complete = False
        rows = [*search.refused, *(_result(future) for future in search.futures if future.done())]
        for future in search.futures:
            future.cancel()
    if max_latency_s is not None:
        rows = [replace(row, meets_target=row.fits and (row.latency_s or 0) <= max_latency_s) for row in rows]
    return Sweep(name=search.name, rows=ranked(rows), max_latency_s=max_latency_s, is_complete=is_complete)
