"""Every use of a private PyTorch API, so that an upgrade has one file to check."""

import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from types import FrameType
from typing import Any, ClassVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch, _pytree
from torch.utils.checkpoint import checkpoint, noop_context_fn

_CPU = torch.device("cpu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CHECKPOINT_CODE = inspect.unwrap(checkpoint).__code__
_REENTRANT_CHECKPOINT = "CheckpointFunction.forward"
"""Other libraries' copies of PyTorch's reentrant checkpoint have this name too."""

map_tensors = _pytree.tree_map_only


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """The base of a context manager whose `__torch_dispatch__` is handed each operator that runs inside it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled while recording, and the wrapper would slow every operator.

    def reenter(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` from inside the handler with the mode on again, so that it sees the function's operators."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def expand(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a composite operator so that the mode sees the operators that it is made of."""
        return self.reenter(func._op_dk, _COMPOSITE, *args, **kwargs)


@dataclass(frozen=True, slots=True)
class OpInfo:
    """What PyTorch's schema and dispatcher say about one overload of an operator."""

    name: str
    overload: str
    argument_names: tuple[str, ...]
    defaults: tuple[Any, ...]
    mutates: tuple[str, ...]
    """The operator writes to the arguments with these names."""
    is_composite: bool
    """A composite operator is written in terms of other operators, and has no CPU kernel of its own."""
    is_view: bool
    tags: frozenset[str]


@cache
def op_info(func: Any) -> OpInfo:
    schema = func._schema
    tags = frozenset(tag.name for tag in func.tags)
    returns_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    return OpInfo(
        name=schema.name.replace("::", "."),
        overload=schema.overload_name or "default",
        argument_names=tuple(argument.name for argument in schema.arguments),
        defaults=tuple(argument.default_value for argument in schema.arguments),
        mutates=tuple(item.name for item in schema.arguments if item.alias_info and item.alias_info.is_write),
        is_composite=_is_composite(func.name()),
        is_view=returns_view or "inplace_view" in tags,
        tags=tags,
    )


def _is_composite(name: str) -> bool:
    if not torch._C._dispatch_has_kernel(name):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(name, _COMPOSITE) and not has_kernel(name, "CPU")


def composite_info(func: Any) -> OpInfo | None:
    """Describe `func` if it is a composite operator of `torch.ops`. Return None for any other function."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, "default", None)
    if not isinstance(func, torch._ops.OpOverload):
        return None
    info = op_info(func)
    return info if info.is_composite else None


def has_shape_function(func: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "Meta"))


def find_operator(op: str, overload: str) -> Callable[..., Any] | None:
    """Return an operator that the dispatcher knows, or None.

    The dispatcher is asked first because other attributes of `torch.ops` load libraries and import modules.
    """
    name = op.replace(".", "::", 1)
    if overload != "default":
        name += f".{overload}"
    if not (re.fullmatch(r"\w+::\w+(\.\w+)?", name) and torch._C._dispatch_has_kernel(name)):
        return None
    found: Callable[..., Any] = attrgetter(f"{op}.{overload}")(torch.ops)
    return found if isinstance(found, torch._ops.OpOverload) else None


def argument_types(func: Any) -> dict[str, tuple[str, bool]]:
    """Return each argument's type in the schema, such as `Optional[Tensor]`, and whether it may be left out."""
    takes_numbers = torch._C._should_allow_numbers_as_tensors(func._schema.name.partition("::")[2])
    types = {}
    for argument in func._schema.arguments:
        type_name = str(argument.real_type)
        if takes_numbers and type_name == "Tensor":
            type_name = "number"
        types[argument.name] = (type_name, argument.has_default_value())
    return types


def registered_operators() -> set[str]:
    """Return the name of every operator that the dispatcher knows, such as `aten.add`."""
    return {name.partition(".")[0].replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}


def operator_name(op: Any) -> str:
    """Return a name like `mylib.relu` for text, one of `torch.ops`, or what `torch.library.custom_op` returns."""
    name = str(getattr(op, "_opoverload", op)).strip().removeprefix("torch.ops.")
    return ".".join(name.replace("::", ".").split(".")[:2])


def is_higher_order(func: Any) -> bool:
    """Return whether the operator takes functions as arguments, as `torch.cond` does."""
    return isinstance(func, torch._ops.HigherOrderOperator)


def is_flex_attention(func: Any) -> bool:
    return is_higher_order(func) and func.name() == "flex_attention"


@dataclass(frozen=True, slots=True)
class FlexCall:
    """What `flex_attention` passes to its operator."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    score_mod: Callable[..., Any]
    mask_mod: Callable[..., Any]
    partial_blocks: torch.Tensor
    """For each block of queries, this counts the blocks of keys that the mask hides in part."""
    full_blocks: torch.Tensor | None
    key_block_size: int


def flex_call(query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, scale: float, *rest: Any) -> FlexCall:
    """Name the operator's arguments. The block mask comes as the result of `BlockMask.as_tuple`."""
    _, _, partial_blocks, _, full_blocks, *_, key_block_size, mask_mod = block_mask
    return FlexCall(query, key, value, scale, score_mod, mask_mod, partial_blocks, full_blocks, key_block_size)


def below_autograd() -> AbstractContextManager[None]:
    """Skip autograd, which would take composite operators apart before a dispatch mode sees them."""
    return torch._C._AutoDispatchBelowAutograd()


@contextmanager
def without_modes() -> Iterator[None]:
    """Turn all function and dispatch modes off. Even modes that only pass an operator on cost two calls into Python."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Return whether the forward method of a custom `autograd.Function` is running.

    Autograd is off inside such a method, but its result has a gradient all the same.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_jit_trace() -> bool:
    return bool(torch._C._get_tracing_state())


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def checkpoint_frame() -> FrameType | None:
    """Return the frame of the outermost checkpointed call that is running, for which PyTorch has no API."""
    outermost = None
    for frame in _frames():
        if frame.f_code is _CHECKPOINT_CODE or frame.f_code.co_qualname == _REENTRANT_CHECKPOINT:
            outermost = frame
    return outermost


def has_checkpoint_policy(frame: FrameType) -> bool:
    """Return whether the checkpointed call with this frame was given a `context_fn`."""
    return frame.f_locals.get("context_fn", noop_context_fn) is not noop_context_fn


def in_gradient_clipping() -> bool:
    """Return whether a function such as `clip_grad_norm_` is running."""
    return any(frame.f_globals is vars(torch.nn.utils.clip_grad) for frame in _frames())


def version_of(tensor: torch.Tensor) -> int:
    """Return a counter that grows with each in-place change of the tensor."""
    return 0 if tensor.is_inference() else int(tensor._version)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Return each dictionary in which a module may keep a tensor of its own."""
    tables = module._parameters, module._buffers, vars(module)
    return tuple(table for table in tables if isinstance(table, dict))  # A scripted module keeps its own in C++.


def forward_hooks(module: torch.nn.Module) -> dict[Any, Any]:
    """Return the dictionary in which a module keeps the hooks that run after it."""
    return module._forward_hooks


class ShapeOnlyTensor(torch.Tensor):
    """A tensor with a shape and no storage, which says that it is on the CPU.

    Models notice fake and meta tensors and take other paths. They do not notice these.
    """

    storage_key: object
    """Tensors that would share memory, if they had any, have equal keys."""
    is_trainable = False
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def make(shape: Any, strides: Any, offset: Any, dtype: torch.dtype, storage_key: object) -> "ShapeOnlyTensor":
        made = torch.Tensor._make_wrapper_subclass(ShapeOnlyTensor, shape, strides, offset, dtype=dtype, device=_CPU)
        made.storage_key = storage_key
        return made

    @staticmethod
    def of(tensor: torch.Tensor) -> "ShapeOnlyTensor":
        """Return a stand-in for `tensor`, with the same layout and storage key."""
        stand_in = ShapeOnlyTensor.make(
            tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, storage_key(tensor)
        )
        stand_in.is_trainable = tensor.requires_grad
        stand_in._is_param = isinstance(tensor, torch.nn.Parameter)  # `isinstance(x, Parameter)` reads this flag.
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} needs the values of a shape-only tensor")

    def __repr__(self) -> str:  # type: ignore[override]
        if torch.overrides.has_torch_function((self,)):  # A function mode must see it, as it does for a real tensor.
            return str(torch.overrides.handle_torch_function(ShapeOnlyTensor.__repr__, (self,), self))
        return f"<shape-only tensor {list(self.shape)}>"


