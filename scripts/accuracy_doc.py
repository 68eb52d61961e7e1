"""Write calibration's results into docs/accuracy.md, between its markers, and draw its plot."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import log10
from pathlib import Path
from statistics import median
from typing import Any

from neuronscope.profiler.validation.predict import Prediction, median_errors

WORST_ROWS = 8
_COLOURS = {"encoder": "#0072B2", "vision": "#009E73", "decode": "#D55E00", "prefill": "#CC79A7", "inf1": "#E69F00"}
_NOISE = r"models/|\S+\.py:|--auto-cast(-type)? \S+|--attention \S+"
"""These parts of a row's arguments are left out of the tables, to keep them narrow."""

# The plot is a square, in pixels, whose axes both span the same powers of ten of milliseconds.
_LEFT = 64
_TOP = 20
_SIDE = 460
_RIGHT = _LEFT + _SIDE
_BOTTOM = _TOP + _SIDE
_LOWEST_POWER = -0.5
_HIGHEST_POWER = 4.0


def write_accuracy_doc(
    docs: Path,
    fitted: Sequence[Prediction],
    unseen: Sequence[Prediction],
    points: Sequence[Prediction],
    constants: Mapping[str, Mapping[str, float]],
    bands: Mapping[tuple[str, str], Mapping[str, Any]],
) -> None:
    """Rewrite the page's tables and its plot.

    `fitted` predicts every reference row with the final constants, and `unseen` predicts rows from fits that left
    their model out. `points` predicts the single measurements that no fit uses.
    """
    worst = sorted(fitted, key=lambda prediction: -abs(prediction.error))[:WORST_ROWS]
    unseen_rows = {prediction.row for prediction in unseen}
    tables = {
        "families": _families_table(fitted, unseen),
        "models": _models_table(unseen),
        "bands": _bands_table(bands),
        "worst": _predictions_table(worst),
        "others": _predictions_table(prediction for prediction in fitted if prediction.row not in unseen_rows),
        "points": _predictions_table(points),
        "constants": _constants_table(constants),
    }

    def fill(found: re.Match[str]) -> str:
        name = found[1]
        return f"<!-- {name} -->\n{tables[name]}\n<!-- end -->"

    page = docs / "accuracy.md"
    page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page.read_text(), flags=re.S))
    (docs / "accuracy.svg").write_text(_plot(fitted))


def _markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def _short_arguments(prediction: Prediction) -> list[str]:
    """Return the words of a row's arguments that are worth showing. The first names the model."""
    return re.sub(_NOISE, "", prediction.row.args).split()


def _predictions_table(predictions: Iterable[Prediction]) -> str:
    rows = []
    for prediction in predictions:
        set_up = " ".join(_short_arguments(prediction))
        measured = f"{prediction.row.measured_ms:.4g}"
        rows.append((f"`{set_up}`", measured, f"{prediction.predicted_ms:.4g}", f"{prediction.error:+.0%}"))
    return _markdown_table(["Set-up", "Measured (ms)", "Predicted (ms)", "Error"], rows)


def _families_table(fitted: Sequence[Prediction], unseen: Sequence[Prediction]) -> str:
    unseen_errors = median_errors(unseen)
    rows = []
    for family, error in median_errors(fitted).items():
        count = sum(1 for prediction in fitted if prediction.row.family == family)
        unseen_error = f"{unseen_errors[family]:.1%}" if family in unseen_errors else "one model only"
        rows.append((family, count, f"{error:.1%}", unseen_error))
    return _markdown_table(["Family", "Rows", "Median error", "With each model left out of the fit"], rows)


def _models_table(unseen: Sequence[Prediction]) -> str:
    errors_by_model: dict[tuple[str, str], list[float]] = {}
    for prediction in unseen:
        model = _short_arguments(prediction)[0]
        errors_by_model.setdefault((model, prediction.row.family), []).append(prediction.error)
    rows = []
    for (model, family), errors in errors_by_model.items():
        median_error = median(map(abs, errors))
        rows.append((model, family, len(errors), f"{median_error:.1%}", f"{min(errors):+.0%} to {max(errors):+.0%}"))
    return _markdown_table(["Model left out", "Family", "Rows", "Median error", "Range"], rows)


