"""A compiled JAX function, which takes and returns JAX's arrays and trees."""

import threading
from typing import Any

from neuronscope.profiler.recording.compiled_model import CompiledModel
from neuronscope.runtime.frontends.jax.function import JaxFunction
from neuronscope.runtime.frontends.pytorch.call import Captured
from neuronscope.runtime.frontends.pytorch.recorder import not_recording
from neuronscope.traces.settings.options import Options


class CompiledJax(CompiledModel):
    """What `trace` returns for a JAX function."""

    def __init__(self, captured: Captured, options: Options, function: Any) -> None:
        super().__init__(captured, options, function)
        self._function: JaxFunction = function
        self._loading = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._loading:  # A call may load other weights, so calls take turns.
            with not_recording():
                inputs = self._function.inputs_for(args, kwargs)
            outputs = super().__call__(**inputs)
        with not_recording():
            return self._function.result_of(outputs)
