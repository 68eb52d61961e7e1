"""Draw predicted against measured time, as SVG."""

from collections.abc import Sequence
from math import log10

from neuronscope.profiler.validation.predict import Prediction

_COLOURS = {
    "encoder": "#0072B2",
    "vision": "#009E73",
    "decode": "#D55E00",
    "prefill": "#CC79A7",
    "few-core decode": "#56B4E9",
    "few-core prefill": "#7a4fa3",
    "kernel": "#000000",
    "inf1": "#E69F00",
}

# The plot is a square, in pixels, whose axes both span the same powers of ten of milliseconds.
_LEFT = 64
_TOP = 20
_SIDE = 460
_RIGHT = _LEFT + _SIDE
_BOTTOM = _TOP + _SIDE
_LOWEST_POWER = -0.5
_HIGHEST_POWER = 4.0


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


def plot(predictions: Sequence[Prediction]) -> str:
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
