"""Fit the constants that AWS does not publish to the reference measurements.

    .venv/bin/python scripts/calibrate.py

It rewrites runtime/hardware/calibrated.toml, the tables of docs/accuracy.md and its plot, in a few minutes.
"""

import gc
import multiprocessing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomlkit
from accuracy_doc import write_accuracy_doc
from msgspec.structs import replace
from scipy.optimize import least_squares

from neuronscope.profiler.validation.measurements import REFERENCE_ROWS, SINGLE_POINTS, Measurement, read_measurements
from neuronscope.profiler.validation.predict import Prediction, programs_for, time_ms
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.execution import program_work, schedule_execution
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.hardware.catalog import constants_from
from neuronscope.runtime.hardware.error_band import MIN_MODELS
from neuronscope.viewer.cli.row_arguments import parse_row_arguments

ROOT = Path(__file__).parents[1]
HEADER = "# Calibrated: written by scripts/calibrate.py. device.py says what each constant means."

Values = dict[tuple[str, str], float]
"""The fitted values are keyed by their table in calibrated.toml (a generation or a chip), and then by name."""
Bands = dict[tuple[str, str], dict[str, object]]
"""The error bands are keyed by generation and phase."""
Model = tuple[int, ...]
"""A model is identified by the sizes of its weights."""


class Unknown(NamedTuple):
    """A constant to fit, with its starting value and its upper limit."""

    table: str
    name: str
    start: float
    limit: float


# The generations are fitted in this order. Later ones inherit NeuronCore-v2's values, and refit fewer constants than
# they have rows.
FITTED = {
    "v2": [
        Unknown("v2", "launch_us", start=100, limit=2000),
        Unknown("v2", "dma_efficiency", start=0.9, limit=1),
        Unknown("v2", "engine_overlap", start=0.5, limit=1),
        Unknown("v2", "tile_stall_cycles", start=64, limit=512),
        Unknown("v2", "kernel_gap_us", start=0.6, limit=20),
        Unknown("v2", "collective_us", start=58, limit=500),
        Unknown("v2", "collective_dma_share", start=0.5, limit=1),
        Unknown("v2", "hop_us", start=5, limit=100),
        Unknown("v2", "link_efficiency", start=0.5, limit=1),
        Unknown("Inferentia2", "host_copy_gb_per_s", start=8, limit=16),
    ],
    "v1": [
        Unknown("v1", "dma_efficiency", start=0.5, limit=1),
        Unknown("v1", "launch_us", start=400, limit=2000),
    ],
    "v3": [Unknown("v3", "collective_us", start=58, limit=500)],
}
OUTLIER_SCALE = 0.08
"""Published rows of the same layers differ by about this much. Errors well past it count for less and less."""
PULL = 0.05
"""This pulls constants that the rows cannot tell apart towards their starts. Doubling one costs as 3.5% in a row."""
STEP = 0.02
"""Derivatives are taken over this share of a constant's value. The schedule is not smooth below it."""
LEAST_SCALE = 0.02
"""No constant may fall below this share of its starting value."""


@dataclass(frozen=True)
class Case:
    """A measurement, with its compiled program and the work that does not depend on the constants."""

    row: Measurement
    program: Program
    works: list[list[KernelWork]]

    @property
    def generation(self) -> str:
        return self.program.device.generation or ""

    @property
    def model(self) -> Model:
        """Models with the same layers, such as BERT and RoBERTa, are one model: either would give the other away."""
        buffers = self.program.graph.buffers
        kernels = [kernel for stage in self.program.stages for kernel in stage.kernels]
        weights = set()
        for kernel in kernels:
            for operator in kernel:
                view = operator.node.get("weight")
                if view and operator.work.model_flops:
                    weights.add(buffers[view.buffer].origin or view.buffer)
        return tuple(sorted(buffers[weight].elements for weight in weights))

    def predict(self, values: Values) -> Prediction:
        """Emulate the program with these values for the constants."""
        constants = constants_from(as_tables(values), self.generation, self.program.device.chip)
        device = replace(self.program.device, constants=constants)
        execution = schedule_execution(self.program, self.works, device)
        return Prediction(self.row, time_ms(self.program, execution, self.row.metric))


def as_tables(values: Values) -> dict[str, dict[str, float]]:
    tables: dict[str, dict[str, float]] = {}
    for (table, name), value in values.items():
        tables.setdefault(table, {})[name] = value
    return tables


