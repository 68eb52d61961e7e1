"""Run operators on shapes alone, so that a model can be captured without its weights.

Token ids, masks and positions stay real, so the model takes the same path as with real weights. Whatever depends on
a weight, or is large, becomes a `ShapeOnlyTensor`, and its values are called unknown.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from neuronscope.runtime.executor.kernels import run_as_eager
from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.pytorch import OpInfo, ShapeOnlyTensor, restride, storage_key
from neuronscope.runtime.frontends.pytorch.shape_inference import InferredResults, ResultLayout, infer_results
from neuronscope.runtime.ir.graph import dense_strides
from neuronscope.traces.errors import CaptureError, InputError, describe
from neuronscope.traces.units import KIB, MIB

# Models branch on masks and indices, so those stay real up to a far larger size than floating-point results do.
_MAX_REAL_FLOAT_BYTES = 256 * KIB
_MAX_REAL_INDEX_BYTES = 64 * MIB

# Checks for NaN and Inf are assumed to find none. Each function gives a result from the outcomes of its operands.
_FINITE_CHECKS: dict[str, Callable[[list[Any]], bool]] = {
    "aten.isfinite": lambda _: True,
    **dict.fromkeys(("aten.isnan", "aten.isinf"), lambda _: False),
    **dict.fromkeys(("aten.any", "aten.logical_or", "aten.bitwise_or"), any),
    **dict.fromkeys(("aten.all", "aten.logical_and", "aten.bitwise_and"), all),
    **dict.fromkeys(("aten.logical_not", "aten.bitwise_not"), lambda outcomes: not outcomes[0]),
}


class UnknownValueError(CaptureError):
    """The model asked for a value that a shape-only run does not have."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"The model {what}, and a shape-only run has no values. Run it with real weights, without --shape-only."
        )


def is_large(shape: Any, dtype: torch.dtype, *, keeps_large_floats: bool = False) -> bool:
    """Return whether a tensor is too large for a shape-only run to compute."""
    has_low_limit = dtype.is_floating_point and not keeps_large_floats
    limit_bytes = _MAX_REAL_FLOAT_BYTES if has_low_limit else _MAX_REAL_INDEX_BYTES
    return bool(prod(shape) * dtype.itemsize > limit_bytes)


