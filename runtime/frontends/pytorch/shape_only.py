"""Run operators on shapes alone.

Token ids, masks and positions stay real, so the model takes the same path as with real weights. Whatever depends on
a weight, or is large, becomes a `ShapeOnlyTensor`.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch

from neuronscope.runtime.executor.kernels import run_as_eager
from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences import pytorch as torch_private
from neuronscope.runtime.fences.pytorch import OpInfo, ShapeOnlyTensor, map_tensors, storage_key
from neuronscope.runtime.frontends.pytorch.declared import is_cpp
from neuronscope.runtime.ir.graph import dense_strides
from neuronscope.traces.errors import CaptureError, InputError, describe
from neuronscope.traces.units import KIB, MIB

# Models branch on masks and indices, so those stay real up to a far larger size than floating-point results do.
_MAX_REAL_FLOAT_BYTES = 256 * KIB
_MAX_REAL_INDEX_BYTES = 64 * MIB


class UnknownValueError(CaptureError):
    """The model asked for a value that a shape-only run does not have."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"The model {what}, and a shape-only run has no values. Run it with real weights, without --shape-only."
        )


def is_large(shape: Any, dtype: torch.dtype, *, keeps_more: bool = False) -> bool:
    limit_bytes = _MAX_REAL_FLOAT_BYTES if dtype.is_floating_point and not keeps_more else _MAX_REAL_INDEX_BYTES
    return bool(prod(shape) * dtype.itemsize > limit_bytes)


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    span = 1 + sum(max(length - 1, 0) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    base = torch.empty(tensor.storage_offset() + span, dtype=tensor.dtype, device="meta")
    return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def attention_layout(query: torch.Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """PyTorch's attention kernels differ in the layout of their result. Capture always uses the query's."""
    return dense_strides(
        shape, (*(stride + 1 for stride in query.stride()[:-1]), 0) if query.dim() == len(shape) else None
    )


def _attention(func: Any, named: dict[str, Any]) -> torch.Tensor:
    shape = tuple(func(**named).shape)
    return named["query"].new_empty_strided(shape, attention_layout(named["query"], shape))  # type: ignore[no-any-return]


def _grouped_mm(func: Any, named: dict[str, Any]) -> torch.Tensor:
    """The meta kernel takes BF16 only."""
    left, right = named["self"], named["mat2"]
    groups = (named["offs"].shape[0],) if left.dim() == right.dim() == 2 else ()
    batch = left.shape[:1] if left.dim() == right.dim() == 3 else groups
    return left.new_empty((*batch, left.shape[-2], right.shape[-1]))  # type: ignore[no-any-return]


def _convolution(func: Any, named: dict[str, Any]) -> torch.Tensor:
    """The CPU kernel keeps a channels-last layout, and the meta kernel does not."""
    result: torch.Tensor = func(**named)
    for tensor in named["input"], named["weight"]:
        if (
            tensor.dim() == 4
            and not torch.empty_like(tensor).is_contiguous()
            and tensor.stride(1) == min(tensor.stride())
        ):
            return result.contiguous(memory_format=torch.channels_last)
    return result


def _recurrent(func: Any, named: dict[str, Any]) -> Any:
    """The meta kernel would walk every time step."""
    if "input" not in named:
        return func(**named)
    sequence, time_axis = named["input"], int(named["batch_first"])
    first, *states = func(**named | {"input": sequence.narrow(time_axis, 0, 1)})
    shape = (sequence.shape[time_axis], sequence.shape[1 - time_axis], first.shape[2])
    return first.new_empty(shape).transpose(0, time_axis), *states


_SHAPE_RULES: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "aten.scaled_dot_product_attention": _attention,
    "aten._grouped_mm": _grouped_mm,
    "aten.convolution": _convolution,
    **dict.fromkeys(("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu"), _recurrent),
}


_FINITE_CHECKS: dict[str, Callable[[list[Any]], bool]] = {
    "aten.isfinite": lambda _: True,
    **dict.fromkeys(("aten.isnan", "aten.isinf"), lambda _: False),
    **dict.fromkeys(("aten.any", "aten.logical_or", "aten.bitwise_or"), any),
    **dict.fromkeys(("aten.all", "aten.logical_and", "aten.bitwise_and"), all),
    **dict.fromkeys(("aten.logical_not", "aten.bitwise_not"), lambda outcomes: not outcomes[0]),
}


class _Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    aliases: int | None
    """Position of the tensor argument whose memory it shares."""


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


class ShapeRunner:
    def __init__(self, *, keeps_more: bool = False) -> None:
        """With `keeps_more`, floating-point masks stay real as far as the others do, which is slower."""
        self._keeps_more = keeps_more
        self._assumed: dict[object, bool] = {}
        """The outcomes of checks for NaN and Inf, which are taken to find none."""
        self._unknown: set[object] = set()
        """Real storages whose values are not to be used: weights, and whatever a ghost was written into."""
        self._memo: dict[Any, tuple[type | None, list[_Result | None]]] = {}

    def forget_values(self, tensor: torch.Tensor) -> None:
        self._unknown.add(storage_key(tensor))

    def is_unknown(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, ShapeOnlyTensor) or storage_key(tensor) in self._unknown

    def run(self, func: Any, info: OpInfo, named: dict[str, Any]) -> Any:
        tensors = tensors_in(named.values())
        needs_values = not info.tags.isdisjoint(("data_dependent_output", "dynamic_output_shape"))
        if not any(map(self.is_unknown, tensors)):
            if needs_values or info.mutates or info.is_view or not self._is_large_result(func, info, named):
                return run_as_eager(func, info.name, named)
        elif "data_dependent_output" in info.tags:
            if len(tensors) == 1 and storage_key(tensors[0]) in self._assumed:
                return self._assumed[storage_key(tensors[0])]
            raise UnknownValueError("reads the value of a tensor")
        elif info.name == "aten.index":
            named = named | {"indices": self._without_masks(named["indices"])}
        self._check_lookup(info, named)
        try:
            container, results = self._shapes(func, info, named)
        except (NotImplementedError, RuntimeError) as error:
            if needs_values:
                raise UnknownValueError(f"calls {info.name}, whose result's shape depends on values") from error
            if not info.name.startswith("aten."):
                raise CaptureError(
                    f"{info.name} cannot run on shapes alone ({describe(error)}). "
                    "Give it a shape function, with torch.library.register_fake or a Meta kernel, or run with real "
                    "weights."
                ) from error
            raise
        written = [] if info.is_view else tensors_in(named.get(name) for name in info.mutates)
        for tensor in written:
            self.forget_values(tensor)
        made = [self._materialise(result, tensors, bool(info.mutates)) for result in results]
        if info.name in _FINITE_CHECKS and not info.mutates:
            outcomes = [self._assumed.get(storage_key(tensor)) for tensor in tensors]
            if info.name.startswith("aten.is") or None not in outcomes:
                self._assumed[storage_key(made[0])] = _FINITE_CHECKS[info.name](outcomes)
        return made[0] if container is None else container(made)

    def _is_large_result(self, func: Any, info: OpInfo, named: dict[str, Any]) -> bool:
        try:
            return any(
                result and is_large(result.shape, result.dtype, keeps_more=self._keeps_more)
                for result in self._shapes(func, info, named)[1]
            )
        except (NotImplementedError, RuntimeError):
            return False  # It has no meta kernel; its operands are real, so it can really run.

    def _without_masks(self, indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
        plain: list[torch.Tensor | None] = []
        for index in indices:
            is_real_mask = index is not None and index.dtype == torch.bool and not self.is_unknown(index)
            plain += index.nonzero().unbind(1) if index is not None and is_real_mask else [index]
        return plain

    def _check_lookup(self, info: OpInfo, named: dict[str, Any]) -> None:
        """Meta kernels read no index, so they would let a position past the end of its table pass."""
        match info.name:
            case "aten.embedding":
                lookups = [(named["indices"], named["weight"].shape[0])]
            case "aten.index_select" | "aten.gather" | "aten.index_copy_" if named["self"].dim():
                lookups = [(named["index"], named["self"].shape[named["dim"]])]
            case "aten.index":
                lookups = list(zip(named["indices"], named["self"].shape, strict=False))
            case _:
                return
        for index, rows in lookups:
            if (
                index is not None
                and index.numel()
                and not self.is_unknown(index)
                and (last := int(index.max())) >= rows
            ):
                raise InputError(
                    f"The model looks up row {last:,} of a table that has {rows:,}. "
                    "Use a shorter sequence, or ids within its vocabulary."
                )

    def _shapes(self, func: Any, info: OpInfo, named: dict[str, Any]) -> tuple[type | None, list[_Result | None]]:
        key = (func, tuple(named), _signature(tuple(named.values())))
        if key not in self._memo:
            # A kernel for all devices would be run on tensors without memory, and C++ does not check for that.
            if is_cpp(info.name) and not torch_private.has_shape_function(func):
                raise NotImplementedError("it has no shape function")
            on_meta = map_tensors(torch.Tensor, _to_meta, named)
            if "device" in info.argument_names:
                on_meta["device"] = torch.device("meta")
            rule = _SHAPE_RULES.get(info.name)
            result = rule(func, on_meta) if rule else func(**on_meta)
            storages = [storage_key(tensor) for tensor in tensors_in(on_meta.values())]

            def summarise(tensor: torch.Tensor) -> _Result:
                storage = storage_key(tensor)
                aliases = storages.index(storage) if storage in storages else None
                return _Result(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, aliases)

            many = isinstance(result, list | tuple)
            items = [None if item is None else summarise(item) for item in (result if many else [result])]
            self._memo[key] = (list if isinstance(result, list) else tuple) if many else None, items
        return self._memo[key]

    def _materialise(self, result: _Result | None, tensors: list[torch.Tensor], in_place: bool) -> Any:
        if result is None:
            return None
        if result.aliases is None:
            return ShapeOnlyTensor.make(result.shape, result.strides, result.offset, result.dtype, object())
        source = tensors[result.aliases]
        if not in_place:
            return ShapeOnlyTensor.make(result.shape, result.strides, result.offset, result.dtype, storage_key(source))
        if (source.shape, source.stride()) != (result.shape, result.strides):
            torch_private.restride(source, result.shape, result.strides, result.offset)
        return source
