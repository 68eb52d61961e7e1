"""Find where in the model, and where in its source, an operator was called."""

import re
import sys
from functools import cache
from pathlib import PurePath
from types import FrameType

import torch

from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder

_FRAMEWORK_PREFIXES = ("torch.", "neuronscope.", "contextlib", "<eval_with_key")
_DEMO_MODULE = "neuronscope.runtime.frontends.models.demo"


@cache
def short_path(filename: str) -> str:
    """Return the path of installed code from its package on, which is the same on every machine."""
    parts = PurePath(filename).parts
    roots = [index for index, part in enumerate(parts) if part in ("site-packages", "dist-packages")]
    return "/".join(parts[roots[-1] + 1 :]) if roots else filename


def is_model_code(frame: FrameType) -> bool:
    """Return whether a frame belongs to the model, rather than to PyTorch or to the code that records it."""
    return _is_model_module(frame.f_globals.get("__name__"))


@cache
def _is_model_module(name: str | None) -> bool:
    if not name or name == "torch":
        return False
    return not name.startswith(_FRAMEWORK_PREFIXES) or name == _DEMO_MODULE


def describe_line(frame: FrameType, line: int) -> str:
    return f"{short_path(frame.f_code.co_filename)}:{line}"


def model_line_in(stack_trace: str) -> str:
    """Return the innermost line of a stack that an exporter saved, preferring the user's code to PyTorch's."""
    lines = [f"{short_path(file)}:{line}" for file, line in re.findall(r'File "(.+)", line (\d+)', stack_trace)]
    own_lines = [line for line in lines if not line.startswith("torch/")]
    if own_lines:
        return own_lines[-1]
    return lines[-1] if lines else ""


class Locations:
    """Tracks the module path and the source line that the next node of a recording gets."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._paths: dict[torch.nn.Module, str] = {}
        self.stack: list[str] = []
        """The modules with these paths are being called, the innermost last."""
        self.boundary: FrameType | None = None
        """This frame called the model, so lines outside it are not the model's. Code between modules has none."""
        self.fixed: tuple[str, str] | None = None
        """An exported program or a jaxpr sets the module path and line here, since Python's stack cannot show them."""

    def adopt(self, module: torch.nn.Module, path: str) -> None:
        """Give paths under `path` to a module, its submodules and their weights."""
        for name, child in module.named_modules(prefix=path):
            self._paths.setdefault(child, name)
        self._builder.declare_weights(module, path)

    def path_of(self, module: torch.nn.Module) -> str:
        """Return the path of a module that is being called.

        A module that no parent holds, as in a plain function, is named for its class. If it has no parameters and
        another module calls it, it counts as part of that module.
        """
        if module not in self._paths:
            if self.module and next(module.parameters(), None) is None:
                return self.module
            self.adopt(module, f"{self.module}.{type(module).__name__}".lstrip("."))
        return self._paths[module]

    @property
    def module(self) -> str:
        """Return the path of the innermost module that is being called."""
        if self.fixed:
            return self.fixed[0]
        return self.stack[-1] if self.stack else ""

    @property
    def source(self) -> str:
        """Return the innermost line of model code, or the layer's line if the model has only PyTorch's own layers."""
        if self.fixed:
            return self.fixed[1]
        frame: FrameType | None = sys._getframe(1)
        layer_line = ""
        while frame is not None and frame is not self.boundary:
            if is_model_code(frame):
                return describe_line(frame, frame.f_lineno)
            if not layer_line and frame.f_code.co_name == "forward":
                layer_line = describe_line(frame, frame.f_lineno)
            frame = frame.f_back
        return layer_line
