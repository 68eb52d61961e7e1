"""Capture each distinct shape once, and hand its set-ups to a pool of workers."""

from concurrent.futures import Executor, Future, wait
from typing import Any

import msgspec
from msgspec.structs import replace

from neuronscope.profiler.analysis.training import check_counts_tokens
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.profiler.running.lazy_model import pipeline_chain
from neuronscope.profiler.sweep.points import Grid, Setting, blank_row, options_for
from neuronscope.profiler.sweep.pool import Progress, result_of, stop_signals_blocked, workers
from neuronscope.profiler.sweep.rows import Sweep, SweepRow, ranked
from neuronscope.profiler.sweep.training import LayoutSweep
from neuronscope.profiler.sweep.worker import evaluate, evaluate_chain
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.ir.chain import Chain
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.notes import encode_note
from neuronscope.traces.settings.options import Options


class GridSweep:
    """The state of a sweep over every combination of some lists, which outlasts an interruption."""

    global_batch = None

    def __init__(self, model: str | None, grid: Grid, training_tokens: int | None) -> None:
        self._model = model
        self._grid = grid
        self.training_tokens = training_tokens
        self.name = model or "demo"
        self._refused: list[SweepRow] = []
        """These rows have a shape that could not be captured."""
        self._futures: list[Future[SweepRow]] = []

    def rows(self) -> list[SweepRow]:
        return self._refused + [result_of(future) for future in self._futures if future.done()]

    def run(self, pool: Executor, progress: Progress) -> None:
        loader = GraphLoader()
        shapes = self._grid.shapes
        failures = []
        for number, shape in enumerate(shapes):
            expected_total = self._started() * len(shapes) // max(number, 1)
            progress(f"Capturing shape {number + 1} of {len(shapes)}", self._done(), expected_total)
            try:
                request = Request(model=self._model, **options_for(Request, shape))
                chain = pipeline_chain(request)
                if chain is None:
                    graph, stored = loader.load(request, shape.get("microbatches", 1))
                    check_counts_tokens(graph.name, graph.workload, self.training_tokens)
            except NeuronscopeError as error:
                failures.append(error)
                for setting in self._grid.settings(shape, None, Options()):
                    self._refused.append(replace(blank_row(setting), reason=str(error)))
            else:
                if chain is None:
                    self._submit(pool, shape, graph, stored)
                else:
                    self._submit_chain(pool, shape, chain)
        if len(failures) == len(shapes):
            raise failures[0]
        while wait(self._futures, timeout=0.2).not_done:
            progress("Compiling and emulating", self._done(), self._started())

    def _submit(self, pool: Executor, shape: Setting, graph: Graph, stored: Options) -> None:
        self.name = graph.name
        encoded_graph = msgspec.msgpack.encode(graph, enc_hook=encode_note)
        for setting in self._grid.settings(shape, graph, stored):
            options = parse_options(options_for(Options, setting), stored)
            row = blank_row(setting)
            with stop_signals_blocked():  # A local pool starts its workers on demand.
                self._futures.append(pool.submit(evaluate, encoded_graph, options, row, self.training_tokens))

    def _submit_chain(self, pool: Executor, shape: Setting, chain: Chain) -> None:
        self.name = chain.diffusion.model
        encoded_chain = msgspec.msgpack.encode(chain, enc_hook=encode_note)
        for setting in self._grid.settings(shape, chain.weights, Options()):
            options = parse_options(options_for(Options, setting))
            with stop_signals_blocked():
                self._futures.append(pool.submit(evaluate_chain, encoded_chain, options, blank_row(setting)))

    def _started(self) -> int:
        return len(self._refused) + len(self._futures)

    def _done(self) -> int:
        return len(self._refused) + sum(1 for future in self._futures if future.done())


def search_of(
    model: str | None, lists: dict[str, list[Any]], global_batch: int | None, training_tokens: int | None
) -> GridSweep | LayoutSweep:
    """Return the search of every combination of the lists, or with a global batch that of training's layouts."""
    grid = Grid(lists)  # It checks the lists for either search.
    if global_batch is None:
        return GridSweep(model, grid, training_tokens)
    return LayoutSweep(model, lists, global_batch, training_tokens)


def sweep(
    search: GridSweep | LayoutSweep,
    max_latency_s: float | None,
    scheduler: str | None,
    progress: Progress,
    *,
    in_process: bool = False,
) -> Sweep:
    """Emulate the search's set-ups, and rank them. On Ctrl-C, return those that are done."""
    is_complete = True
    with workers(scheduler, in_process=in_process) as pool:
        try:
            search.run(pool, progress)
        except KeyboardInterrupt:
            is_complete = False
        rows = search.rows()
    if max_latency_s is not None:
        rows = [replace(row, meets_target=row.fits and (row.latency_s or 0) <= max_latency_s) for row in rows]
    return Sweep(
        name=search.name,
        rows=ranked(rows),
        max_latency_s=max_latency_s,
        is_complete=is_complete,
        global_batch=search.global_batch,
        training_tokens=search.training_tokens,
    )
