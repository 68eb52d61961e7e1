"""Custom C++ operators."""

from neuronscope.runtime.frontends.pytorch.cpp_operators import load

__all__ = ["load"]
