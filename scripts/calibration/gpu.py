"""Calibrate the GPUs."""

from collections.abc import Sequence
from statistics import median

from msgspec.structs import replace

from calibration.accuracy_doc import bands_table, constants_table, markdown_table
from calibration.bands import Unseen, evidence_from
from calibration.cases import Case, as_tables, load_cases
from calibration.fit import Fit, Unknown
from calibration.gpu_cases import CollectiveCase, load_collectives
from calibration.outcome import Outcome
from neuronscope.profiler.validation.measurements import GPU_ROWS

FITTED = [
    Unknown("gpu", "matmul_efficiency", start=0.8, limit=1),
    Unknown("gpu", "attention_efficiency", start=0.6, limit=1),
    Unknown("gpu", "dma_efficiency", start=0.85, limit=1),
    Unknown("gpu", "memory_overlap", start=0.8, limit=1),
    Unknown("gpu", "kernel_gap_us", start=3, limit=20),
    Unknown("gpu", "collective_us", start=6, limit=100),
    Unknown("gpu", "peer_us", start=1.5, limit=100),
    Unknown("gpu", "ring_start_us", start=15, limit=100),
    Unknown("gpu", "link_efficiency", start=0.75, limit=1),
    Unknown("sm_80", "dma_efficiency", start=0.85, limit=1),
]


def _family_of(case: Case | CollectiveCase) -> str:
    return case.row.family if isinstance(case, Case) else "gpu collective"


def _errors_table(cases: Sequence[Case | CollectiveCase], unseen: Sequence[float], fitted: Sequence[float]) -> str:
    """Tabulate the median errors of each family, and then of each GPU within a family that has several."""
    rows = []
    for family in dict.fromkeys(map(_family_of, cases)):
        in_family = [index for index, case in enumerate(cases) if _family_of(case) == family]
        gpus = sorted({cases[index].device.chip for index in in_family})
        groups = {"all": in_family} if len(gpus) > 1 else {}
        groups |= {gpu: [index for index in in_family if cases[index].device.chip == gpu] for gpu in gpus}
        for name, indices in groups.items():
            medians = [f"{median(abs(errors[index]) for index in indices):.1%}" for errors in (unseen, fitted)]
            extremes = [extreme(unseen[index] for index in indices) for extreme in (min, max)]
            rows.append(
                (family, name, len(indices), medians[0], f"{extremes[0]:+.0%} to {extremes[1]:+.0%}", medians[1])
            )
    return markdown_table(["Family", "GPU", "Rows", "GPU left out", "Its range", "All rows fitted"], rows)


def calibrate_gpu() -> Outcome:
    cases = [*load_cases([GPU_ROWS]), *load_collectives()]
    fit = Fit(FITTED, cases, {})

    without_gpu = {}
    for gpu, generation in {case.device.chip: case.device.generation for case in cases}.items():
        values = fit.without(lambda case, gpu=gpu: case.device.chip == gpu)
        # A GPU that was never measured has only the constants that all share.
        without_gpu[gpu] = {(table, name): value for (table, name), value in values.items() if table != generation}
    unseen = [
        Unseen(case.device.chip, case.time_ratio(without_gpu[case.device.chip]) - 1, case.shares(fit.values))
        for case in cases
    ]
    evidence = replace(evidence_from(unseen), gpus=tuple(without_gpu))

    fitted_errors = [case.time_ratio(fit.values) - 1 for case in cases]
    page_tables = {
        "gpu_errors": _errors_table(cases, [row.error for row in unseen], fitted_errors),
        "gpu_bands": bands_table(evidence, left_out="GPU"),
        "gpu_constants": constants_table(as_tables(fit.values)),
    }
    return Outcome(as_tables(fit.values), {"gpu": evidence}, page_tables)
