"""What TorchScript's interpreter does differently from Python, as a dispatch mode sees it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.jit._fuser import optimized_execution

from neuronscope.runtime.fences.pytorch import below_autograd

_NUMBERS = (bool, int, float, complex)


@contextmanager
def running_as_written() -> Iterator[None]:
    """Run TorchScript's own operators, the same in every call.

    Its optimizer would rewrite the graph after a few calls, and autograd would take composite operators apart.
    """
    with optimized_execution(False), nullcontext() if torch.is_grad_enabled() else below_autograd():
        yield


@cache
def _strict_tensor_positions(func: Any) -> tuple[int, ...]:
    """Return the positions of the arguments for which Python's binding of an operator takes only a tensor."""
    schema = getattr(func, "_schema", None)
    if schema is None or torch._C._should_allow_numbers_as_tensors(schema.name.partition("::")[2]):
        return ()
    return tuple(
        position
        for position, argument in enumerate(schema.arguments)
        if not argument.kwarg_only and str(argument.type) in ("Tensor", "Optional[Tensor]")
    )


def with_numbers_as_tensors(func: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make tensors again of the numbers that stand where an operator takes tensors.

    TorchScript holds sizes and constants as wrapped numbers, which reach a dispatch mode as Python's numbers. Each
    gets the type that it would have been promoted to.
    """
    positions = [at for at in _strict_tensor_positions(func) if at < len(args) and type(args[at]) in _NUMBERS]
    if not positions:
        return args
    restored = list(args)
    with torch._C.DisableTorchFunction():
        others = [item for item in args if isinstance(item, torch.Tensor)]
        for at in positions:
            dtype = torch.result_type(others[-1], args[at]) if others else None
            if dtype is None and isinstance(args[at], float):
                dtype = torch.float64  # Constants that differ only in double precision must not compare equal.
            restored[at] = torch.tensor(args[at], dtype=dtype)
    return tuple(restored)
