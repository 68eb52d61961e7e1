"""Fit the constants that AWS does not publish to the reference measurements, and work out the error bands.

    .venv/bin/python scripts/calibrate.py

It rewrites runtime/hardware/calibrated.toml, the tables of docs/accuracy.md and its plot, in a few minutes.
"""

import gc
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path

import msgspec
import tomlkit

from calibration.accuracy_doc import Results, write_accuracy_doc
from calibration.bands import Unseen, evidence_from
from calibration.cases import Case, Values, as_tables, load_cases
from calibration.fit import Fit, Unknown
from neuronscope.profiler.validation.measurements import FITTED_ROWS, SINGLE_POINTS, TRAINING_ROWS
from neuronscope.runtime.hardware.catalog import read_data
from neuronscope.runtime.hardware.error_band import Evidence

ROOT = Path(__file__).parents[1]
HEADER = "# Calibrated: written by scripts/calibrate.py. device.py and error_band.py say what each figure means."

# The generations are fitted in this order. Later ones inherit NeuronCore-v2's values, and refit fewer constants than
# they have rows. NeuronCore-v3 refits none, so its two rows are a test.
FITTED = {
    "v2": [
        Unknown("v2", "launch_us", start=100, limit=2000),
        Unknown("v2", "dma_efficiency", start=0.9, limit=1),
        Unknown("v2", "engine_overlap", start=0.5, limit=1),
        Unknown("v2", "weight_overlap", start=0.8, limit=1),
        Unknown("v2", "tile_stall_cycles", start=32, limit=512),
        Unknown("v2", "kernel_gap_us", start=0.3, limit=20),
        Unknown("v2", "peer_us", start=3, limit=100),
        Unknown("v2", "collective_dma_share", start=0.75, limit=1),
        Unknown("v2", "ring_step_us", start=6, limit=100),
        Unknown("v2", "link_efficiency", start=0.4, limit=1),
        Unknown("Inferentia2", "host_copy_gb_per_s", start=5, limit=16),
    ],
    "v1": [
        Unknown("v1", "dma_efficiency", start=0.5, limit=1),
        Unknown("v1", "launch_us", start=400, limit=2000),
    ],
}


def refit_without_each(fit: Fit, cases: Sequence[Case], name_of: Callable[[Case], str]) -> list[Values]:
    """Return, for each case, the constants of a fit that left out all the cases with its name."""
    refitted = {}
    for name in dict.fromkeys(map(name_of, cases)):
        refitted[name] = fit.without(lambda case, name=name: name_of(case) == name)
    return [refitted[name_of(case)] for case in cases]


def as_toml(values: Values, evidence: dict[str, Evidence]) -> str:
    """Return the text of calibrated.toml."""
    return f"{HEADER}\n\n" + tomlkit.dumps({"constants": as_tables(values), "bands": msgspec.to_builtins(evidence)})


def main() -> None:
    gc.disable()  # Millions of graph objects stay alive throughout.
    all_cases = load_cases(FITTED_ROWS)
    values: Values = {}
    fits = {}
    for generation, unknowns in FITTED.items():
        cases = [case for case in all_cases if case.generation == generation]
        fits[generation] = Fit(unknowns, cases, values)
        values = fits[generation].values
    print(values, flush=True)

    evidence = {}
    for generation in sorted({case.generation for case in all_cases}):
        architectures = [case.architecture for case in all_cases if case.generation == generation]
        evidence[generation] = Evidence(architectures=len(set(architectures)), rows=len(architectures))

    # Only NeuronCore-v2 has enough models to leave any out.
    cases = [case for case in all_cases if case.generation == "v2"]
    without_model = refit_without_each(fits["v2"], cases, attrgetter("model"))
    without_architecture = refit_without_each(fits["v2"], cases, attrgetter("architecture"))
    unseen = [
        Unseen(case.architecture, case.time_ratio(own) - 1, case.shares(values))
        for case, own in zip(cases, without_architecture, strict=True)
    ]
    evidence["v2"] = evidence_from(unseen)
    (ROOT / "runtime/hardware/calibrated.toml").write_text(as_toml(values, evidence))
    read_data.cache_clear()

    results = Results(
        fitted=[case.predict(values) for case in all_cases],
        unseen_models=list(map(Case.predict, cases, without_model)),
        unseen_architectures=list(map(Case.predict, cases, without_architecture)),
        architectures=[case.architecture for case in cases],
        points=[case.predict(values) for case in load_cases([SINGLE_POINTS])],
        training=[case.predict(values) for case in load_cases([TRAINING_ROWS])],
        constants=as_tables(values),
        evidence=evidence["v2"],
    )
    write_accuracy_doc(ROOT / "docs", results)


if __name__ == "__main__":
    main()
