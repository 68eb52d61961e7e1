"""The functions of `torch_neuronx` that say where a traced module runs, and with what batch."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from msgspec.structs import replace

from neuronscope.profiler.sdk.cores import ALL, Spread, checked_range, loading_on, spreading
from neuronscope.profiler.sdk.stored import Settings
from neuronscope.profiler.sdk.traced_module import model_of, require_traced
from neuronscope.traces.errors import InputError


def _change(module: Any, function: str, **changes: Any) -> None:
    for traced in require_traced(module, function):
        traced.neuron_settings = replace(Settings.from_text(traced.neuron_settings), **changes).as_text()


def dynamic_batch(neuron_script: Any) -> Any:
    """Let the module take any batch, in pieces of the traced size."""
    _change(neuron_script, "dynamic_batch", is_batch_dynamic=True)
    return neuron_script


def set_neuron_cores(trace: Any, start_nc: int = -1, nc_count: int = -1) -> None:
    _change(trace, "set_neuron_cores", cores=checked_range(start_nc, nc_count))


def set_multicore(trace: Any) -> None:
    """Put a replica on every core. Calls go to them in turn."""
    _change(trace, "set_multicore", cores=(0, ALL))


def move_trace_to_device(trace: Any, device_id: int) -> None:
    _change(trace, "move_trace_to_device", cores=(_core_number(device_id), 1))


def neuron_cores_context(start_nc: int = -1, nc_count: int = -1) -> AbstractContextManager[None]:
    """Place the modules that are loaded inside this context."""
    return loading_on(*checked_range(start_nc, nc_count))


def multicore_context() -> AbstractContextManager[None]:
    return loading_on(0, ALL)


def lazy_load(trace: Any, enable_lazy_load: bool = True) -> None:
    """Loading takes no emulated time, so when it happens changes nothing."""
    require_traced(trace, "lazy_load")


def async_load(trace: Any, enable_async_load: bool = True) -> None:
    """Loading takes no emulated time, so how it happens changes nothing."""
    require_traced(trace, "async_load")


def _core_number(device_id: Any) -> int:
    found = re.fullmatch(r"(?:nc:)?(\d{1,6})", str(device_id))
    if found is None:
        raise InputError(f"{device_id!r} is not a core. Give its number, as in 0 or 'nc:0'.")
    return int(found[1])


class DataParallel(torch.nn.Module):
    """Replicas of a traced module, which each take a part of a call's batch."""

    def __init__(
        self, model: Any, device_ids: Sequence[int | str] | None = None, dim: int = 0, set_dynamic_batching: bool = True
    ) -> None:
        super().__init__()
        self.module = model
        self.dim = dim
        self.set_dynamic_batching = set_dynamic_batching
        asked = Spread([_core_number(device_id) for device_id in device_ids or ()], dim, set_dynamic_batching)
        cores = model_of(require_traced(model, "DataParallel")[0]).spread_cores(asked)
        if len(set(cores)) < len(cores):
            raise InputError(f"device_ids names a core twice, in {list(cores)}. Name each once.")
        self.device_ids = list(cores)
        # Scripts read and set these two, which tune the host's threads on AWS.
        self.num_workers = 2 * len(cores)
        self.split_size = 1

    def disable_dynamic_batching(self) -> None:
        self.set_dynamic_batching = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with spreading(Spread(self.device_ids, self.dim, self.set_dynamic_batching)):
            return self.module(*args, **kwargs)
