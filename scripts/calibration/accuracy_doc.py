"""Put calibration's results in Markdown tables, for docs/accuracy.md."""

import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from neuronscope.profiler.validation.measurements import COUNTERS
from neuronscope.profiler.validation.predict import Prediction, median_errors
from neuronscope.runtime.hardware.error_band import WELL_MEASURED_SHARE, Evidence

WORST_ROWS = 8
_NOISE = r"models/|\S+\.py:|--auto-cast(-type)? \S+|--attention \S+|--shape-only"
"""These parts of a row's arguments are left out of the tables, to keep them narrow."""


class Results(NamedTuple):
    """All that calibration found."""

    fitted: Sequence[Prediction]
    unseen_models: Sequence[Prediction]
    unseen_architectures: Sequence[Prediction]
    """These two predict the NeuronCore-v2 rows, from fits that left out each row's model or its architecture."""
    architectures: Sequence[str]
    """This names the architecture of each of those rows."""
    points: Sequence[Prediction]
    """No fit uses these rows."""
    constants: Mapping[str, Mapping[str, float]]
    evidence: Evidence


def neuron_tables(results: Results) -> dict[str, str]:
    """Return the Markdown for each of the NeuronCores' markers on the page."""
    fitted = results.fitted
    worst = sorted(fitted, key=lambda prediction: -abs(prediction.error))[:WORST_ROWS]
    unseen_rows = [prediction.row for prediction in results.unseen_models]
    return {
        "families": _families_table(results),
        "architectures": _architectures_table(results),
        "bands": bands_table(results.evidence, left_out="architecture"),
        "counters": _counters_table(fitted),
        "kernels": _predictions_table(item for item in results.unseen_models if item.row.family == "kernel"),
        "worst": _predictions_table(worst),
        "others": _predictions_table(prediction for prediction in fitted if prediction.row not in unseen_rows),
        "points": _predictions_table(results.points),
        "constants": constants_table(results.constants),
    }


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def short_arguments(prediction: Prediction) -> list[str]:
    """Return the words of a row's arguments that are worth showing. The first names the model."""
    return re.sub(_NOISE, "", prediction.row.args).split()


def _predictions_table(predictions: Iterable[Prediction]) -> str:
    rows = []
    for prediction in predictions:
        set_up = " ".join(short_arguments(prediction))
        measured = f"{prediction.row.measured_ms:.4g}"
        rows.append((f"`{set_up}`", measured, f"{prediction.predicted_ms:.4g}", f"{prediction.error:+.0%}"))
    return markdown_table(["Set-up", "Measured (ms)", "Predicted (ms)", "Error"], rows)


def _families_table(results: Results) -> str:
    columns = [median_errors(results.unseen_architectures), median_errors(results.unseen_models)]
    rows = []
    for family, error in median_errors(results.fitted).items():
        count = sum(1 for prediction in results.fitted if prediction.row.family == family)
        unseen = [f"{errors[family]:.1%}" if family in errors else "one model only" for errors in columns]
        rows.append((family, count, *unseen, f"{error:.1%}"))
    return markdown_table(["Family", "Rows", "Architecture left out", "Model left out", "All rows fitted"], rows)


def _architectures_table(results: Results) -> str:
    by_architecture: dict[str, list[Prediction]] = {}
    for architecture, prediction in zip(results.architectures, results.unseen_architectures, strict=True):
        by_architecture.setdefault(architecture, []).append(prediction)
    rows = []
    for predictions in by_architecture.values():
        models = ", ".join(sorted({short_arguments(prediction)[0] for prediction in predictions}))
        errors = [prediction.error for prediction in predictions]
        rows.append(
            (models, len(errors), f"{median(map(abs, errors)):.1%}", f"{min(errors):+.0%} to {max(errors):+.0%}")
        )
    return markdown_table(["Left out together", "Rows", "Median error", "Range"], rows)


def bands_table(evidence: Evidence, *, left_out: str) -> str:
    rows = []
    for name, kind in sorted(evidence.kinds.items(), key=lambda item: -item[1].largest_share):
        covered = "any" if kind.largest_share >= WELL_MEASURED_SHARE else f"{2 * kind.largest_share:.1%}"
        rows.append((name, f"{kind.largest_share:.1%}", covered, f"±{kind.band:.0%}"))
    table = markdown_table(["Kind of work", "Largest measured share", "Share that is covered", "Band"], rows)
    return (
        f"{table}\n\nWith its {left_out} left out of both the fit and the bands, {evidence.rows_inside} of "
        f"{evidence.rows} rows ({evidence.rows_inside / evidence.rows:.0%}) fell within their band. Of the other "
        f"{evidence.rows - evidence.rows_inside}, real software was slower in {evidence.rows_slower}."
    )


def _counters_table(fitted: Sequence[Prediction]) -> str:
    errors: dict[tuple[str, str], list[float]] = {}
    for prediction in fitted:
        for name, measured in prediction.row.counters.items():
            errors.setdefault((name, prediction.row.family), []).append(prediction.counters[name] / measured - 1)
    rows = [
        (COUNTERS[name], family, len(own), f"{median(map(abs, own)):.1%}", f"{min(own):+.0%} to {max(own):+.0%}")
        for (name, family), own in sorted(errors.items(), key=lambda item: list(COUNTERS).index(item[0][0]))
    ]
    return markdown_table(["Figure", "Family", "Rows", "Median error", "Range"], rows)


def constants_table(constants: Mapping[str, Mapping[str, float]]) -> str:
    rows = []
    for table, values in constants.items():
        for name, value in values.items():
            rows.append((table, f"`{name}`", f"{value:g}"))
    return markdown_table(["For", "Constant", "Value"], rows)
