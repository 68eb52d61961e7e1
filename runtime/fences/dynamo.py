"""Every use of the private API of Dynamo, the part of `torch.compile` that finds graphs in Python code."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _python_dispatch

Backend = Callable[..., Callable[..., Any]]
Wrap = Callable[[Callable[..., Any], Any], Callable[..., Any]]
"""It takes a compiled function and the model that was compiled, and returns the function to call in its place."""


@contextmanager
def leaving_modes(dispatch_mode: Any, function_mode: Any) -> Iterator[None]:
    """Leave two modes for a while. If a later mode has been entered since, they cannot be left, and stay."""
    are_innermost = (
        _python_dispatch._get_current_dispatch_mode() is dispatch_mode
        and torch.overrides._get_current_function_mode() is function_mode
    )
    if not are_innermost:
        yield
        return
    function_mode.__exit__(None, None, None)
    dispatch_mode.__exit__(None, None, None)
    try:
        yield
    finally:
        dispatch_mode.__enter__()
        function_mode.__enter__()


@contextmanager
def backends_named(backends: dict[str, Backend]) -> Iterator[None]:
    """Let `torch.compile` find these backends for a while. A name that it has already loaded is left alone."""
    from torch._dynamo.backends import registry

    added = [name for name in backends if name not in registry._COMPILER_FNS]
    unlisted = [name for name in added if name not in registry._BACKENDS]
    for name in added:
        registry.register_backend(backends[name], name)
    try:
        yield
    finally:
        for name in added:
            del registry._COMPILER_FNS[name]
        for name in unlisted:
            del registry._BACKENDS[name]


def wrap_compiled_calls(wrap_for: Callable[[Backend], Wrap | None]) -> None:
    """From now on, ask `wrap_for` about the backend of each `torch.compile`, and wrap the result if it answers.

    A backend is called only once Dynamo has a graph. PyTorch gives it no way to prepare for Dynamo itself.
    """
    import torch._dynamo

    original = torch._dynamo.optimize

    def optimize(*args: Any, **kwargs: Any) -> Any:
        decorate = original(*args, **kwargs)
        backend = getattr(kwargs.get("backend"), "compiler_fn", None)
        wrap = None if backend is None else wrap_for(backend)
        if wrap is None:
            return decorate

        def decorate_and_wrap(model: Any) -> Any:
            # `Module.compile` passes a method of PyTorch's own, which Dynamo skips unless a frame calls it.
            is_method = isinstance(getattr(model, "__self__", None), torch.nn.Module)
            compiled = decorate(torch._dynamo.external_utils.wrap_inline(model) if is_method else model)
            if compiled is model or isinstance(compiled, type):
                return compiled
            if not isinstance(compiled, torch.nn.Module):
                return wrap(compiled, model)
            compiled.forward = wrap(compiled.forward, model)
            return compiled

        return decorate_and_wrap

    torch._dynamo.optimize = optimize


def with_recurrent_layers() -> Any:
    """Return a context in which Dynamo puts recurrent layers into its graphs. By default it leaves them to PyTorch."""
    return torch._dynamo.config.patch(allow_rnn=True)


def _plain_path(source: str) -> list[str]:
    """Turn Dynamo's `L['self']._modules['fc']._parameters['weight']` into its names: self, fc and weight."""
    words = re.findall(r"\w+", source)
    return [word for word in words if word not in ("L", "G", "getattr", "_modules", "_parameters", "_buffers")]


def module_path(source: str) -> str:
    """Return a module's path within the model, from its entry in a node's stack of modules."""
    return ".".join(_plain_path(source)[1:])


def describe_input(placeholder: torch.fx.Node) -> tuple[str, bool]:
    """Return the path of one of a graph's inputs, and whether it is a tensor that a module holds."""
    source = placeholder.meta["grapharg"].source
    text = source.name if source is not None else placeholder.name
    if re.search(r"\._(modules|parameters|buffers)\b", text):
        return module_path(text), True
    is_static = "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", {})
    return ".".join(_plain_path(text)), is_static
