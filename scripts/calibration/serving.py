"""Calibrate the time that a server spends on its host. It builds on the other kinds' constants, as they are stored."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

from calibration.accuracy_doc import constants_table, markdown_table
from calibration.cases import Values, as_tables
from calibration.fit import Fit, Unknown
from calibration.outcome import Outcome
from neuronscope.profiler.planning.deployment import Deployment
from neuronscope.profiler.planning.overhead import Overhead
from neuronscope.profiler.validation.measurements import SERVING_ROWS, Measurement, read_measurements
from neuronscope.profiler.validation.serving import deployments_for, predictions_of
from neuronscope.runtime.hardware.device import Device
from neuronscope.viewer.cli.row_arguments import parse_service_arguments

FITTED = [
    Unknown("serving", "step_us", start=5000, limit=50_000),
    Unknown("serving", "host_logit_ns", start=5, limit=100),
]
REQUESTS = 200
"""Each row is simulated dozens of times, and its means settle within this many requests."""


class ServingCase(NamedTuple):
    """One measured figure of a service."""

    row: Measurement
    device: Device
    is_fitted: bool
    time_ratios: Callable[[Overhead], dict[str, float]]
    """This gives predicted over measured time for each metric of the row's line."""

    @property
    def model(self) -> str:
        return self.row.args.split()[0]

    def time_ratio(self, values: Values) -> float:
        return self.time_ratios(Overhead(**as_tables(values)["serving"]))[self.row.metric]


def _cases_of(line: list[Measurement], deployment: Deployment) -> list[ServingCase]:
    @cache
    def time_ratios(overhead: Overhead) -> dict[str, float]:
        service = dataclasses.replace(deployment.service, overhead=overhead)
        model = dataclasses.replace(deployment.model, service=service)
        tried = Deployment(model, deployment.options, deployment.max_batch)
        return {item.row.metric: 1 + item.error for item in predictions_of(line, tried, REQUESTS)}

    # The errors of experts and of chunks lie in their programs, so they would pass for the server's own time.
    is_fitted = not (line[0].family.startswith("experts") or deployment.warnings)
    return [ServingCase(row, deployment.device, is_fitted, time_ratios) for row in line]


def _errors_left_out(fit: Fit, cases: Sequence[ServingCase], group_of: Callable[[ServingCase], str]) -> list[float]:
    """Return each case's error under a fit that never saw its group."""
    without = {
        group: fit.without(lambda case, group=group: group_of(case) == group) for group in set(map(group_of, cases))
    }
    return [case.time_ratio(without[group_of(case)]) - 1 for case in cases]


def _errors_table(fit: Fit, cases: Sequence[ServingCase]) -> str:
    by_instance = _errors_left_out(fit, cases, lambda case: case.device.name)
    by_model = _errors_left_out(fit, cases, lambda case: case.model)
    fitted = [case.time_ratio(fit.values) - 1 for case in cases]
    rows = []
    for family in sorted({case.row.family for case in cases}, reverse=True):
        indices = [index for index, case in enumerate(cases) if case.row.family == family]
        medians = [median(abs(errors[index]) for index in indices) for errors in (by_instance, by_model, fitted)]
        least, most = (extreme(fitted[index] for index in indices) for extreme in (min, max))
        rows.append((family, len(indices), *(f"{error:.1%}" for error in medians), f"{least:+.0%} to {most:+.0%}"))
    header = ["Family", "Rows", "Instance left out", "Model left out", "All rows fitted", "Its range"]
    return markdown_table(header, rows)


def calibrate_serving() -> Outcome:
    rows = read_measurements(SERVING_ROWS)
    lines = deployments_for(rows, parse_service_arguments, lambda step: print(step, end="\r", flush=True))
    cases = [case for line, deployment in lines for case in _cases_of(line, deployment)]
    fit = Fit(FITTED, [case for case in cases if case.is_fitted], {})
    constants = as_tables(fit.values)
    page_tables = {"serving_errors": _errors_table(fit, cases), "serving_constants": constants_table(constants)}
    return Outcome(constants, {}, page_tables)
