"""Calibrate the NeuronCores."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from calibration.accuracy_doc import Results, neuron_tables
from calibration.bands import Unseen, evidence_from
from calibration.cases import Case, Values, as_tables, load_cases
from calibration.fit import Fit, Unknown
from calibration.outcome import Outcome
from neuronscope.profiler.validation.measurements import FITTED_ROWS, SINGLE_POINTS
from neuronscope.runtime.hardware.error_band import Evidence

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


def calibrate_neuron() -> Outcome:
    all_cases = load_cases(FITTED_ROWS)
    values: Values = {}
    fits = {}
    for generation, unknowns in FITTED.items():
        cases = [case for case in all_cases if case.generation == generation]
        fits[generation] = Fit(unknowns, cases, values)
        values = fits[generation].values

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
    results = Results(
        fitted=[case.predict(values) for case in all_cases],
        unseen_models=list(map(Case.predict, cases, without_model)),
        unseen_architectures=list(map(Case.predict, cases, without_architecture)),
        architectures=[case.architecture for case in cases],
        points=[case.predict(values) for case in load_cases([SINGLE_POINTS])],
        constants=as_tables(values),
        evidence=evidence["v2"],
    )
    return Outcome(as_tables(values), evidence, neuron_tables(results), plotted=results.fitted)
