"""Fit the constants that AWS does not publish to the reference measurements.

    .venv/bin/python scripts/calibrate.py

It rewrites runtime/hardware/calibrated.toml, the tables of docs/accuracy.md and its plot, in a few minutes.
"""

import gc
import multiprocessing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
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

ROOT = Path(__file__).parents[1]
Key = tuple[str, str]
Values = dict[Key, float]

# For each core generation, in the order of fitting: (table, constant): (starting value, upper limit).
# Later generations inherit NeuronCore-v2's values, and refit fewer constants than they have rows.
FITTED: dict[str, dict[Key, tuple[float, float]]] = {
    "v2": {
        ("v2", "launch_us"): (100, 2000),
        ("v2", "dma_efficiency"): (0.9, 1),
        ("v2", "engine_overlap"): (0.5, 1),
        ("v2", "tile_stall_cycles"): (64, 512),
        ("v2", "kernel_gap_us"): (0.6, 20),
        ("v2", "collective_us"): (58, 500),
        ("v2", "collective_dma_share"): (0.5, 1),
        ("v2", "hop_us"): (5, 100),
        ("v2", "link_efficiency"): (0.5, 1),
        ("Inferentia2", "host_copy_gb_per_s"): (8, 16),
    },
    "v1": {("v1", "dma_efficiency"): (0.5, 1), ("v1", "launch_us"): (400, 2000)},
    "v3": {("v3", "collective_us"): (58, 500)},
}
OUTLIER_SCALE = 0.08
"""Published rows of the same layers differ by about this much. Errors well past it count for less and less."""
PULL = 0.05
"""Towards the starting values, for constants that the rows cannot tell apart. Doubling costs as 3.5% in a row."""
STEP = 0.02
"""For derivatives, as a share of a constant's starting value. The schedule is not smooth below it."""


@dataclass(frozen=True)
class Case:
    row: Measurement
    program: Program
    demands: list[list[KernelWork]]

    @property
    def model(self) -> tuple[int, ...]:
        """Models with the same layers, such as BERT and RoBERTa, are one model: either would give the other away."""
        kernels = (kernel for stage in self.program.stages for kernel in stage.kernels)
        weights = {
            operator.node.get("weight") for kernel in kernels for operator in kernel if operator.work.model_flops
        }
        sources = {self.program.graph.buffers[view.buffer].origin or view.buffer for view in weights if view}
        return tuple(sorted(self.program.graph.buffers[source].elements for source in sources))

    def predict(self, values: Values) -> Prediction:
        device = self.program.device
        device = replace(device, constants=constants_from(as_tables(values), device.generation or "", device.chip))
        return Prediction(
            self.row, time_ms(self.program, schedule_execution(self.program, self.demands, device), self.row.metric)
        )


def as_tables(values: Values) -> dict[str, dict[str, float]]:
    tables: dict[str, dict[str, float]] = {}
    for (table, name), value in values.items():
        tables.setdefault(table, {})[name] = value
    return tables


def fit(generation: str, cases: Sequence[Case], inherited: Values) -> Values:
    """Least squares on the logarithm of predicted over measured, with a Cauchy loss."""
    keys = list(FITTED[generation])
    starts, limits = np.array(list(FITTED[generation].values()), dtype=float).T

    def residuals(scales: np.ndarray) -> np.ndarray:
        values = inherited | dict(zip(keys, map(float, scales * starts), strict=True))
        return np.concatenate((np.log1p([case.predict(values).error for case in cases]), PULL * np.log(scales)))

    def jacobian(scales: np.ndarray) -> np.ndarray:
        base, steps = residuals(scales), np.where(scales + STEP < limits / starts, STEP, -STEP)
        return np.column_stack(
            [(residuals(scales + moved) - base) / step for moved, step in zip(np.diag(steps), steps, strict=True)]
        )

    bounds = (STEP, limits / starts)
    best = least_squares(
        residuals, np.ones(len(keys)), jacobian, bounds, loss="cauchy", f_scale=OUTLIER_SCALE, ftol=1e-3, max_nfev=20
    )
    return inherited | {key: float(f"{value:.3g}") for key, value in zip(keys, best.x * starts, strict=True)}


_cases: list[Case] = []  # The workers inherit it.


def left_out(model: tuple[int, ...]) -> list[Prediction]:
    """Predictions for a NeuronCore-v2 model, from a fit that starts afresh and never sees it."""
    own = [case for case in _cases if case.program.device.generation == "v2"]
    values = fit("v2", [case for case in own if case.model != model], {})
    return [case.predict(values) for case in own if case.model == model]


def bands(errors: dict[Measurement, float]) -> dict[Key, dict[str, object]]:
    groups: dict[Key, list[Case]] = {}
    for case in _cases:
        groups.setdefault((case.program.device.generation or "", case.program.graph.workload.phase), []).append(case)
    entries: dict[Key, dict[str, object]] = {}
    for key, cases in groups.items():
        entries[key] = {"models": len({case.model for case in cases}), "rows": len(cases)}
        for name in "tp", "pp":
            degrees = [getattr(case.program.options, name) for case in cases]
            entries[key][name] = [min(degrees), max(degrees)]
        if len({case.model for case in cases}) >= MIN_MODELS:
            entries[key]["band"] = round(float(np.percentile([abs(errors[case.row]) for case in cases], 80)), 3)
    return entries


def as_toml(values: Values, entries: dict[Key, dict[str, object]]) -> str:
    sections = {f"constants.{table}": constants for table, constants in as_tables(values).items()}
    lines = ["# Calibrated: written by scripts/calibrate.py. device.py says what each constant means."]
    for title, fields in (sections | {f"bands.{'.'.join(key)}": entry for key, entry in entries.items()}).items():
        lines += ["", f"[{title}]", *(f"{name} = {value}" for name, value in fields.items())]
    return "\n".join(lines) + "\n"


def load_cases(path: Path) -> list[Case]:
    rows = read_measurements(path)
    programs = dict(programs_for(rows, lambda step: print(step, end="\r", flush=True)))
    return [Case(row, programs[index], program_work(programs[index])) for index, row in enumerate(rows)]


def main() -> None:
    gc.disable()  # Millions of graph objects stay alive throughout.
    _cases.extend(load_cases(REFERENCE_ROWS))
    values: Values = {}
    for generation in FITTED:
        values = fit(generation, [case for case in _cases if case.program.device.generation == generation], values)
    print(values, flush=True)
    models = dict.fromkeys(case.model for case in _cases if case.program.device.generation == "v2")
    with multiprocessing.get_context("fork").Pool() as pool:
        unseen = [item for predictions in pool.map(left_out, models, 1) for item in predictions]
    entries = bands({item.row: item.error for item in unseen})
    (ROOT / "runtime/hardware/calibrated.toml").write_text(as_toml(values, entries))
    fitted, points = ([case.predict(values) for case in cases] for cases in (_cases, load_cases(SINGLE_POINTS)))
    write_accuracy_doc(ROOT / "docs", fitted, unseen, points, as_tables(values), entries)


if __name__ == "__main__":
    main()