def _bands_table(bands: Mapping[tuple[str, str], Mapping[str, Any]]) -> str:
    rows = []
    for (generation, phase), entry in sorted(bands.items()):
        low, high = entry["tp"]
        measured_tp = low if low == high else f"{low} to {high}"
        band = f"±{entry['band']:.0%}" if "band" in entry else "not validated"
        rows.append((f"NeuronCore-{generation}", phase, entry["models"], measured_tp, band))
    return _markdown_table(["Core", "Phase", "Models", "Measured `--tp`", "Band"], rows)


def _constants_table(constants: Mapping[str, Mapping[str, float]]) -> str:
    rows = []
    for table, values in constants.items():
        for name, value in values.items():
            rows.append((table, f"`{name}`", f"{value:g}"))
    return _markdown_table(["For", "Constant", "Value"], rows)


def _x(time_ms: float) -> float:
    share = (log10(time_ms) - _LOWEST_POWER) / (_HIGHEST_POWER - _LOWEST_POWER)
    return round(_LEFT + share * _SIDE, 1)


def _y(time_ms: float) -> float:
    return round(_BOTTOM - (_x(time_ms) - _LEFT), 1)


def _dot(x: float, y: float, family: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="3.6" fill="{_COLOURS[family]}" opacity=".8"/>'


def _axes() -> list[str]:
    """Draw the grid, the diagonal with a band of 20% to each side of it, and the titles of the axes."""
    parts = []
    for time_ms in (1, 10, 100, 1000, 10000):
        parts += [
            f'<path d="M{_x(time_ms)} {_TOP}V{_BOTTOM}M{_LEFT} {_y(time_ms)}H{_RIGHT}" stroke="#e6e6e6"/>',
            f'<text x="{_x(time_ms)}" y="{_BOTTOM + 16}" text-anchor="middle">{time_ms:,}</text>',
            f'<text x="{_LEFT - 6}" y="{_y(time_ms) + 4}" text-anchor="end">{time_ms:,}</text>',
        ]
    first_ms = 10**_LOWEST_POWER
    last_ms = 10**_HIGHEST_POWER
    corners = [
        (first_ms, first_ms),
        (first_ms, first_ms * 1.2),
        (last_ms / 1.2, last_ms),
        (last_ms, last_ms),
        (last_ms, last_ms * 0.8),
        (first_ms / 0.8, first_ms),
    ]
    band = " ".join(f"{_x(measured_ms)},{_y(predicted_ms)}" for measured_ms, predicted_ms in corners)
    parts += [
        f'<polygon points="{band}" fill="#000" opacity=".08"/>',
        f'<path d="M{_LEFT} {_BOTTOM}L{_RIGHT} {_TOP}" stroke="#777"/>',
        f'<text x="{_LEFT + _SIDE / 2}" y="{_BOTTOM + 38}" text-anchor="middle">Measured (ms); grey is ±20%</text>',
        f'<text transform="translate(16 {_TOP + _SIDE / 2}) rotate(-90)" text-anchor="middle">Predicted (ms)</text>',
    ]
    return parts


def _plot(predictions: Sequence[Prediction]) -> str:
    """Draw predicted against measured time on logarithmic axes, as SVG."""
    dots = [_dot(_x(item.row.measured_ms), _y(item.predicted_ms), item.row.family) for item in predictions]
    legend_labels = []
    for index, family in enumerate(_COLOURS):
        y = _TOP + 18 + 18 * index
        dots.append(_dot(_LEFT + 18, y, family))
        legend_labels.append(f'<text x="{_LEFT + 30}" y="{y + 4}">{family}</text>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" width="550" height="530" style="font:12px sans-serif">'
    background = '<rect width="550" height="530" fill="#fff"/>'
    return "\n".join((opening, background, *_axes(), *legend_labels, *dots, "</svg>\n"))
