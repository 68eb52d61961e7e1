"""Record each ATen operator that runs, and each tensor value that Python reads."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from neuronscope.runtime.capture import torch_private
from neuronscope.runtime.capture.builder import GraphBuilder
from neuronscope.runtime.capture.declared import declared_for, is_declared
from neuronscope.runtime.capture.locations import Locations
from neuronscope.runtime.capture.shape_only import ShapeRunner, UnknownValueError, attention_layout, tensors_in
from neuronscope.runtime.capture.torch_private import DispatchMode, OpInfo, op_info
from neuronscope.runtime.executor.kernels import digest, run_as_eager
from neuronscope.runtime.graph import Node, Trait, View
from neuronscope.traces.errors import CaptureError

# Composite operators whose pieces would hide what they are, or would differ from one CPU to the next.
_KEPT_WHOLE = frozenset(
    f"aten.{name}"
    for group in (
        "linear matmul bilinear scaled_dot_product_attention lstm gru rnn_tanh rnn_relu",
        "layer_norm rms_norm batch_norm group_norm instance_norm",
        "max_pool1d max_pool2d max_pool3d one_hot embedding_bag",
    )
    for name in group.split()
)
# PyTorch reads these arguments' values in C++, where no operator shows it.
_READ_IN_CPP = {
    "aten._pack_padded_sequence": "lengths",
    "aten._pad_packed_sequence": "batch_sizes",
    "aten.tensor_split": "tensor_indices_or_sections",
}
_READ_METHODS = frozenset(
    getattr(torch.Tensor, name)
    for name in ("tolist", "numpy", "__array__", "__dlpack__", "__float__", "__int__", "__index__")
)
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_LIST_READERS = frozenset((torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor))
_INDEXERS = frozenset((torch.Tensor.__getitem__, torch.Tensor.__setitem__))
# Views that carry a lazy flag, which strides cannot express.
_MADE_PHYSICAL = {"aten._conj": torch.conj_physical, "aten._neg_view": torch.neg}
_TRAITS: dict[str, Trait] = {
    "pointwise": "pointwise",
    "nondeterministic_seeded": "random",
    "dynamic_output_shape": "dynamic",
}


class Recording:
    """One graph in the making."""

    def __init__(self, builder: GraphBuilder, *, watching: bool = False, shapes: ShapeRunner | None = None) -> None:
        self.builder = builder
        self.locations = Locations(builder)
        self.shapes = shapes
        self.watching = watching
        """The user's own program is running: its results must not change, and a failure to record must not stop it."""
        self.failure: Exception | None = None

    def run(self, func: Any, info: OpInfo, named: dict[str, Any]) -> Any:
        if self.shapes is not None:
            result = self.shapes.run(func, info, named)
        else:
            result = func(**named) if self.watching else run_as_eager(func, info.name, named)
        if info.name == "aten.scaled_dot_product_attention" and not isinstance(result, torch_private.Ghost):
            strides = attention_layout(named["query"], tuple(result.shape))
            result = result.new_empty_strided(result.shape, strides).copy_(result)
        return result

    def fail(self, error: Exception) -> None:
        if not self.watching:
            raise error
        self.failure = error

    def before(self, info: OpInfo, named: dict[str, Any]) -> None:
        for tensor in tensors_in(named.get(name) for name in _mutated(info, named)):
            self.builder.before_write(tensor)

    def after(self, info: OpInfo, named: dict[str, Any], result: Any) -> None:
        builder = self.builder
        results = list(result) if isinstance(result, list | tuple) else [result]
        if info.name == "aten.resize_":
            return self._resized(named["self"])
        if "out" in info.mutates:
            self._resized(named["out"])
        if info.is_view:
            for tensor in tensors_in(named.values()):
                if not builder.knows_storage(tensor):
                    builder.view(tensor)
            return None
        arguments = {name: builder.encode(value) for name, value in named.items()}
        outputs = tuple(
            builder.allocate(item) if is_new else None
            for item, is_new in [
                (item, isinstance(item, torch.Tensor) and not builder.knows_storage(item)) for item in results
            ]
        )
        read = [item for item in results if isinstance(item, bool | int | float | complex)]
        traits = tuple(trait for tag, trait in _TRAITS.items() if tag in info.tags and _has_trait(tag, info, named))
        mutates = _mutated(info, named)
        if result is None and not mutates:
            traits = ("executor",)
        if any(outputs) or mutates or read or result is None:
            fields = {
                "overload": info.overload,
                "mutates": mutates,
                "traits": traits,
                "declared": declared_for(info, named),
            }
            self.add(info.name, arguments, outputs, result=repr(read) if read else None, **fields)
        return None

    def add(self, op: str, arguments: dict[str, Any], outputs: tuple[View | None, ...] = (), **fields: Any) -> None:
        where = self.locations
        self.builder.nodes.append(Node(op, arguments, outputs, module=where.module, source=where.source, **fields))

    def _resized(self, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and self.builder.find(tensor) is None:
            view = self.builder.allocate(tensor)
            self.add("aten.empty", {"size": view.shape}, (view,), overload="memory_format")

    def literal(self, tensor: torch.Tensor) -> None:
        """`torch.tensor(...)` makes a fresh tensor on each call, which the model may then update."""
        constant: View = self.builder.view(tensor if self.watching else tensor.clone())
        if not self.watching:
            self.add("aten.clone", {"self": constant}, (self.builder.allocate(tensor),))

    def guard(self, tensor: torch.Tensor) -> None:
        if self.watching:
            return
        if self.shapes is not None and self.shapes.is_unknown(tensor):
            raise UnknownValueError("reads the value of a tensor")
        with not_recording():
            self.add("neuronscope.digest", {"self": self.builder.view(tensor)}, result=repr([digest(tensor)]))


def _has_trait(tag: str, info: OpInfo, named: dict[str, Any]) -> bool:
    """A tag covers every use of an operator, but attention is random only with dropout, and so on."""
    if tag == "nondeterministic_seeded" and ("dropout_p" in info.argument_names or "dropout" in named):
        return bool(named.get("dropout_p") or (named.get("dropout") and named.get("train")))
    if tag == "dynamic_output_shape" and info.name in ("aten.one_hot", "aten.repeat_interleave"):
        return named.get("num_classes", -1) == -1 and named.get("output_size") is None
    if tag == "dynamic_output_shape" and info.name == "aten.index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(named["indices"]))
    return True


def _mutated(info: OpInfo, named: dict[str, Any]) -> tuple[str, ...]:
    if info.is_view:
        return ()
    # The schemas of the norms do not say that they update their running statistics.
    if named.get("running_mean") is not None and (named.get("training") or named.get("use_input_stats")):
        return "running_mean", "running_var"
    return tuple(name for name in info.mutates if named.get(name) is not None)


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


def _assign_data(target: torch.Tensor, source: torch.Tensor) -> None:
    """`x.data = y` leaves no operator. As a copy, it is recorded, and is undone after the capture."""
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        raise CaptureError("The model assigns another shape or type to a tensor's .data. Do that before the call.")
    target.detach().copy_(source)


class _PythonCalls(TorchFunctionMode):
    """Sees the reads of values that leave no operator, and lets composite operators arrive whole."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recorder.recording, kwargs or {}
        if recording is None or getattr(func, "__name__", "") == "__get__":
            return func(*args, **kwargs)
        if func == _SET_DATA and not recording.watching:
            return _assign_data(*args)
        if func in _READ_METHODS:
            recording.guard(args[0])
        elif func in _LIST_READERS or func in _INDEXERS:
            items = args[1] if func in _INDEXERS and isinstance(args[1], tuple) else (*args, *kwargs.values())
            for tensor in tensors_in(item for item in items if isinstance(item, list | tuple)):
                recording.guard(tensor)
        if torch.is_grad_enabled() and (info := torch_private.composite_info(func)) and is_declared(info.name):
            # Autograd would run its kernel before the recorder sees it, and C++ leaves no operators behind.
            with not_recording():
                result = func(*args, **kwargs)
                recording.after(info, dict(zip(info.argument_names, args, strict=False)) | kwargs, result)
            return result
        if torch.is_grad_enabled() or func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return func(*args, **kwargs)
        with torch_private.below_autograd():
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
        with observed, recorder.sending_to(recording), recorder, _PythonCalls(recorder):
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
