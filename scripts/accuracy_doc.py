"""Write calibration's results into docs/accuracy.md, between its markers, and draw its plot."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import log10
from pathlib import Path
from statistics import median

from neuronscope.profiler.validation.predict import Prediction, median_errors

WORST_ROWS = 8
_COLOURS = {"encoder": "#0072B2", "vision": "#009E73", "decode": "#D55E00", "prefill": "#CC79A7", "inf1": "#E69F00"}
_NOISE = r"models/|\S+\.py:|--auto-cast(-type)? \S+|--attention \S+"


def _table(header: str, rows: Iterable[Sequence[object]]) -> str:
    names = header.split(",")
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (names, ["---"] * len(names), *rows))


def _model(item: Prediction) -> str:
    return re.sub(_NOISE, "", item.row.args).split()[0]


def _rows(items: Iterable[Prediction]) -> str:
    return _table(
        "Set-up,Measured (ms),Predicted (ms),Error",
        (
            (
                f"`{' '.join(re.sub(_NOISE, '', item.row.args).split())}`",
                f"{item.row.measured_ms:.4g}",
                f"{item.predicted_ms:.4g}",
                f"{item.error:+.0%}",
            )
            for item in items
        ),
    )


def _plot(items: Sequence[Prediction]) -> str:
    left, top, side, low, high = 64, 20, 460, -0.5, 4.0

    def x(ms: float) -> float:
        return round(left + (log10(ms) - low) / (high - low) * side, 1)

    def y(ms: float) -> float:
        return round(top + side - (x(ms) - left), 1)

    first, last, bottom = 10**low, 10**high, top + side
    parts = ['<rect width="550" height="530" fill="#fff"/>']
    for ms in 1, 10, 100, 1000, 10000:
        parts += [
            f'<path d="M{x(ms)} {top}V{bottom}M{left} {y(ms)}H{left + side}" stroke="#e6e6e6"/>',
            f'<text x="{x(ms)}" y="{bottom + 16}" text-anchor="middle">{ms:,}</text>',
            f'<text x="{left - 6}" y="{y(ms) + 4}" text-anchor="end">{ms:,}</text>',
        ]
    corners = [
        (first, first),
        (first, first * 1.2),
        (last / 1.2, last),
        (last, last),
        (last, last * 0.8),
        (first / 0.8, first),
    ]
    parts += [
        f'<polygon points="{" ".join(f"{x(a)},{y(b)}" for a, b in corners)}" fill="#000" opacity=".08"/>',
        f'<path d="M{left} {bottom}L{left + side} {top}" stroke="#777"/>',
        f'<text x="{left + side / 2}" y="{bottom + 38}" text-anchor="middle">Measured (ms); grey is ±20%</text>',
        f'<text transform="translate(16 {top + side / 2}) rotate(-90)" text-anchor="middle">Predicted (ms)</text>',
    ]
    dots = [(x(item.row.measured_ms), y(item.predicted_ms), item.row.family) for item in items]
    for index, family in enumerate(_COLOURS):
        dots.append((left + 18, top + 18 + 18 * index, family))
        parts.append(f'<text x="{left + 30}" y="{top + 22 + 18 * index}">{family}</text>')
    parts += [f'<circle cx="{a}" cy="{b}" r="3.6" fill="{_COLOURS[family]}" opacity=".8"/>' for a, b, family in dots]
    opening = '<svg xmlns="http://www.w3.org/2000/svg" width="550" height="530" style="font:12px sans-serif">'
    return "\n".join((opening, *parts, "</svg>\n"))


def write_accuracy_doc(
    docs: Path,
    fitted: Sequence[Prediction],
    unseen: Sequence[Prediction],
    points: Sequence[Prediction],
    constants: Mapping[str, Mapping[str, float]],
    bands: Mapping[tuple[str, str], Mapping[str, object]],
) -> None:
    unseen_errors = {family: f"{error:.1%}" for family, error in median_errors(unseen).items()}
    by_model: dict[tuple[str, str], list[float]] = {}
    for item in unseen:
        by_model.setdefault((_model(item), item.row.family), []).append(item.error)
    tables = {
        "families": _table(
            "Family,Rows,Median error,With each model left out of the fit",
            (
                (
                    family,
                    sum(item.row.family == family for item in fitted),
                    f"{error:.1%}",
                    unseen_errors.get(family, "one model only"),
                )
                for family, error in median_errors(fitted).items()
            ),
        ),
        "models": _table(
            "Model left out,Family,Rows,Median error,Range",
            (
                (*key, len(errors), f"{median(map(abs, errors)):.1%}", f"{min(errors):+.0%} to {max(errors):+.0%}")
                for key, errors in by_model.items()
            ),
        ),
        "bands": _table(
            "Core,Phase,Models,Measured `--tp`,Band",
            (
                (
                    f"NeuronCore-{core}",
                    phase,
                    entry["models"],
                    " to ".join(map(str, dict.fromkeys(entry["tp"]))),
                    f"±{entry['band']:.0%}" if "band" in entry else "not validated",
                )
                for (core, phase), entry in sorted(bands.items())
            ),
        ),
        "worst": _rows(sorted(fitted, key=lambda item: -abs(item.error))[:WORST_ROWS]),
        "others": _rows(item for item in fitted if item.row not in {other.row for other in unseen}),
        "points": _rows(points),
        "constants": _table(
            "For,Constant,Value",
            (
                (table, f"`{name}`", f"{value:g}")
                for table, values in constants.items()
                for name, value in values.items()
            ),
        ),
    }
    page = docs / "accuracy.md"
    pattern = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    page.write_text(
        re.sub(pattern, lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", page.read_text(), flags=re.S)
    )
    (docs / "accuracy.svg").write_text(_plot(fitted))
