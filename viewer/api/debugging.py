"""`debug`, as the Python API gives it."""

import math
from collections.abc import Callable
from typing import Any

import torch

from neuronscope.profiler.analysis.debugging import drift_table, modules_to_spare
from neuronscope.profiler.debugging.inquiry import investigate, job_for
from neuronscope.runtime.frontends.pytorch.recorder import not_recording
from neuronscope.runtime.options import parse_options
from neuronscope.traces.schema import Trace
from neuronscope.traces.units import parse_share
from neuronscope.viewer.api.profiles import Run
from neuronscope.viewer.wording import debugging as debug_wording


class DebugRun(Run):
    """A run, with what `debug` found. The attributes are the keys of `debug --json`."""

    def __init__(self, trace: Trace, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__(trace)
        found = trace.manifest.debugging
        assert found is not None
        self.passed = found.passed
        self.error = found.error
        self.keep_trials = list(found.keep_trials)
        self.cause = found.cause
        self.symptom = found.symptom
        self.first_nan = found.first_nan
        self.first_inf = found.first_inf
        self.drift = drift_table(found.drift)
        self.modules_to_spare = modules_to_spare(found.drift)
        support = self._analysis.main.support
        self.supported_share = support.share
        self.unsupported_operators = support.unsupported
        self.tensors = tensors
        """These are the results that `dump` chose to keep."""
        self._verdict = debug_wording.verdict(found)

    def __repr__(self) -> str:
        return f"<DebugRun: {self._verdict}>"


def debug(
    model: Callable[..., Any],
    example_inputs: Any,
    *,
    dtype: Any = None,
    tolerance: float | None = None,
    dump: str | None = None,
    **options: Any,
) -> DebugRun:
    """Run the compiled model beside an FP32 reference, and find the cause of any NaN, Inf or drift.

    The arguments are those of `trace`. `dtype` casts a copy of the model. `dump` is a pattern of the modules or
    operators whose results to keep.
    """
    limit = None if tolerance is None else parse_share("tolerance", str(tolerance), math.inf)
    with not_recording():
        job = job_for(model, example_inputs, dtype, parse_options(options))
        trace, tensors = investigate(job, _ignore_progress, tolerance=limit, dump=dump, advice=True)
        return DebugRun(trace, tensors)


def _ignore_progress(_message: str) -> None:
    """The Python API works in silence, where the command line reports each step."""
