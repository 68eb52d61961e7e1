"""Custom C++ operators."""

from neuronscope.runtime.custom_op import load

__all__ = ["load"]
