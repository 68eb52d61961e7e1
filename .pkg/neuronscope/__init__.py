"""Estimate how a model will run on AWS Inferentia and Trainium.

The names in `__all__` are the whole public API. They load on first use, so that importing the package is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from neuronscope.profiler.compiled import CompiledModel, load_program, trace
    from neuronscope.traces.errors import NeuronscopeError
    from neuronscope.viewer.run import Run, load, profile

__all__ = ["CompiledModel", "NeuronscopeError", "Run", "load", "load_program", "profile", "trace"]

_HOMES = {
    "CompiledModel": "profiler.compiled",
    "NeuronscopeError": "traces.errors",
    "Run": "viewer.run",
    "load": "viewer.run",
    "load_program": "profiler.compiled",
    "profile": "viewer.run",
    "trace": "profiler.compiled",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("neuronscope")
    if name not in _HOMES:
        raise AttributeError(f"module 'neuronscope' has no attribute {name!r}")
    return getattr(import_module(f"neuronscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
