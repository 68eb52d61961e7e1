"""Where in the model, and where in its source, an operator was called."""

import sys
import traceback
from functools import cache
from itertools import islice
from pathlib import PurePath
from types import FrameType

import torch

from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder

_PLUMBING = ("torch.", "neuronscope.", "contextlib", "<eval_with_key")


@cache
def short_path(filename: str) -> str:
    """Installed code is named from its package on, which is the same on every machine."""
    parts = PurePath(filename).parts
    roots = [index for index, part in enumerate(parts) if part in ("site-packages", "dist-packages")]
    return "/".join(parts[roots[-1] + 1 :]) if roots else filename


def is_model_code(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__") or "torch"
    return name != "torch" and (not name.startswith(_PLUMBING) or name == "neuronscope.runtime.frontends.models.demo")


def is_under_checkpoint() -> bool:
    """Whether `torch.utils.checkpoint` made the module call that is being recorded."""
    nearest = islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in nearest)


def describe_line(frame: FrameType, line: int) -> str:
    return f"{short_path(frame.f_code.co_filename)}:{line}"


class Locations:
    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._paths: dict[torch.nn.Module, str] = {}
        self.stack: list[str] = []
        self.boundary: FrameType | None = None
        """The frame that called the model. Lines outside it are not the model's."""
        self.fixed: tuple[str, str] | None = None
        """The module and line, where they come from an exported program rather than from Python's stack."""

    def adopt(self, module: torch.nn.Module, path: str) -> None:
        for name, child in module.named_modules(prefix=path):
            self._paths.setdefault(child, name)
        self._builder.declare_weights(module, path)

    def path_of(self, module: torch.nn.Module) -> str:
        """A module that no parent holds, as in a plain function, is named for its class, unless it is only a helper."""
        if module not in self._paths:
            if self.module and next(module.parameters(), None) is None:
                return self.module
            self.adopt(module, f"{self.module}.{type(module).__name__}".lstrip("."))
        return self._paths[module]

    @property
    def module(self) -> str:
        return self.fixed[0] if self.fixed else self.stack[-1] if self.stack else ""

    @property
    def source(self) -> str:
        """The innermost line of model code; for a model made of PyTorch's own layers, the layer's line."""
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
