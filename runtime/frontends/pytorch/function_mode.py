"""Intercept PyTorch's Python functions, for what never reaches the operator mode.

A function mode sees each call of a `torch` function or a tensor's method before autograd does. This one handles:

- Reads of values that run no operator, such as `tolist()`, which become guards.
- `detach()` and `.data`, which stop gradients, and assignments to `.data`.
- Composite operators, which autograd would take apart. Autograd is skipped where no real gradient is needed.
  Elsewhere the few operators that must stay whole are recorded from here.
- `flex_attention`, whose arguments include functions.
- The start of a backward pass, and the marks on autograd's nodes that lead from a loss back to its recordings.
"""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.pytorch import (
    OpInfo,
    ShapeOnlyTensor,
    below_autograd,
    composite_info,
    in_jit_trace,
    is_flex_attention,
    op_info,
    without_modes,
)
from neuronscope.runtime.frontends.pytorch.declared import is_declared
from neuronscope.runtime.frontends.pytorch.flex_attention import record_flex_attention
from neuronscope.runtime.frontends.pytorch.operator_mode import OperatorMode
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.traces.errors import CaptureError

_SHARING_METHODS = frozenset((torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__))
_READ_METHODS = _SHARING_METHODS | {
    getattr(torch.Tensor, name) for name in ("tolist", "__float__", "__int__", "__index__")
}
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_LIST_READERS = frozenset((torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor))
_INDEXERS = frozenset((torch.Tensor.__getitem__, torch.Tensor.__setitem__))
_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)

RECORDING_KEY = "neuronscope"
"""Autograd's nodes hold their recording under this metadata key, so it lives as long as a backward pass may need it."""


class FunctionMode(TorchFunctionMode):
    """Works for whichever recording the thread's operator mode is sending to."""

    def __init__(self, operator_mode: OperatorMode) -> None:
        super().__init__()
        self._operator_mode = operator_mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if in_jit_trace():  # A dispatch mode would hide some operators, such as a convolution, from the tracer.
            with without_modes():
                return func(*args, **kwargs)
        recording = self._operator_mode.recording
        if recording is None:
            return func(*args, **kwargs)
        if is_flex_attention(func):
            return record_flex_attention(self._operator_mode, recording, func, args, kwargs)
        is_property = getattr(func, "__name__", "") == "__get__"
        if is_property and func not in _DETACHING:
            return func(*args, **kwargs)
        if func == _SET_DATA and not recording.watching:
            _assign_data(*args)
            return None
        if func in _READ_METHODS or func is torch.Tensor.item:
            with self._operator_mode.sending_to(None):
                zeros = recording.stand_in_for(args[0])
                if zeros is not None:
                    return func(zeros, *args[1:], **kwargs)
        for tensor in _tensors_read_by(func, args, kwargs):
            with self._operator_mode.sending_to(None):
                recording.add_guard(tensor, shares_memory=func in _SHARING_METHODS)
        if _makes_text(func, args):
            with self._operator_mode.sending_to(None):
                recording.add_text_read(args[0])
                return func(*args, **kwargs)

        if func in _BACKWARD:
            if recording.on_backward:
                # The handler's warning counts on being called from this very frame.
                retains_graph = bool(kwargs.get("retain_graph") or kwargs.get("create_graph"))
                recording.on_backward(tensors_in(args[:1]), retains_graph)
            with self._operator_mode.sending_to(None if recording.watching else recording):
                return func(*args, **kwargs)

        # A capture for training needs no autograd either, because the compiler derives the backward pass.
        if torch.is_grad_enabled() and not recording.trains:
            result = self._call_under_autograd(recording, func, types, args, kwargs)
        else:
            with below_autograd():
                result = func(*args, **kwargs)
        if func in _DETACHING and (recording.trains or recording.watching):
            recording.stop_gradient(result)
        return result

    def _call_under_autograd(self, recording: Recording, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        whole_operator = _operator_to_keep_whole(recording, func, kwargs)
        if whole_operator is not None:
            result = self._record_whole(recording, whole_operator, func, args, kwargs)
        elif func is functional.multi_head_attention_forward:
            with self:  # The mode is off inside its own handler, and must see the attention inside this function.
                result = redispatch_function(func, types, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if recording.watching:
            mark_for_backward(tensors_in([result]), recording)
        return result

    def _record_whole(self, recording: Recording, info: OpInfo, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a function with its pieces unrecorded, and record it as the one operator that `info` describes."""
        with self._operator_mode.sending_to(None):
            result = func(*args, **kwargs)
            if func is functional.dropout:
                named = {"input": args[0], "p": kwargs["p"], "train": True}
                mask = torch.empty_like(result, dtype=torch.bool)
                recorded_result = (result, mask)
            else:
                named = dict(zip(info.argument_names, args, strict=False)) | kwargs
                recorded_result = result
            try:
                recording.record_operator(info, named, recorded_result)
            except Exception as error:
                recording.fail(error)
        return result


def mark_for_backward(tensors: list[torch.Tensor], recording: Recording) -> None:
    """Let a backward pass through any of these tensors find the recording that made them."""
    for tensor in tensors:
        if tensor.grad_fn is not None:
            tensor.grad_fn.metadata.setdefault(RECORDING_KEY, recording)  # type: ignore[attr-defined]


def _operator_to_keep_whole(recording: Recording, func: Any, kwargs: dict[str, Any]) -> OpInfo | None:
    """Return the operator to record a function as, if autograd would otherwise take it apart and hide what it is."""
    if recording.watching:
        if func is functional.scaled_dot_product_attention:
            return op_info(torch.ops.aten.scaled_dot_product_attention.default)
        if func is functional.dropout and kwargs.get("training") and kwargs.get("p") and not kwargs.get("inplace"):
            return op_info(torch.ops.aten.native_dropout.default)
    info = composite_info(func)
    return info if info is not None and is_declared(info.name) else None


def _makes_text(func: Any, args: Any) -> bool:
    """Whether a function prints a tensor. Formatting a lone number reads it with an operator instead."""
    if func is torch.Tensor.__format__:
        return bool(args[0].dim())
    return func is torch.Tensor.__repr__ or func is ShapeOnlyTensor.__repr__


def _tensors_read_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors whose values a function reads without running an operator.

    PyTorch reads those in a list as numbers, as in `torch.tensor([x[0], x[1]])` and `y[[x[0], x[1]]]`.
    """
    if func in _READ_METHODS:
        return [args[0]]
    if func in _INDEXERS and isinstance(args[1], tuple):
        items = args[1]
    elif func in _INDEXERS or func in _LIST_READERS:
        items = (*args, *kwargs.values())
    else:
        return []
    return tensors_in(item for item in items if isinstance(item, list | tuple))


def _assign_data(target: torch.Tensor, source: torch.Tensor) -> None:
    """Carry out `target.data = source` as a copy, which is recorded, and is undone after the capture."""
    if target.shape != source.shape or target.dtype != source.dtype:
        raise CaptureError("The model assigns another shape or type to a tensor's .data. Do that before the call.")
    target.detach().copy_(source)
