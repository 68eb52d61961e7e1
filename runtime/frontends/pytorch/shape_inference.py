"""Work out the shapes, strides and types of an operator's results without computing them.

PyTorch's meta kernels do most of the work. A few operators have a rule here instead, where the meta kernel is slow or
disagrees with the CPU's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.pytorch import OpInfo, has_shape_function, map_tensors, storage_key
from neuronscope.runtime.frontends.pytorch.declared import is_cpp
from neuronscope.runtime.ir.graph import dense_strides


class ResultLayout(NamedTuple):
    """One result of an operator, without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    aliased_operand: int | None
    """The result shares its memory with the tensor argument at this position, if with any."""


class InferredResults(NamedTuple):
    container: type | None
    """The operator returns its results in a list or a tuple. This is None if it returns just one."""
    layouts: list[ResultLayout | None]


def infer_results(func: Any, info: OpInfo, named: dict[str, Any]) -> InferredResults:
    """Run an operator on meta tensors, and describe what it returns."""
    # A kernel for all devices would be run on tensors without memory, and C++ does not check for that.
    if is_cpp(info.name) and not has_shape_function(func):
        raise NotImplementedError("it has no shape function")
    on_meta = map_tensors(torch.Tensor, _to_meta, named)
    if "device" in info.argument_names:
        on_meta["device"] = torch.device("meta")
    rule = _SHAPE_RULES.get(info.name)
    result = rule(func, on_meta) if rule else func(**on_meta)

    operand_storages = [storage_key(tensor) for tensor in tensors_in(on_meta.values())]
    if not isinstance(result, list | tuple):
        return InferredResults(None, [_layout_of(result, operand_storages)])
    container = list if isinstance(result, list) else tuple
    return InferredResults(container, [_layout_of(item, operand_storages) for item in result])


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    """Return a meta tensor with the same shape, strides and offset."""
    span = 1 + sum(max(length - 1, 0) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    base = torch.empty(tensor.storage_offset() + span, dtype=tensor.dtype, device="meta")
    return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _layout_of(result: torch.Tensor | None, operand_storages: list[object]) -> ResultLayout | None:
    if result is None:
        return None
    storage = storage_key(result)
    aliased_operand = operand_storages.index(storage) if storage in operand_storages else None
    return ResultLayout(result.shape, result.stride(), int(result.storage_offset()), result.dtype, aliased_operand)


def attention_strides(query: torch.Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides that capture gives the result of attention, which follow the order of the query's axes.

    PyTorch's attention kernels differ in the layout of their result, and a graph must not depend on which one ran.
    """
    if query.dim() != len(shape):
        return dense_strides(shape)
    # The last axis is always the innermost, even if another axis of the query has a stride of 0.
    outer_order = [stride + 1 for stride in query.stride()[:-1]]
    return dense_strides(shape, like=(*outer_order, 0))


def _attention(func: Any, named: dict[str, Any]) -> torch.Tensor:
    query: torch.Tensor = named["query"]
    shape = tuple(func(**named).shape)
    return query.new_empty_strided(shape, attention_strides(query, shape))


def _grouped_mm(func: Any, named: dict[str, Any]) -> torch.Tensor:
    """Work out the shape by hand, because the meta kernel takes only BF16."""
    left: torch.Tensor = named["self"]
    right: torch.Tensor = named["mat2"]
    matrix_shape = (left.shape[-2], right.shape[-1])
    if left.dim() == right.dim() == 3:
        return left.new_empty((left.shape[0], *matrix_shape))
    if left.dim() == right.dim() == 2:
        groups = named["offs"].shape[0]
        return left.new_empty((groups, *matrix_shape))
    return left.new_empty(matrix_shape)


def _convolution(func: Any, named: dict[str, Any]) -> torch.Tensor:
    """Keep a channels-last layout, as the CPU kernel does and the meta kernel does not."""
    result: torch.Tensor = func(**named)
    if _is_channels_last(named["input"]) or _is_channels_last(named["weight"]):
        return result.contiguous(memory_format=torch.channels_last)
    return result


def _is_channels_last(tensor: torch.Tensor) -> bool:
    if tensor.dim() != 4 or torch.empty_like(tensor).is_contiguous():
        return False
    return tensor.stride(1) == min(tensor.stride())


def _recurrent(func: Any, named: dict[str, Any]) -> Any:
    """Run one time step and lengthen its output, because the meta kernel would walk every step."""
    if "input" not in named:  # The sequence is packed, and the meta kernel would read its batch sizes.
        states = tensors_in([named["hx"]])
        directions = 2 if named["bidirectional"] else 1
        output = named["data"].new_empty((len(named["data"]), directions * states[0].shape[-1]))
        return output, *(state.new_empty(state.shape) for state in states)
    sequence = named["input"]
    time_axis, batch_axis = (1, 0) if named["batch_first"] else (0, 1)
    one_step = named | {"input": sequence.narrow(time_axis, 0, 1)}
    first_output, *states = func(**one_step)
    time_first_shape = (sequence.shape[time_axis], sequence.shape[batch_axis], first_output.shape[2])
    output = first_output.new_empty(time_first_shape).transpose(0, time_axis)
    return output, *states


_SHAPE_RULES: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "aten.scaled_dot_product_attention": _attention,
    "aten._grouped_mm": _grouped_mm,
    "aten.convolution": _convolution,
    "aten.embedding_renorm_": lambda _, named: named["self"],  # It has no meta kernel.
    **dict.fromkeys(("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu"), _recurrent),
}
