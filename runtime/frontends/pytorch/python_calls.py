"""What only Python shows: reads of values that leave no operator, composite operators whole, and autograd."""

from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences import pytorch as torch_private
from neuronscope.runtime.fences.pytorch import op_info
from neuronscope.runtime.frontends.pytorch.declared import is_declared
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.traces.errors import CaptureError

if TYPE_CHECKING:
    from neuronscope.runtime.frontends.pytorch.recorder import Recorder

_READ_METHODS = frozenset(
    getattr(torch.Tensor, name)
    for name in ("tolist", "numpy", "__array__", "__dlpack__", "__float__", "__int__", "__index__")
)
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_LIST_READERS = frozenset((torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor))
_INDEXERS = frozenset((torch.Tensor.__getitem__, torch.Tensor.__setitem__))
_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
RECORDING_KEY = "neuronscope"
"""In the metadata of autograd's nodes, which thus keep a recording for just as long as a backward pass may need it."""


def _assign_data(target: torch.Tensor, source: torch.Tensor) -> None:
    """`x.data = y` leaves no operator. As a copy, it is recorded, and is undone after the capture."""
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        raise CaptureError("The model assigns another shape or type to a tensor's .data. Do that before the call.")
    target.detach().copy_(source)


class PythonCalls(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recorder.recording, kwargs or {}
        if recording is None or (getattr(func, "__name__", "") == "__get__" and func not in _DETACHING):
            return func(*args, **kwargs)
        if func == _SET_DATA and not recording.watching:
            return _assign_data(*args)
        self._guard_reads(recording, func, args, kwargs)
        if func in _BACKWARD:
            if recording.on_backward:
                recording.on_backward(
                    tensors_in(args[:1]), bool(kwargs.get("retain_graph") or kwargs.get("create_graph"))
                )
            with self._recorder.sending_to(None if recording.watching else recording):
                return func(*args, **kwargs)
        if torch.is_grad_enabled() and not recording.trains:
            result = self._under_autograd(recording, func, types, args, kwargs)
        else:
            with torch_private.below_autograd():
                result = func(*args, **kwargs)
        if func in _DETACHING and (recording.trains or recording.watching):
            recording.stop_gradient(result)
        return result

    def _guard_reads(self, recording: Recording, func: Any, args: Any, kwargs: Any) -> None:
        read = [args[0]] if func in _READ_METHODS else []
        if func in _LIST_READERS or func in _INDEXERS:
            items = args[1] if func in _INDEXERS and isinstance(args[1], tuple) else (*args, *kwargs.values())
            read = tensors_in(item for item in items if isinstance(item, list | tuple))
        for tensor in read:
            with self._recorder.sending_to(None):
                recording.guard(tensor)

    def _under_autograd(self, recording: Recording, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Autograd takes composite operators apart before the recorder sees them, so some are recorded from here."""
        is_dropout = (
            func is functional.dropout and kwargs.get("training") and kwargs.get("p") and not kwargs.get("inplace")
        )
        info = torch_private.composite_info(func)
        if func is functional.scaled_dot_product_attention and recording.watching:
            info = op_info(torch.ops.aten.scaled_dot_product_attention.default)
        elif is_dropout and recording.watching:
            info = op_info(torch.ops.aten.native_dropout.default)
        elif info and not is_declared(info.name):
            info = None
        if info:
            with self._recorder.sending_to(None):
                made = result = func(*args, **kwargs)
                named = dict(zip(info.argument_names, args, strict=False)) | kwargs
                if is_dropout:
                    named, made = (
                        {"input": args[0], "p": kwargs["p"], "train": True},
                        (result, torch.empty_like(result, dtype=torch.bool)),
                    )
                try:
                    recording.after(info, named, made)
                except Exception as error:
                    recording.fail(error)
        elif func is functional.multi_head_attention_forward:  # To see the attention inside it.
            with self:
                result = redispatch_function(func, types, args, kwargs)
        else:
            result = func(*args, **kwargs)
        for tensor in tensors_in([result]) if recording.watching else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata.setdefault(RECORDING_KEY, recording)  # type: ignore[attr-defined]
        return result
