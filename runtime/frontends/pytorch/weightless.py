"""Build a model without allocating its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.peft import adapters_cast_without_weights
from neuronscope.runtime.fences.pytorch import DispatchMode, OpInfo, map_tensors, op_info
from neuronscope.runtime.frontends.pytorch.shape_only import is_large


class _WeightlessMode(DispatchMode):
    """Makes weights on the meta device, and moves each operator that touches one there too."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        info = op_info(func)
        if any(tensor.is_meta for tensor in tensors_in((*args, *kwargs.values()))):
            if info.name in ("aten.normal_", "aten.uniform_", "aten.fill_", "aten.zero_", "aten.copy_"):
                return args[0]  # There are no values to initialise.
            args, kwargs = map_tensors(torch.Tensor, lambda item: item.to("meta"), (args, kwargs))
        elif not _makes_weight(info, args, kwargs):
            return func(*args, **kwargs)
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        return func(*args, **kwargs)


def _makes_weight(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> bool:
    named = dict(zip(info.argument_names, args, strict=False)) | kwargs
    if "size" not in named or "device" not in named:
        return False
    default_dtype = torch.int64 if info.name == "aten.randint" else torch.get_default_dtype()
    dtype = named.get("dtype") or default_dtype
    # PyTorch's layers make their weights with `empty`. Small tables made otherwise may be read while building.
    return is_large(named["size"], dtype) or (info.name == "aten.empty" and dtype.is_floating_point)


@contextmanager
def without_weights() -> Iterator[None]:
    """A model built inside gets its weights on the meta device. Its index tables and example ids stay real."""
    with _WeightlessMode(), adapters_cast_without_weights():
        yield