def fit(generation: str, cases: Sequence[Case], inherited: Values) -> Values:
    """Fit one generation's constants, and return them together with the inherited ones.

    This is least squares on the logarithm of predicted over measured time, with a Cauchy loss. The solver sees each
    constant as a multiple of its starting value, so that all are of one size.
    """
    unknowns = FITTED[generation]
    keys = [(unknown.table, unknown.name) for unknown in unknowns]
    starts = np.array([unknown.start for unknown in unknowns], dtype=float)
    limits = np.array([unknown.limit for unknown in unknowns], dtype=float)

    def residuals(scales: np.ndarray) -> np.ndarray:
        values = inherited | dict(zip(keys, (scales * starts).tolist(), strict=True))
        log_ratios = np.log1p([case.predict(values).error for case in cases])
        return np.concatenate((log_ratios, PULL * np.log(scales)))

    best = least_squares(
        residuals,
        x0=np.ones(len(unknowns)),
        bounds=(LEAST_SCALE, limits / starts),
        diff_step=STEP,
        loss="cauchy",
        f_scale=OUTLIER_SCALE,
        ftol=1e-3,
        max_nfev=20,
    )
    rounded = [float(f"{value:.3g}") for value in best.x * starts]
    return inherited | dict(zip(keys, rounded, strict=True))


_cases: list[Case] = []  # The forked workers inherit this, so the programs are never pickled.


def cases_of(generation: str) -> list[Case]:
    return [case for case in _cases if case.generation == generation]


def predict_left_out(model: Model) -> list[Prediction]:
    """Predict the rows of a NeuronCore-v2 model, from a fit that starts afresh and never sees that model."""
    cases = cases_of("v2")
    values = fit("v2", [case for case in cases if case.model != model], {})
    return [case.predict(values) for case in cases if case.model == model]


def predict_each_left_out() -> list[Prediction]:
    models = dict.fromkeys(case.model for case in cases_of("v2"))
    with multiprocessing.get_context("fork").Pool() as pool:
        by_model = pool.map(predict_left_out, models, chunksize=1)
    return [prediction for predictions in by_model for prediction in predictions]


def error_bands(unseen: Sequence[Prediction]) -> Bands:
    """Say what was measured for each generation and phase. Where enough models were, add the error to expect."""
    errors = {prediction.row: abs(prediction.error) for prediction in unseen}
    groups: dict[tuple[str, str], list[Case]] = {}
    for case in _cases:
        groups.setdefault((case.generation, case.program.graph.workload.phase), []).append(case)

    bands: Bands = {}
    for key, cases in groups.items():
        models = len({case.model for case in cases})
        tp = [case.program.options.tp for case in cases]
        pp = [case.program.options.pp for case in cases]
        bands[key] = {"models": models, "rows": len(cases), "tp": [min(tp), max(tp)], "pp": [min(pp), max(pp)]}
        if models >= MIN_MODELS:
            band = np.percentile([errors[case.row] for case in cases], 80)
            bands[key]["band"] = round(float(band), 3)
    return bands


def as_toml(values: Values, bands: Bands) -> str:
    """Return the text of calibrated.toml."""
    by_generation: dict[str, dict[str, object]] = {}
    for (generation, phase), entry in bands.items():
        by_generation.setdefault(generation, {})[phase] = entry
    return f"{HEADER}\n\n" + tomlkit.dumps({"constants": as_tables(values), "bands": by_generation})


def load_cases(path: Path) -> list[Case]:
    rows = read_measurements(path)
    programs = dict(programs_for(rows, parse_row_arguments, lambda step: print(step, end="\r", flush=True)))
    return [Case(row, programs[index], program_work(programs[index])) for index, row in enumerate(rows)]


def main() -> None:
    gc.disable()  # Millions of graph objects stay alive throughout.
    _cases.extend(load_cases(REFERENCE_ROWS))
    values: Values = {}
    for generation in FITTED:
        values = fit(generation, cases_of(generation), values)
    print(values, flush=True)

    unseen = predict_each_left_out()
    bands = error_bands(unseen)
    (ROOT / "runtime/hardware/calibrated.toml").write_text(as_toml(values, bands))

    fitted = [case.predict(values) for case in _cases]
    points = [case.predict(values) for case in load_cases(SINGLE_POINTS)]
    write_accuracy_doc(ROOT / "docs", fitted, unseen, points, as_tables(values), bands)


if __name__ == "__main__":
    main()