def restride(tensor: torch.Tensor, shape: Any, strides: Any, offset: int) -> None:
    """Change a tensor's shape in place, even if it has no storage."""
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(shape, strides, offset)


def storage_key(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors that share memory. It keeps no data alive, and is never used again."""
    return tensor.storage_key if isinstance(tensor, ShapeOnlyTensor) else StorageWeakRef(tensor.untyped_storage())


ModuleObserver = Callable[[Callable[..., Any], torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]
"""An observer takes PyTorch's own `Module.__call__`, the module, and the arguments, and must make the call."""


class ModuleCalls:
    """Routes every module call through an observer, and keeps PyTorch's fused fast paths from hiding layers.

    It replaces `Module.__call__` for as long as any thread needs it. Global forward hooks would not do: they see no
    keyword arguments, and miss the exit on Ctrl-C.
    """

    _lock = threading.Lock()
    _users = 0
    _original_call: ClassVar[Any]
    _observer: ClassVar[Any]
    _is_lifted = False
    _was_fastpath_enabled: ClassVar[bool]

    @classmethod
    @contextmanager
    def observed_by(cls, observer: ModuleObserver) -> Iterator[None]:
        cls._observer = observer
        cls._change(users=1)
        try:
            yield
        finally:
            cls._change(users=-1)

    @classmethod
    @contextmanager
    def unobserved(cls) -> Iterator[None]:
        """Put PyTorch's own `Module.__call__` back for a while, on all threads. The fast paths stay off."""
        cls._is_lifted = True
        cls._change(users=1)
        try:
            yield
        finally:
            cls._is_lifted = False
            cls._change(users=-1)

    @classmethod
    def _change(cls, *, users: int) -> None:
        with cls._lock:
            if cls._users == 0:
                cls._original_call = torch.nn.Module.__call__
                cls._was_fastpath_enabled = torch.backends.mha.get_fastpath_enabled()
            cls._users += users
            if cls._users:
                cls._install()
            else:
                cls._uninstall()

    @classmethod
    def _install(cls) -> None:
        original_call = cls._original_call

        def observed_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return cls._observer(original_call, module, args, kwargs)

        torch.nn.Module.__call__ = original_call if cls._is_lifted else observed_call  # type: ignore[method-assign]
        torch.backends.mha.set_fastpath_enabled(False)

    @classmethod
    def _uninstall(cls) -> None:
        torch.nn.Module.__call__ = cls._original_call  # type: ignore[method-assign]
        torch.backends.mha.set_fastpath_enabled(cls._was_fastpath_enabled)
