"""Point PyTorch's warnings at the line that called it.

PyTorch blames a warning on the function's caller, and under a recording that caller is one of the modes.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch.overrides import handle_torch_function

from neuronscope.runtime.frontends.pytorch.function_mode import FunctionMode

_GO_BETWEENS = ("neuronscope.", "torch.overrides", "torch._ops")
_REGISTRY = "__warningregistry__"
"""Python remembers in this global which of a module's lines have warned."""


def _caller_and_added_frames(frame: FrameType | None) -> tuple[FrameType | None, list[FrameType]]:
    """Return the frame that called the intercepted function, and those that have been entered since."""
    stack = []
    depth = 0
    while frame is not None:
        stack.append(frame)
        if frame.f_code is FunctionMode.__torch_function__.__code__:
            depth = len(stack)
        elif frame.f_code is handle_torch_function.__code__ and depth == len(stack) - 1:
            depth += 2  # A function that is written in Python hands itself over, so its own frame is there too.
        frame = frame.f_back
    return (stack[depth] if 0 < depth < len(stack) else None), stack[:depth]


@contextmanager
def warnings_at_the_caller() -> Iterator[None]:
    """Issue such a warning again from the caller's line, so that filters and "once a line" work as they do alone."""
    show = warnings.showwarning

    def relocate(message: Any, category: Any, filename: str, lineno: int, *rest: Any, **named: Any) -> None:
        caller, added = _caller_and_added_frames(sys._getframe())
        blamed = next((frame for frame in added if frame.f_code.co_filename == filename), None)
        is_misplaced = blamed is not None and blamed.f_globals.get("__name__", "").startswith(_GO_BETWEENS)
        if caller is None or blamed is None or not is_misplaced or caller.f_code.co_filename == filename:
            show(message, category, filename, lineno, *rest, **named)
            return
        blamed.f_globals.pop(_REGISTRY, None)  # Otherwise, the same warning from another line would be dropped.
        module, registry = caller.f_globals.get("__name__"), caller.f_globals.setdefault(_REGISTRY, {})
        warnings.warn_explicit(message, category, caller.f_code.co_filename, caller.f_lineno, module, registry)

    warnings.showwarning = relocate
    try:
        yield
    finally:
        if warnings.showwarning is relocate:  # The script may have set its own.
            warnings.showwarning = show
