"""Fit the constants to measurements: least squares on the logarithm of predicted over measured time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.optimize import approx_fprime, least_squares

from calibration.cases import Values
from neuronscope.runtime.hardware.device import Device


class Case(Protocol):
    """A measurement that the emulator can predict."""

    @property
    def device(self) -> Device: ...

    def time_ratio(self, values: Values) -> float:
        """Return predicted over measured time, with these values for the constants."""


class Unknown(NamedTuple):
    """A constant to fit, with its starting value and its upper limit."""

    table: str
    name: str
    start: float
    limit: float


OUTLIER_SCALE = 0.05
"""Published rows of the same layers differ by about this much. Errors well past it count for less and less."""
PULL = 0.03
"""This pulls constants that the rows cannot tell apart towards their starts. Doubling one costs as 2% in a row."""
STEP = 0.02
"""Derivatives are taken over this share of a constant's value. The schedule is not smooth below it."""
MAX_MOVE = 1.4
"""One round changes a constant by at most this factor."""
FIT_ROUNDS = 6
REFIT_ROUNDS = 3


class Fit:
    """The constants that best explain some cases, under a Cauchy loss.

    Emulating every case is slow, so each round solves a linear model of the errors, and the next round corrects it
    with the emulator's own times. The solver sees each constant as a multiple of its starting value, so that all are of
    one size.
    """

    def __init__(self, unknowns: Sequence[Unknown], cases: Sequence[Case], inherited: Values) -> None:
        self._unknowns = unknowns
        self._cases = cases
        self._inherited = inherited
        self._scales = np.ones(len(unknowns))
        for _ in range(FIT_ROUNDS):
            self._slopes = approx_fprime(self._scales, self._log_ratios, -STEP * self._scales)
            self._scales = self._improve(self._scales, is_kept=np.full(len(cases), True))
        self.values = self._values(self._scales, digits=3)
        """These are the fitted values, together with the inherited ones."""

    def without(self, is_left_out: Callable[[Case], bool]) -> Values:
        """Fit again without some of the cases, from the full fit's values and with its slopes."""
        is_kept = np.array([not is_left_out(case) for case in self._cases])
        scales = self._scales
        for _ in range(REFIT_ROUNDS):
            scales = self._improve(scales, is_kept)
        return self._values(scales, digits=3)

    def _improve(self, scales: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
        """Solve the linear model about `scales`, trusting it within a factor of `MAX_MOVE`."""
        log_ratios = self._log_ratios(scales)[is_kept]
        slopes = self._slopes[is_kept]
        limits = [unknown.limit / unknown.start for unknown in self._unknowns]
        best = least_squares(
            lambda tried: np.concatenate((log_ratios + slopes @ (tried - scales), PULL * np.log(tried))),
            x0=scales,
            bounds=(scales / MAX_MOVE, np.minimum(scales * MAX_MOVE, limits)),
            loss="cauchy",
            f_scale=OUTLIER_SCALE,
        )
        return best.x

    def _values(self, scales: np.ndarray, digits: int = 12) -> Values:
        values = dict(self._inherited)
        for unknown, scale in zip(self._unknowns, scales, strict=True):
            values[unknown.table, unknown.name] = float(f"{unknown.start * scale:.{digits}g}")
        return values

    def _log_ratios(self, scales: np.ndarray) -> np.ndarray:
        values = self._values(scales)
        return np.log([case.time_ratio(values) for case in self._cases])
