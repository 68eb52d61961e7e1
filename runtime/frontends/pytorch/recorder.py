"""Send each ATen operator that runs to the current recording."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences import pytorch as torch_private
from neuronscope.runtime.fences.pytorch import DispatchMode, op_info
from neuronscope.runtime.frontends.pytorch.declared import is_declared
from neuronscope.runtime.frontends.pytorch.locations import is_under_checkpoint
from neuronscope.runtime.frontends.pytorch.python_calls import PythonCalls
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.traces.errors import CaptureError

# Composite operators whose pieces would hide what they are, or would differ from one CPU to the next.
_KEPT_WHOLE = frozenset(
    f"aten.{name}"
    for group in (
        "linear matmul bilinear scaled_dot_product_attention lstm gru rnn_tanh rnn_relu",
        "layer_norm rms_norm batch_norm group_norm instance_norm",
        "max_pool1d max_pool2d max_pool3d one_hot embedding_bag isfinite",
    )
    for name in group.split()
)
# PyTorch reads these arguments' values in C++, where no operator shows it.
_READ_IN_CPP = {
    "aten._pack_padded_sequence": "lengths",
    "aten._pad_packed_sequence": "batch_sizes",
    "aten.tensor_split": "tensor_indices_or_sections",
}
# Views that carry a lazy flag, which strides cannot express.
_MADE_PHYSICAL = {"aten._conj": torch.conj_physical, "aten._neg_view": torch.neg}


class Recorder(DispatchMode):
    """Sends one thread's operators to its current recording, if it has one."""

    def __init__(self) -> None:
        super().__init__()
        self.recording: Recording | None = None

    @contextmanager
    def sending_to(self, recording: Recording | None) -> Iterator[None]:
        earlier, self.recording = self.recording, recording
        try:
            yield
        finally:
            self.recording = earlier

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self.recording, kwargs or {}
        if recording is None or recording.failure or torch_private.in_backward_pass() or torch_private.in_jit_trace():
            return func(*args, **kwargs)
        if torch_private.is_higher_order(func):
            return self._control_flow(recording, func, args, kwargs)
        info = op_info(func)
        if info.name.startswith(("prim.", "profiler.")):
            return func(*args, **kwargs)
        named = dict(zip(info.argument_names, args, strict=False)) | kwargs
        if info.name in _READ_IN_CPP:
            for tensor in tensors_in([named.get(_READ_IN_CPP[info.name])]):
                recording.guard(tensor)
        if info.name == "aten.dropout" and named["train"] and named["p"] and not recording.watching:
            return self.reenter(torch.native_dropout, *args)[0]  # One pass and a mask of bytes, as on an accelerator.
        if info.is_composite and info.name not in _KEPT_WHOLE and not is_declared(info.name):
            return self.expand(func, args, kwargs)
        if info.name in _MADE_PHYSICAL and not recording.watching:
            return self.reenter(_MADE_PHYSICAL[info.name], *args)
        try:
            if info.name == "aten.lift_fresh":
                recording.literal(args[0])
                return args[0]
            if info.mutates or "running_mean" in named:
                recording.before(info, named)
        except Exception as error:
            recording.fail(error)
        result = recording.run(func, info, named)
        try:
            recording.after(info, named, result)
        except Exception as error:
            recording.fail(error)
        return result

    def _control_flow(self, recording: Recording, func: Any, args: Any, kwargs: Any) -> Any:
        """Branches and loops are recorded as they ran, with their conditions as guards."""
        if func.name() == "cond":
            predicate, if_true, if_false, operands = args
            return self.reenter(if_true if self.reenter(bool, predicate) else if_false, *operands)
        if func.name() == "while_loop":
            condition, body, carried, more = args
            while self.reenter(bool, self.reenter(condition, *carried, *more)):
                carried = self.reenter(body, *carried, *more)
            return tuple(carried)
        recording.fail(CaptureError(f"The operator {func.name()} cannot be recorded. Write it with plain operators."))
        return func(*args, **kwargs)


class _ThisThread(threading.local):
    recorder: Recorder | None = None


_thread = _ThisThread()
TopLevelHandler = Callable[[Callable[..., Any], torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]
top_level_handlers: list[TopLevelHandler] = []
"""The last one takes each module call, on any thread, that is not part of a call being recorded."""


def _on_module_call(call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    recorder = _thread.recorder
    recording = recorder.recording if recorder else None
    if recording is None or recording.locations.boundary is None:
        is_paused = recorder is not None and recording is None
        if torch_private.in_jit_trace():  # Sizes are tensors there, and nothing is run for its result.
            with not_recording():
                return call(module, *args, **kwargs)
        if top_level_handlers and not is_paused and not torch_private.in_backward_pass():
            return top_level_handlers[-1](call, module, args, kwargs)
        return call(module, *args, **kwargs)
    recording.is_checkpointed |= recording.watching and is_under_checkpoint()
    recording.locations.stack.append(recording.locations.path_of(module))
    try:
        return call(module, *args, **kwargs)
    finally:
        recording.locations.stack.pop()


@contextmanager
def recording_to(recording: Recording) -> Iterator[Recorder]:
    """Record this thread's operators. Recordings nest: the innermost takes all."""
    if _thread.recorder is not None:
        with _thread.recorder.sending_to(recording):
            yield _thread.recorder
        return
    recorder = _thread.recorder = Recorder()
    try:
        observed = torch_private.ModuleCalls.observed_by(_on_module_call)
        with observed, recorder.sending_to(recording), recorder, PythonCalls(recorder):
            yield recorder
    finally:
        _thread.recorder = None


@contextmanager
def not_recording() -> Iterator[None]:
    """Keep the project's own tensor work out of the user's profile."""
    if _thread.recorder is None:
        yield
    else:
        with _thread.recorder.sending_to(None):
            yield


def _stop_in_child() -> None:
    """A forked worker, such as a data loader's, has no way to report what it would record."""
    top_level_handlers.clear()
    if _thread.recorder is not None:
        _thread.recorder.recording = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)


def current_recording() -> Recording | None:
    return _thread.recorder.recording if _thread.recorder else None
