"""The backends of `torch.compile`: `neuronscope` anywhere, and AWS's `neuron` under `inspect`.

PyTorch imports this module when it first meets the name `neuronscope`, which `pyproject.toml` declares.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from neuronscope.profiler.recording.session import active_sessions
from neuronscope.profiler.sdk.compiled_region import CompiledRegion
from neuronscope.profiler.sdk.compiler_flags import read_compiler_flags, skipped_settings
from neuronscope.profiler.sdk.process import current_process, sdk_process
from neuronscope.runtime.fences.dynamo import Backend, Wrap, backends_named, with_recurrent_layers, wrap_compiled_calls
from neuronscope.runtime.fences.pytorch import ModuleCalls
from neuronscope.runtime.frontends.pytorch.call import name_of, owner_of
from neuronscope.runtime.frontends.pytorch.recorder import current_recording, without_hooks
from neuronscope.runtime.options import check_device, parse_options
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.options import Options


class _ThisThread(threading.local):
    model_name: str | None = None
    """The thread is inside a call of this compiled model."""
    has_run_a_region = False


_thread = _ThisThread()


def neuronscope_backend(
    graph: torch.fx.GraphModule, example_inputs: Any, options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `trace`. A `mode` tunes PyTorch's own compiler, and means nothing here."""
    asked = options or {}
    process = current_process()
    if process is None:
        parsed, notes = parse_options(asked), list[Note]()
        check_device(parsed)
    else:
        parsed, notes = process.options_over(process.options, asked)
    return _region(graph, parsed, notes)


def neuron_backend(
    graph: torch.fx.GraphModule, example_inputs: Any, options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` may hold `compiler_args`. Any other entry is noted and skipped."""
    process = sdk_process()
    others = dict(options or {})
    asked, notes = read_compiler_flags(others.pop("compiler_args", None))
    notes += skipped_settings(list(others))
    for note in notes:
        process.say_once(note)
    parsed, more_notes = process.options_over(process.options, asked)
    return _region(graph, parsed, [*notes, *more_notes])


def _region(graph: torch.fx.GraphModule, options: Options, notes: list[Note]) -> Callable[..., Any]:
    region = CompiledRegion(graph, _thread.model_name or "compiled", options, notes)

    def run(*arguments: Any) -> Any:
        _thread.has_run_a_region = True
        return region(*arguments)

    return run


def offering_backends(*, with_aws_names: bool) -> AbstractContextManager[None]:
    backends: dict[str, Backend] = {"neuronscope": neuronscope_backend}
    if with_aws_names:
        backends |= {"neuron": neuron_backend, "neuronx": neuron_backend}
    return backends_named(backends)


class _Compiling:
    """Lifts what a profile does to the whole process to keep Dynamo off, while any thread is in a compiled call."""

    _lock = threading.Lock()
    _threads = 0
    _lifted = ExitStack()

    @classmethod
    @contextmanager
    def allowed(cls) -> Iterator[None]:
        with cls._lock:
            if cls._threads == 0:
                cls._lifted.enter_context(ModuleCalls.unobserved())
                if active_sessions:
                    cls._lifted.enter_context(torch.compiler.set_stance("default"))
            cls._threads += 1
        try:
            yield
        finally:
            with cls._lock:
                cls._threads -= 1
                if cls._threads == 0:
                    cls._lifted.close()


def _wrap_for(backend: Backend) -> Wrap | None:
    if backend is neuron_backend:
        sdk_process()
    return _past_the_profile if backend in (neuron_backend, neuronscope_backend) else None


def _past_the_profile(compiled: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """A profile runs `torch.compile`'s models as plain code. Those of these backends must really be compiled."""
    name = name_of(owner_of(model) or model)

    @wraps(compiled, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.model_name is not None:
            return compiled(*args, **kwargs)
        recording = current_recording()
        if recording is not None and not recording.watching:  # A capture takes the model whole.
            return compiled(*args, **kwargs)
        for session in active_sessions:
            session.before_record()
        _thread.model_name, _thread.has_run_a_region = name, False
        try:
            with without_hooks(), _Compiling.allowed(), with_recurrent_layers():
                result = compiled(*args, **kwargs)
        finally:
            _thread.model_name = None
        if not _thread.has_run_a_region:
            warnings.warn(
                f"torch.compile found no graph in {name}, so it ran on the host, and is not in the profile. "
                "fullgraph=True says why, and neuronscope.trace needs no such graph.",
                stacklevel=2,
            )
        return result

    return call


wrap_compiled_calls(_wrap_for)
