"""Try each set-up on a service's load, and rank them."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import inf

from neuronscope.profiler.analysis.plan import PlanRow, ServicePlan, rank_of
from neuronscope.profiler.planning.advice import Adviser
from neuronscope.profiler.planning.candidate import Candidate, Market
from neuronscope.profiler.planning.deployment import Deployment
from neuronscope.profiler.planning.detail import detail_of
from neuronscope.profiler.planning.served_model import ServedModel, load_served_model
from neuronscope.profiler.planning.service import Service
from neuronscope.profiler.running.step_costs import RefusedError
from neuronscope.profiler.sweep.points import Grid, Setting, options_for
from neuronscope.profiler.sweep.pool import Progress, workers
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.notes import Note

TOGETHER = 8
"""This many set-ups advance together, so that the workers have enough to do. Fewer are worked out in this process."""


@contextmanager
def _refusing(candidate: Candidate) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        candidate.refuse(str(error))


def _choose_batches(candidates: list[Candidate], usd_to_beat: dict[Market, float]) -> None:
    """Try the powers of two, and then the limits between them for the set-ups that come near the cheapest."""
    _try_batches(candidates, usd_to_beat, is_fine=False)
    likely_usd = dict(usd_to_beat)
    for candidate in candidates:
        with _refusing(candidate):
            likely_usd[candidate.market] = min(likely_usd.get(candidate.market, inf), candidate.likely_usd_per_hour)
    _try_batches(candidates, likely_usd, is_fine=True)


def _try_batches(candidates: list[Candidate], usd_to_beat: dict[Market, float], *, is_fine: bool) -> None:
    """Try batch limits in rounds. Each round first hands the workers all the steps that it can foresee."""
    while True:
        started: list[tuple[Candidate, Deployment]] = []
        for candidate in candidates:
            with _refusing(candidate):
                deployment = candidate.next_deployment(usd_to_beat.get(candidate.market, inf), is_fine=is_fine)
                if deployment:
                    deployment.foresee({deployment.largest_shape})
                    started.append((candidate, deployment))
        if not started:
            return
        for candidate, deployment in started:
            with _refusing(candidate):
                if candidate.model.costs.pool and deployment.fits:
                    deployment.foresee(deployment.likely_shapes())


def _row_of(candidate: Candidate) -> PlanRow:
    with _refusing(candidate):
        return candidate.row()
    return candidate.row()


def evaluate(model: ServedModel, setting: Setting, max_batch: int | None) -> PlanRow:
    """Return the row of one set-up. To try another service on the same steps, replace `model.service`."""
    candidate = Candidate(model, setting, max_batch)
    _choose_batches([candidate], {})
    return _row_of(candidate)


def candidates_of(model: ServedModel, grid: Grid, shape: Setting) -> list[Candidate]:
    graphs = model.costs.graphs
    example = graphs.graph(Deployment(model, graphs.stored_options, 1).largest_shape)
    return [
        Candidate(model, setting, max_batch)
        for setting in grid.settings(shape, example, graphs.stored_options)
        for max_batch in model.service.max_batches or [None]
    ]


def _rows(candidates: list[Candidate], optional: set[str], progress: Progress) -> Iterator[tuple[PlanRow, Candidate]]:
    """Yield the rows from the cheapest instance on, since a cheap answer saves work on the dearer ones.

    An `optional` instance is left out if a single one costs more than a whole plan in its market, or has no price.
    """
    candidates = sorted(candidates, key=lambda candidate: candidate.usd_per_hour)
    usd_to_beat: dict[Market, float] = {}
    started: set[str] = set()
    for first in range(0, len(candidates), TOGETHER):
        progress("Emulating steps and simulating requests", first, len(candidates))
        group = [
            candidate
            for candidate in candidates[first : first + TOGETHER]
            if candidate.instance not in optional - started
            or candidate.usd_per_hour <= usd_to_beat.get(candidate.market, inf)
        ]
        started |= {candidate.instance for candidate in group}
        _choose_batches(group, usd_to_beat)
        for done, candidate in enumerate(group, first):
            progress("Emulating steps and simulating requests", done, len(candidates))
            row = _row_of(candidate)
            if row.meets_target and row.is_deployable and row.usd_per_hour is not None:
                usd_to_beat[candidate.market] = min(usd_to_beat.get(candidate.market, inf), row.usd_per_hour)
            yield row, candidate


def _use_pool(models: list[ServedModel], pool: Executor | None) -> None:
    for model in models:
        for costs in filter(None, (model.costs, model.draft_costs)):
            costs.pool = pool


def plan(
    model: str | None,
    grid: Grid,
    service: Service,
    progress: Progress,
    *,
    scheduler: str | None = None,
    in_process: bool = False,
    wants_detail: bool = False,
    advice: bool = False,
) -> ServicePlan:
    """Size every set-up of the grid for a service, and rank them. On Ctrl-C, return those that are done."""
    progress(f"Reading {model or 'the demo model'}", 0, 0)
    models = [load_served_model(Request(model=model, **options_for(Request, shape)), service) for shape in grid.shapes]
    candidates = [
        candidate
        for served, shape in zip(models, grid.shapes, strict=True)
        for candidate in candidates_of(served, grid, shape)
    ]
    found: list[tuple[PlanRow, Candidate]] = []
    detail = None
    is_complete = True
    with ExitStack() as stack:
        if scheduler or (len(candidates) > TOGETHER and not in_process):
            _use_pool(models, stack.enter_context(workers(scheduler)))
        try:
            for entry in _rows(candidates, grid.group_members, progress):
                found.append(entry)
            best_row, best = min(found, key=lambda entry: rank_of(entry[0]))
            if best_row.fits and (wants_detail or advice):
                progress("Looking closer at the best", len(found), len(found))
                adviser = Adviser(best, sorted((row for row, _ in found), key=rank_of))
                detail = detail_of(best.sizing, is_shown=wants_detail)
                if advice:
                    progress("Trying changes", len(found), len(found))
                    detail = replace(detail, findings=adviser.findings(detail))
        except KeyboardInterrupt:
            is_complete = False
    rows = sorted((row for row, _ in found), key=rank_of)
    tried = {row.options["instance"] for row in rows}
    untried = [candidate for candidate in candidates if candidate.instance not in tried]
    served = models[0]
    traffic = served.service.traffic
    return ServicePlan(
        name=served.costs.graphs.name,
        load=traffic.describe(),
        offered_rate_per_s=traffic.accepted_rate_per_s,
        generates=served.generates,
        targets=service.targets,
        rows=rows,
        detail=detail,
        notes=served.notes + _notes_on_set_ups(service, rows, untried if is_complete else []),
        is_complete=is_complete,
    )


def _notes_on_set_ups(service: Service, rows: list[PlanRow], untried: list[Candidate]) -> tuple[Note, ...]:
    notes = []
    dearer = dict.fromkeys(candidate.instance for candidate in untried if candidate.usd_per_hour < inf)
    if dearer:
        notes.append(Note(f"Not tried, since one instance costs more than a whole plan above: {', '.join(dearer)}."))
    unpriced = list(dict.fromkeys(candidate.instance for candidate in untried if candidate.usd_per_hour == inf))
    if unpriced:
        notes.append(Note(f"Not tried, for lack of a price: {', '.join(unpriced)}. Add --price {unpriced[0]}=USD."))
    if service.buckets is not None and any(row.core_kind != "neuron" for row in rows):
        notes.append(Note("--buckets applies only to Neuron. Other devices run each length as it is."))
    if any(row.fits and row.options.get("pp", 1) > 1 for row in rows):
        notes.append(Note("A pipeline is simulated with one step in it at a time, so its stages never overlap."))
    return tuple(notes)
