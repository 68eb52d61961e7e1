"""What the calibration of one kind of core gives."""

from collections.abc import Sequence
from typing import NamedTuple

from neuronscope.profiler.validation.predict import Prediction
from neuronscope.runtime.hardware.error_band import Evidence


class Outcome(NamedTuple):
    constants: dict[str, dict[str, float]]
    bands: dict[str, Evidence]
    """These two are keyed by their tables in calibrated.toml."""
    page_tables: dict[str, str]
    """This is the Markdown for each marker in docs/accuracy.md."""
    plotted: Sequence[Prediction] = ()
