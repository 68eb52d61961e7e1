"""Capture each distinct shape once, and hand its set-ups to a pool of workers."""

from concurrent.futures import Executor, Future, wait

import msgspec
from msgspec.structs import replace

from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.profiler.running.lazy_model import pipeline_chain
from neuronscope.profiler.sweep.points import Grid, Setting, core_kind_of, given_options, options_for
from neuronscope.profiler.sweep.pool import Progress, result_of, stop_signals_blocked, workers
from neuronscope.profiler.sweep.rows import Sweep, SweepRow, ranked
from neuronscope.profiler.sweep.worker import evaluate, evaluate_chain
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.ir.chain import Chain
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.notes import encode_note
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.settings.options import Options


class _Search:
    """The state of a sweep, which outlasts an interruption."""

    def __init__(self, model: str | None, grid: Grid, progress: Progress) -> None:
        self._model = model
        self._grid = grid
        self._progress = progress
        self.name = model or "demo"
        self.refused: list[SweepRow] = []
        """These rows have a shape that could not be captured."""
        self.futures: list[Future[SweepRow]] = []

    def run(self, pool: Executor) -> None:
        loader = GraphLoader()
        shapes = self._grid.shapes
        failures = []
        for number, shape in enumerate(shapes):
            expected_total = self._started() * len(shapes) // max(number, 1)
            self._progress(f"Capturing shape {number + 1} of {len(shapes)}", self._done(), expected_total)
            try:
                request = Request(model=self._model, **options_for(Request, shape))
                chain = pipeline_chain(request)
                if chain is None:
                    graph, stored = loader.load(request, shape.get("microbatches", 1))
            except NeuronscopeError as error:
                failures.append(error)
                for setting in self._grid.settings(shape, None, Options()):
                    self.refused.append(replace(_blank_row(setting), reason=str(error)))
            else:
                if chain is None:
                    self._submit(pool, shape, graph, stored)
                else:
                    self._submit_chain(pool, shape, chain)
        if len(failures) == len(shapes):
            raise failures[0]
        while wait(self.futures, timeout=0.2).not_done:
            self._progress("Compiling and emulating", self._done(), self._started())

    def _submit(self, pool: Executor, shape: Setting, graph: Graph, stored: Options) -> None:
        self.name = graph.name
        encoded_graph = msgspec.msgpack.encode(graph, enc_hook=encode_note)
        for setting in self._grid.settings(shape, graph, stored):
            options = parse_options(options_for(Options, setting), stored)
            with stop_signals_blocked():  # A local pool starts its workers on demand.
                self.futures.append(pool.submit(evaluate, encoded_graph, options, _blank_row(setting)))

    def _submit_chain(self, pool: Executor, shape: Setting, chain: Chain) -> None:
        self.name = chain.diffusion.model
        encoded_chain = msgspec.msgpack.encode(chain, enc_hook=encode_note)
        for setting in self._grid.settings(shape, chain.weights, Options()):
            options = parse_options(options_for(Options, setting))
            with stop_signals_blocked():
                self.futures.append(pool.submit(evaluate_chain, encoded_chain, options, _blank_row(setting)))

    def _started(self) -> int:
        return len(self.refused) + len(self.futures)

    def _done(self) -> int:
        return len(self.refused) + sum(1 for future in self.futures if future.done())


def _blank_row(setting: Setting) -> SweepRow:
    given = given_options(setting)
    return SweepRow(args=as_flags(given), core_kind=core_kind_of(setting), options=given)


def sweep(
    model: str | None, grid: Grid, max_latency_s: float | None, scheduler: str | None, progress: Progress
) -> Sweep:
    """Emulate every set-up of the grid, and rank them. On Ctrl-C, return those that are done."""
    search = _Search(model, grid, progress)
    is_complete = True
    with workers(scheduler) as pool:
        try:
            search.run(pool)
        except KeyboardInterrupt:
            is_complete = False
        rows = search.refused + [result_of(future) for future in search.futures if future.done()]
    if max_latency_s is not None:
        rows = [replace(row, meets_target=row.fits and (row.latency_s or 0) <= max_latency_s) for row in rows]
    return Sweep(name=search.name, rows=ranked(rows), max_latency_s=max_latency_s, is_complete=is_complete)
