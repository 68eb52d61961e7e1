"""Calibrate what sets a training step apart from inference, on top of the NeuronCores' own constants."""

from operator import attrgetter
from statistics import median

from calibration.accuracy_doc import bands_table, constants_table, markdown_table, short_arguments
from calibration.bands import Unseen, evidence_from
from calibration.cases import Case, Values, as_tables, load_cases
from calibration.fit import Fit, Unknown
from calibration.neuron import refit_without_each
from calibration.outcome import Outcome
from neuronscope.profiler.validation.measurements import TRAINING_ROWS
from neuronscope.runtime.hardware.catalog import read_data

UNKNOWNS = [
    Unknown("training", "training_efficiency", start=0.8, limit=1),
    Unknown("training", "exposed_collective_share", start=0.6, limit=1),
]


def calibrate_training() -> Outcome:
    cases = load_cases([TRAINING_ROWS])
    tables = read_data("calibrated.toml")["constants"]
    inherited = {
        (table, name): value for table in tables.keys() - {"training"} for name, value in tables[table].items()
    }
    fit = Fit(UNKNOWNS, cases, inherited)

    def errors_with(values: list[Values]) -> list[float]:
        return [case.time_ratio(own) - 1 for case, own in zip(cases, values, strict=True)]

    columns = {
        "Without the two constants": errors_with([inherited] * len(cases)),
        "Architecture left out": errors_with(refit_without_each(fit, cases, attrgetter("architecture"))),
        "Model left out": errors_with(refit_without_each(fit, cases, attrgetter("model"))),
        "All rows fitted": errors_with([fit.values] * len(cases)),
    }
    unseen = zip(cases, columns["Architecture left out"], strict=True)
    evidence = evidence_from([Unseen(case.architecture, error, case.shares(fit.values)) for case, error in unseen])
    constants = {"training": as_tables(fit.values)["training"]}
    page_tables = {
        "training": _errors_table(cases, fit.values, columns),
        "training_bands": bands_table(evidence, left_out="architecture"),
        "training_constants": constants_table(constants),
    }
    return Outcome(constants, {"v2_training": evidence}, page_tables)


def _errors_table(cases: list[Case], values: Values, columns: dict[str, list[float]]) -> str:
    rows = []
    for index, case in enumerate(cases):
        options = case.program.options
        model = short_arguments(case.predict(values))[0]
        layout = f"{options.nodes}: {options.tp} × {options.pp} × {options.dp}"
        errors = [f"{own[index]:+.0%}" for own in columns.values()]
        rows.append((model, layout, options.recompute or "", f"{case.row.measured_ms / 1000:.3g}", *errors))
    rows.append(("**Median**", "", "", "", *(f"**{median(map(abs, own)):.1%}**" for own in columns.values())))
    return markdown_table(["Model", "Nodes: tp × pp × dp", "Recomputed", "Measured (s)", *columns], rows)
