"""`sweep --global-batch`: search the layouts of a training step, for each combination of the other options."""

from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from neuronscope.profiler.analysis.training import check_counts_tokens
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.profiler.sweep.layout_search import LayoutSearch, Outcome
from neuronscope.profiler.sweep.layouts import SEARCHED_OPTIONS, Layout, LayoutSpace
from neuronscope.profiler.sweep.points import Grid, Setting, blank_row, distinct_values, options_for
from neuronscope.profiler.sweep.pool import Progress, result_of, stop_signals_blocked
from neuronscope.profiler.sweep.rows import SweepRow
from neuronscope.profiler.sweep.worker import evaluate_layout
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.hardware.degrees import check_network
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import hardware_for, parse_options
from neuronscope.traces.errors import InputError, NeuronscopeError
from neuronscope.traces.notes import encode_note
from neuronscope.traces.settings.options import MAX_GRAD_ACCUM, Options
from neuronscope.traces.units import describe_nodes

MAX_GLOBAL_BATCH = 2**24
MAX_SEARCHES = 64


class _Searching(NamedTuple):
    base: Setting
    """These options are the same in all the search's layouts."""
    search: LayoutSearch


class LayoutSweep:
    """The state of the searches, which outlasts an interruption."""

    def __init__(
        self, model: str | None, lists: Mapping[str, Sequence[Any]], global_batch: int, training_tokens: int | None
    ) -> None:
        if not 0 < global_batch <= MAX_GLOBAL_BATCH:
            raise InputError(f"--global-batch takes the samples in one step, from 1 to {MAX_GLOBAL_BATCH:,}.")
        self.name = model or "demo"
        self._model = model
        self.global_batch = global_batch
        self.training_tokens = training_tokens
        self._given = {name: distinct_values(name, lists[name]) for name in SEARCHED_OPTIONS if name in lists}
        grid = Grid({name: values for name, values in lists.items() if name not in SEARCHED_OPTIONS})
        self._bases = [
            {name: value for name, value in setting.items() if name != "dp"}
            for shape in grid.shapes
            for setting in grid.settings(shape, None, Options())
        ]
        if len(self._bases) > MAX_SEARCHES:
            raise InputError(
                f"These lists make {len(self._bases):,} searches for a layout, and the limit is {MAX_SEARCHES}. "
                "Shorten them."
            )
        self._loader = GraphLoader()
        self._encoded = cache(lambda request: msgspec.msgpack.encode(self._graph(request), enc_hook=encode_note))
        self._rows: list[SweepRow] = []
        self._running: dict[Future[tuple[SweepRow, Outcome]], tuple[_Searching, Layout]] = {}

    def rows(self) -> list[SweepRow]:
        return self._rows

    def run(self, pool: Executor, progress: Progress) -> None:
        failures = []
        for base in self._bases:
            progress("Capturing the model", len(self._rows), 0)
            try:
                self._advance(pool, _Searching(base, self._search_of(base)))
            except NeuronscopeError as error:
                failures.append(error)
                self._rows.append(replace(blank_row(base), reason=str(error)))
        if len(failures) == len(self._bases):
            raise failures[0]
        while self._running:
            progress("Searching the layouts", len(self._rows), len(self._rows) + len(self._running))
            for future in wait(self._running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                searching, layout = self._running.pop(future)
                row, outcome = result_of(future)
                self._rows.append(row)
                searching.search.record(layout, outcome)
                # A search goes on only once all its layouts are back, so its path does not depend on their order.
                if all(other is not searching for other, _ in self._running.values()):
                    self._advance(pool, searching)

    def _request(self, setting: Setting) -> Request:
        return Request(model=self._model, **options_for(Request, setting))

    def _graph(self, request: Request) -> Graph:
        return self._loader.load(request, 1)[0]

    def _search_of(self, base: Setting) -> LayoutSearch:
        options = parse_options(options_for(Options, base))
        device = hardware_for(options)
        check_network(device, replace(options, dp=device.cores))
        graph = self._graph(self._request(base))
        self.name = graph.name
        if graph.workload.phase != "train":
            raise InputError("--global-batch searches the layouts of a training step. Add --phase train.")
        check_counts_tokens(graph.name, graph.workload, self.training_tokens)
        given = self._given
        if not self._loader.takes_batch(self._request(base)):
            given = given | {"batch": [graph.workload.batch]}
        space = LayoutSpace(device, options.ep, self.global_batch, given)
        if not space.tp_degrees:
            limits = ", with the values that were given" if given else ""
            raise InputError(
                f"No layout of the {device.cores:,} cores of {describe_nodes(device.name, device.nodes)} has a global "
                f"batch of {self.global_batch:,}{limits}. --tp × --ep × --pp × --dp must be the cores, and --dp × "
                f"--batch × --grad-accum (at most {MAX_GRAD_ACCUM:,}) the global batch."
            )
        return LayoutSearch(space, graph, options, device.memory_bytes)

    def _advance(self, pool: Executor, searching: _Searching) -> None:
        """Start the search's next layouts. One whose batch cannot be captured is refused at once."""
        search = searching.search
        while layouts := search.next_layouts():
            if sum(self._start(pool, searching, layout) for layout in layouts):
                return

    def _start(self, pool: Executor, searching: _Searching, layout: Layout) -> bool:
        setting = searching.base | searching.search.space.setting(layout)
        if not self._loader.takes_batch(self._request(searching.base)):
            del setting["batch"]
        row = blank_row(setting)
        try:
            graph = self._encoded(self._request(setting))
        except NeuronscopeError as error:
            self._rows.append(replace(row, reason=str(error)))
            searching.search.record(layout, Outcome(None))
            return False
        options = parse_options(options_for(Options, setting))
        with stop_signals_blocked():  # A local pool starts its workers on demand.
            future = pool.submit(evaluate_layout, graph, options, row, self.training_tokens)
        self._running[future] = searching, layout
        return True
