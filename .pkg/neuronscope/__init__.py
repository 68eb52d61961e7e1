"""Estimate how a model will run on AWS Inferentia and Trainium.

The names in `__all__` are the whole public API. They load on first use, so that importing the package is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from neuronscope.profiler.recording.compiled_model import CompiledModel
    from neuronscope.profiler.recording.entry_points import load_program, trace
    from neuronscope import custom_op
    from neuronscope.runtime.frontends.pytorch.declared import register_cost
    from neuronscope.traces.errors import NeuronscopeError
    from neuronscope.viewer.api.debugging import DebugRun, debug
    from neuronscope.viewer.api.profiles import Run, load, profile
    from neuronscope.viewer.api.searches import Ranking, plan, sweep

__all__ = ["CompiledModel", "NeuronscopeError", "Run", "custom_op", "debug", "DebugRun", "register_cost", "load", "load_program", "plan", "profile", "Ranking", "sweep", "trace"]

_HOMES = {
    "CompiledModel": "profiler.recording.compiled_model",
    "DebugRun": "viewer.api.debugging",
    "NeuronscopeError": "traces.errors",
    "Ranking": "viewer.api.searches",
    "Run": "viewer.api.profiles",
    "debug": "viewer.api.debugging",
    "load": "viewer.api.profiles",
    "load_program": "profiler.recording.entry_points",
    "plan": "viewer.api.searches",
    "profile": "viewer.api.profiles",
    "register_cost": "runtime.frontends.pytorch.declared",
    "sweep": "viewer.api.searches",
    "trace": "profiler.recording.entry_points",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("neuronscope")
    if name == "custom_op":
        return import_module("neuronscope.custom_op")
    if name not in _HOMES:
        raise AttributeError(f"module 'neuronscope' has no attribute {name!r}")
    return getattr(import_module(f"neuronscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
