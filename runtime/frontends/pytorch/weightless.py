"""Build a model without allocating its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.pytorch import DispatchMode, OpInfo, map_tensors, op_info
from neuronscope.runtime.frontends.pytorch.shape_only import is_large


class _Weightless(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = op_info(func), kwargs or {}
        if any(tensor.is_meta for tensor in tensors_in((*args, *kwargs.values()))):
            if info.name in ("aten.normal_", "aten.uniform_", "aten.fill_", "aten.zero_", "aten.copy_"):
                return args[0]
            args, kwargs = map_tensors(torch.Tensor, lambda item: item.to("meta"), (args, kwargs))
        elif not self._makes_weight(info, dict(zip(info.argument_names, args, strict=False)) | kwargs):
            return func(*args, **kwargs)
        return func(*args, **kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {}))

    @staticmethod
    def _makes_weight(info: OpInfo, named: dict[str, Any]) -> bool:
        if "size" not in named or "device" not in named:
            return False
        dtype = named.get("dtype") or (torch.int64 if info.name == "aten.randint" else torch.get_default_dtype())
        # PyTorch's layers make their weights with `empty`. Small tables made otherwise may be read while building.
        return is_large(named["size"], dtype) or (info.name == "aten.empty" and dtype.is_floating_point)


@contextmanager
def without_weights() -> Iterator[None]:
    """A model built inside gets its weights on the meta device. Its index tables and example ids stay real."""
    with _Weightless():
        yield
