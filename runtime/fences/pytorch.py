"""Every use of a private PyTorch API, so that an upgrade has one file to check."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch, _pytree

_CPU = torch.device("cpu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

map_tensors = _pytree.tree_map_only


class DispatchMode(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled while recording, and the wrapper would slow every operator.

    def reenter(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` from inside the handler, and see the operators that it runs."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def expand(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.reenter(func._op_dk, _COMPOSITE, *args, **kwargs)


@dataclass(frozen=True, slots=True)
class OpInfo:
    name: str
    overload: str
    argument_names: tuple[str, ...]
    defaults: tuple[Any, ...]
    mutates: tuple[str, ...]
    is_composite: bool
    is_view: bool
    tags: frozenset[str]


@cache
def op_info(func: Any) -> OpInfo:
    schema, tags = func._schema, frozenset(tag.name for tag in func.tags)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    registered = torch._C._dispatch_has_kernel(func.name())
    returns_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    return OpInfo(
        name=schema.name.replace("::", "."),
        overload=schema.overload_name or "default",
        argument_names=tuple(argument.name for argument in schema.arguments),
        defaults=tuple(argument.default_value for argument in schema.arguments),
        mutates=tuple(item.name for item in schema.arguments if item.alias_info and item.alias_info.is_write),
        is_composite=registered and has_kernel(func.name(), _COMPOSITE) and not has_kernel(func.name(), "CPU"),
        is_view=returns_view or "inplace_view" in tags,
        tags=tags,
    )


def composite_info(func: Any) -> OpInfo | None:
    """Where `func` is one of `torch.ops`, with one kernel for all devices."""
    func = getattr(func, "default", None) if isinstance(func, torch._ops.OpOverloadPacket) else func
    return op_info(func) if isinstance(func, torch._ops.OpOverload) and op_info(func).is_composite else None


def has_shape_function(func: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "Meta"))


def find_operator(op: str, overload: str) -> Callable[..., Any] | None:
    """Only what the dispatcher knows. Other attributes of `torch.ops` load libraries and import modules."""
    name = op.replace(".", "::", 1) + f".{overload}" * (overload != "default")
    if not (re.fullmatch(r"\w+::\w+(\.\w+)?", name) and torch._C._dispatch_has_kernel(name)):
        return None
    found: Callable[..., Any] = attrgetter(f"{op}.{overload}")(torch.ops)
    return found if isinstance(found, torch._ops.OpOverload) else None


def argument_types(func: Any) -> dict[str, tuple[str, bool]]:
    """Each argument's type in the schema, such as `Optional[Tensor]`, and whether it may be left out."""
    takes_numbers = torch._C._should_allow_numbers_as_tensors(func._schema.name.partition("::")[2])
    kinds = {item.name: (str(item.real_type), item.has_default_value()) for item in func._schema.arguments}
    return {
        name: ("number" if takes_numbers and kind == "Tensor" else kind, optional)
        for name, (kind, optional) in kinds.items()
    }


def registered_operators() -> set[str]:
    return {name.partition(".")[0].replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}


def operator_name(op: Any) -> str:
    """Such as `mylib.relu`, from text, one of `torch.ops`, or what `torch.library.custom_op` returns."""
    name = str(getattr(op, "_opoverload", op)).strip().removeprefix("torch.ops.")
    return ".".join(name.replace("::", ".").split(".")[:2])


def is_higher_order(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


def below_autograd() -> AbstractContextManager[None]:
    """Autograd takes composite operators apart before a dispatch mode sees them. Below it they arrive whole."""
    return torch._C._AutoDispatchBelowAutograd()


@contextmanager
def without_modes() -> Iterator[None]:
    """Even a mode that only passes an operator on costs two trips through Python."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """The forward of a custom `autograd.Function` runs without autograd, and has a gradient all the same."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_jit_trace() -> bool:
    return bool(torch._C._get_tracing_state())


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each in-place change."""
    return 0 if tensor.is_inference() else int(tensor._version)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Each dictionary in which a module may keep a tensor of its own."""
    tables = module._parameters, module._buffers, vars(module)
    return tuple(table for table in tables if isinstance(table, dict))  # A scripted module keeps its own in C++.


class ShapeOnlyTensor(torch.Tensor):
    """A tensor with a shape and no storage, which says that it is on the CPU.

    Models notice fake and meta tensors and take other paths. They do not notice these.
    """

    storage_key: object
    is_trainable = False
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def make(shape: Any, strides: Any, offset: Any, dtype: torch.dtype, storage_key: object) -> "ShapeOnlyTensor":
        ghost = torch.Tensor._make_wrapper_subclass(ShapeOnlyTensor, shape, strides, offset, dtype=dtype, device=_CPU)
        ghost.storage_key = storage_key
        return ghost

    @staticmethod
    def of(tensor: torch.Tensor) -> "ShapeOnlyTensor":
        ghost = ShapeOnlyTensor.make(
            tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, storage_key(tensor)
        )
        ghost.is_trainable = tensor.requires_grad
        ghost._is_param = isinstance(tensor, torch.nn.Parameter)
        return ghost

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} needs the values of a shape-only tensor")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<shape-only tensor {list(self.shape)}>"


def restride(tensor: torch.Tensor, shape: Any, strides: Any, offset: int) -> None:
    """Change a tensor's shape in place, even if it has no storage."""
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(shape, strides, offset)


def storage_key(tensor: torch.Tensor) -> object:
    """Equal for tensors that share memory. It keeps no data alive, and no later storage can equal it."""
    return tensor.storage_key if isinstance(tensor, ShapeOnlyTensor) else StorageWeakRef(tensor.untyped_storage())


ModuleObserver = Callable[[Callable[..., Any], torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


def _set_module_call(call: Callable[..., Any]) -> None:
    torch.nn.Module.__call__ = call  # type: ignore[method-assign]


class ModuleCalls:
    """Routes every module call through an observer, and keeps PyTorch's fused fast paths from hiding layers.

    Global forward hooks would not do: they see no keyword arguments, and miss the exit on Ctrl-C.
    """

    _lock = threading.Lock()
    _users = 0
    _restore: ClassVar[tuple[Any, bool]]

    @classmethod
    @contextmanager
    def observed_by(cls, observer: ModuleObserver) -> Iterator[None]:
        with cls._lock:
            if cls._users == 0:
                call = torch.nn.Module.__call__
                cls._restore = call, torch.backends.mha.get_fastpath_enabled()
                _set_module_call(lambda module, /, *args, **kwargs: observer(call, module, args, kwargs))
                torch.backends.mha.set_fastpath_enabled(False)
            cls._users += 1
        try:
            yield
        finally:
            with cls._lock:
                cls._users -= 1
                if cls._users == 0:
                    _set_module_call(cls._restore[0])
                    torch.backends.mha.set_fastpath_enabled(cls._restore[1])
