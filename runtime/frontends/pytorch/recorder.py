"""Turn recording on and off for a thread.

The outermost `recording_to` of a thread installs three hooks: the operator mode, the function mode, and an observer
of module calls. An inner `recording_to` or `not_recording` only changes the recording that those hooks send to.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from neuronscope.runtime.fences.dynamo import leaving_modes
from neuronscope.runtime.fences.pytorch import (
    ModuleCalls,
    ModuleObserver,
    in_backward_pass,
    in_jit_trace,
)
from neuronscope.runtime.frontends.pytorch.function_mode import FunctionMode
from neuronscope.runtime.frontends.pytorch.operator_mode import OperatorMode
from neuronscope.runtime.frontends.pytorch.recording import Recording


class _ThisThread(threading.local):
    mode: OperatorMode | None = None
    function_mode: FunctionMode | None = None


_thread = _ThisThread()

top_level_handlers: list[ModuleObserver] = []
"""The last handler takes each module call, on any thread, that is not part of a call being recorded."""


def current_recording() -> Recording | None:
    return _thread.mode.recording if _thread.mode else None


@contextmanager
def recording_to(recording: Recording) -> Iterator[OperatorMode]:
    """Record this thread's operators. Recordings nest, and only the innermost one gets the operators."""
    if _thread.mode is not None:
        with _thread.mode.sending_to(recording):
            yield _thread.mode
        return
    mode = OperatorMode()
    function_mode = FunctionMode(mode)
    _thread.mode, _thread.function_mode = mode, function_mode
    try:
        with ModuleCalls.observed_by(_on_module_call), mode.sending_to(recording), mode, function_mode:
            yield mode
    finally:
        _thread.mode = None


@contextmanager
def not_recording() -> Iterator[None]:
    """Keep the project's own tensor work out of the user's profile."""
    if _thread.mode is None:
        yield
    else:
        with _thread.mode.sending_to(None):
            yield


@contextmanager
def without_hooks() -> Iterator[None]:
    """Take this thread's hooks off altogether. `torch.compile` compiles nothing under them, even if they are paused."""
    mode, function_mode = _thread.mode, _thread.function_mode
    if mode is None or function_mode is None:
        yield
        return
    _thread.mode = None
    try:
        with leaving_modes(mode, function_mode):
            yield
    finally:
        _thread.mode, _thread.function_mode = mode, function_mode


def _on_module_call(call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """Track the module's path if it is part of a call being recorded. Otherwise offer it to the top-level handler."""
    mode = _thread.mode
    recording = mode.recording if mode else None
    if recording is not None and recording.locations.boundary is not None:
        recording.locations.stack.append(recording.locations.path_of(module))
        try:
            return call(module, *args, **kwargs)
        finally:
            recording.locations.stack.pop()

    if in_jit_trace():  # Sizes are tensors in such a trace, and nothing is run for its result.
        with not_recording():
            return call(module, *args, **kwargs)
    is_paused = mode is not None and recording is None
    if is_paused and isinstance(module, torch.jit.ScriptModule):
        with without_hooks():  # TorchScript's optimizer fails under any mode, even one that only passes operators on.
            return call(module, *args, **kwargs)
    if top_level_handlers and not is_paused and not in_backward_pass():
        return top_level_handlers[-1](call, module, args, kwargs)
    return call(module, *args, **kwargs)


def _stop_in_child() -> None:
    """Stop recording in a forked worker, such as a data loader's, which has no way to report what it records."""
    top_level_handlers.clear()
    if _thread.mode is not None:
        _thread.mode.recording = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