class ShapeRunner:
    """Runs the operators of one shape-only capture, and remembers which tensors have unknown values."""

    def __init__(self, *, keeps_large_floats: bool = False, allows_stand_ins: bool = False) -> None:
        """With `keeps_large_floats`, floating-point masks stay real up to the same size as others, which is slower.

        With `allows_stand_ins`, a model that ends by reading its result is given zeros to read.
        """
        self._allows_stand_ins = allows_stand_ins
        self._keeps_large_floats = keeps_large_floats
        self._assumed_outcomes: dict[object, bool] = {}
        """A storage that holds the result of a check for NaN or Inf is assumed to have this value throughout."""
        self._unknown_storages: set[object] = set()
        """The values in these real storages must not be used: they are weights, or unknown values were written in."""
        self._inferred: dict[Any, InferredResults] = {}
        """Layers repeat, so the results are cached by the operator and the layouts of its arguments."""

    def forget_values(self, tensor: torch.Tensor) -> None:
        self._unknown_storages.add(storage_key(tensor))

    def is_unknown(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, ShapeOnlyTensor) or storage_key(tensor) in self._unknown_storages

    def may_stand_in_for(self, tensor: torch.Tensor) -> bool:
        """Whether Python may read zeros in place of a tensor. A lone flag is read to branch on, so it never may."""
        if not self._allows_stand_ins or not isinstance(tensor, ShapeOnlyTensor):
            return False
        is_flag = tensor.dtype == torch.bool and tensor.numel() == 1
        return not is_flag and not is_large(tensor.shape, tensor.dtype, keeps_large_floats=True)

    def run(self, func: Any, info: OpInfo, named: dict[str, Any]) -> Any:
        """Execute an operator if its operands are known and its results are small. Otherwise give only shapes."""
        operands = tensors_in(named.values())
        needs_values = not info.tags.isdisjoint(("data_dependent_output", "dynamic_output_shape"))
        if info.name == "aten._pack_padded_sequence" and self.is_unknown(named["input"]):
            return self._packed(func, named)
        if not any(map(self.is_unknown, operands)):
            if needs_values or info.mutates or info.is_view or not self._has_large_result(func, info, named):
                return run_as_eager(func, info.name, named)
        elif "data_dependent_output" in info.tags:
            return self._assumed_value(operands)
        elif info.name == "aten.index":
            named = named | {"indices": self._masks_as_positions(named["indices"])}

        self._check_lookup(info, named)
        try:
            container, layouts = self._infer(func, info, named)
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

        if not info.is_view:
            for tensor in tensors_in(named.get(name) for name in info.mutates):
                self.forget_values(tensor)
        results = [_make_result(layout, operands, in_place=bool(info.mutates)) for layout in layouts]
        if info.name in _FINITE_CHECKS and not info.mutates:
            self._assume_outcome(info, operands, results[0])
        return results[0] if container is None else container(results)

    def _packed(self, func: Any, named: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Pack a batch whose lengths are known. Its batch sizes depend on nothing else, and so stay real."""
        padded = named["input"]
        rows, batch_sizes = func(**named | {"input": torch.zeros(padded.shape[:2], dtype=torch.bool)})
        shape = (len(rows), *padded.shape[2:])
        return ShapeOnlyTensor.make(shape, dense_strides(shape), 0, padded.dtype, object()), batch_sizes

    def _infer(self, func: Any, info: OpInfo, named: dict[str, Any]) -> InferredResults:
        key = (func, tuple(named), _cache_key(tuple(named.values())))
        if key in self._inferred:
            return self._inferred[key]
        operands = tensors_in(named.values())
        placed_key = (key, *[tensor.storage_offset() for tensor in operands])
        if placed_key in self._inferred:
            return self._inferred[placed_key]
        inferred = infer_results(func, info, named)
        # A loop takes another slice in each step, whose offset matters only to a result that is a view of it.
        gives_views = any(_is_new_view(layout, operands, in_place=bool(info.mutates)) for layout in inferred.layouts)
        self._inferred[placed_key if gives_views else key] = inferred
        return inferred

    def _has_large_result(self, func: Any, info: OpInfo, named: dict[str, Any]) -> bool:
        try:
            layouts = self._infer(func, info, named).layouts
        except (NotImplementedError, RuntimeError):
            return False  # The operator has no meta kernel, but its operands are real, so it can be executed.
        return any(
            is_large(layout.shape, layout.dtype, keeps_large_floats=self._keeps_large_floats)
            for layout in layouts
            if layout is not None
        )

    def _assume_outcome(self, info: OpInfo, operands: list[torch.Tensor], result: torch.Tensor) -> None:
        """Note the outcome of a check for NaN or Inf, or of logic on nothing but the outcomes of such checks."""
        outcomes = [self._assumed_outcomes.get(storage_key(tensor)) for tensor in operands]
        if info.name.startswith("aten.is") or None not in outcomes:
            self._assumed_outcomes[storage_key(result)] = _FINITE_CHECKS[info.name](outcomes)

    def _assumed_value(self, operands: list[torch.Tensor]) -> bool:
        """Answer a read of an unknown tensor, which is possible only if its outcome has been assumed."""
        if len(operands) == 1 and storage_key(operands[0]) in self._assumed_outcomes:
            return self._assumed_outcomes[storage_key(operands[0])]
        raise UnknownValueError("reads the value of a tensor")

    def _masks_as_positions(self, indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Replace each known mask by the positions that it selects, whose number a meta kernel can see."""
        converted: list[torch.Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype == torch.bool and not self.is_unknown(index):
                converted.extend(index.nonzero().unbind(1))
            else:
                converted.append(index)
        return converted

    def _check_lookup(self, info: OpInfo, named: dict[str, Any]) -> None:
        """Refuse a position past the end of its table. Meta kernels read no index, so they would let it pass."""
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
            if index is None or index.numel() == 0 or self.is_unknown(index):
                continue
            last_row = int(index.max())
            if last_row >= rows:
                raise InputError(
                    f"The model looks up row {last_row:,} of a table that has {rows:,}. "
                    "Use a shorter sequence, or ids within its vocabulary."
                )


def _cache_key(value: Any) -> Any:
    """Reduce an argument to all that the layout of a result can depend on, apart from offsets."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_cache_key, value))
    return type(value), value


def _is_new_view(layout: ResultLayout | None, operands: list[torch.Tensor], *, in_place: bool) -> bool:
    """Whether a result lies in an operand's memory, and is not just that operand with new values."""
    if layout is None or layout.aliased_operand is None:
        return False
    operand = operands[layout.aliased_operand]
    return not in_place or operand.shape != layout.shape or operand.stride() != layout.strides


def _make_result(layout: ResultLayout | None, operands: list[torch.Tensor], *, in_place: bool) -> Any:
    """Return a new shape-only tensor, a shape-only view of an operand, or the operand that was updated in place."""
    if layout is None:
        return None
    if layout.aliased_operand is None:
        return ShapeOnlyTensor.make(layout.shape, layout.strides, layout.offset, layout.dtype, object())
    operand = operands[layout.aliased_operand]
    if not in_place:
        return ShapeOnlyTensor.make(layout.shape, layout.strides, layout.offset, layout.dtype, storage_key(operand))
    if operand.shape != layout.shape or operand.stride() != layout.strides:
        restride(operand, layout.shape, layout.strides, layout.offset)
    return operand
