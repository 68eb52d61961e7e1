"""Simulate the service behind each measurement of a server under load."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from math import inf
from pathlib import Path

from neuronscope.profiler.planning.candidate import Candidate
from neuronscope.profiler.planning.deployment import SAMPLE_REQUESTS, Deployment
from neuronscope.profiler.planning.search import candidates_of
from neuronscope.profiler.planning.served_model import ServedModel, load_served_model
from neuronscope.profiler.planning.service import Service
from neuronscope.profiler.planning.sizing import Sizing
from neuronscope.profiler.planning.traffic import REQUESTS
from neuronscope.profiler.sweep.points import Grid, options_for
from neuronscope.profiler.validation.measurements import Measurement
from neuronscope.profiler.validation.predict import Prediction, blaming
from neuronscope.profiler.validation.row_imports import own_imports
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError

ServiceSetUp = tuple[str | None, Grid, Service]
"""A service's set-up is its MODEL, the options of `run`, and the load with the server's settings."""
ParseService = Callable[[str, Path], ServiceSetUp]
"""Such a function reads a row's `args` as the flags of `plan`. Its paths start from the folder."""


def _lines(rows: Sequence[Measurement]) -> list[list[Measurement]]:
    """Group the measurements that come from one line of a file."""
    groups: dict[str, list[Measurement]] = {}
    for row in rows:
        groups.setdefault(row.place, []).append(row)
    return list(groups.values())


def _chosen_deployment(candidates: list[Candidate]) -> Deployment:
    if len(candidates) != 1:
        raise InputError(f"These arguments make {len(candidates)} set-ups. Give one value for each option.")
    (candidate,) = candidates
    deployment = None
    while tried := candidate.next_deployment(inf):
        deployment = tried
    if deployment is None or not candidate.sizing.deployment.fits:
        raise InputError(str(candidate.row().reason))
    return candidate.sizing.deployment


def deployments_for(
    rows: Sequence[Measurement], parse_service: ParseService, progress: Callable[[str], None]
) -> Iterator[tuple[list[Measurement], Deployment]]:
    """Yield each line's measurements with their server. Lines of one model share its captures and its steps' costs."""
    set_ups = []
    for line in _lines(rows):
        with blaming(line[0]):
            set_ups.append((line, *parse_service(line[0].args, line[0].file.parent)))
    set_ups.sort(key=lambda set_up: set_up[1] or "")
    earlier: dict[Hashable, ServedModel] = {}
    for done, (line, name, grid, service) in enumerate(set_ups):
        progress(f"Service {done + 1} of {len(set_ups)}")
        with own_imports(name):
            with blaming(line[0]):
                candidates = []
                for shape in grid.shapes:
                    request = Request(model=name, **options_for(Request, shape))
                    model = load_served_model(request, service)
                    key = (request, service.speculation, model.max_len)
                    if model.generates and key in earlier:
                        model = dataclasses.replace(
                            model, costs=earlier[key].costs, draft_costs=earlier[key].draft_costs
                        )
                    elif model.generates:
                        earlier = {key: model}  # Only one model's graphs are kept in memory.
                    candidates += candidates_of(model, grid, shape)
                deployment = _chosen_deployment(candidates)
            yield line, deployment


def predictions_of(
    line: Sequence[Measurement], deployment: Deployment, count: int = SAMPLE_REQUESTS
) -> list[Prediction]:
    """Simulate about `count` requests. An overloaded instance's times grow with that number, so have no band."""
    traffic = deployment.service.traffic
    sizing = Sizing(deployment)
    is_overloaded = sizing.is_overloaded(1)
    # Only means are compared, and a made-up load gives those in fewer requests than `plan` takes for percentiles.
    outcome = deployment.serve(sizing.replicas(1), REQUESTS if traffic.recording else count)
    times_s: dict[str, float | None] = {
        "ttft": outcome.latencies.ttft_s.mean,
        "tpot": outcome.latencies.tpot_s.mean,
        "interval": 1 / (sizing.saturated_per_s(1) if is_overloaded else outcome.requests_per_s),
    }
    band = None if is_overloaded else deployment.error_band(outcome.shapes)
    predictions = []
    for row in line:
        time_s = times_s[row.metric]
        if time_s is None:
            raise InputError(f"These requests have too few output tokens to have a {row.metric}_ms. Leave it empty.")
        predictions.append(Prediction(row, time_s * 1e3, band, counters={}))
    return predictions


def predict_services(
    rows: Sequence[Measurement], parse_service: ParseService, progress: Callable[[str], None]
) -> list[Prediction]:
    """Simulate the service of each row, and return the predictions in the order of the rows."""
    found: dict[tuple[str, str], Prediction] = {}
    for line, deployment in deployments_for(rows, parse_service, progress):
        with blaming(line[0]):
            found |= {(item.row.place, item.row.metric): item for item in predictions_of(line, deployment)}
    return [found[row.place, row.metric] for row in rows]
