"""Count the FLOPs and bytes of an operator in a PyTorch profiler trace."""

import json
from collections.abc import Iterator
from itertools import count, zip_longest
from math import prod
from typing import Any

from msgspec import Struct, convert, field

from neuronscope.profiler.measured.kineto import Size
from neuronscope.profiler.measured.signatures import applied_op, signature_of
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.ir.graph import Argument, Buffer, Node, View, dense_strides, views_in
from neuronscope.runtime.ops import min_bytes, work_of
from neuronscope.runtime.ops.signature import Signature
from neuronscope.runtime.ops.work import Matmul, computed_share
from neuronscope.traces.settings.dtypes import SIZE_BYTES

_DTYPES = {
    "float": "fp32",
    "double": "fp64",
    "c10::Half": "fp16",
    "c10::BFloat16": "bf16",
    "c10::Float8_e4m3fn": "fp8_e4m3",
    "c10::Float8_e5m2": "fp8_e5m2",
    "c10::Float8_e4m3fnuz": "fp8_e4m3fnuz",
    "c10::Float8_e5m2fnuz": "fp8_e5m2fnuz",
    "c10::Float8_e8m0fnu": "fp8_e8m0",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
    "bool": "bool",
    "signed char": "int8",
    "unsigned char": "uint8",
    "int": "int32",
    "unsigned int": "uint32",
    # GCC, Clang and MSVC each spell these in their own way.
    **dict.fromkeys(("short int", "short"), "int16"),
    **dict.fromkeys(("short unsigned int", "unsigned short"), "uint16"),
    **dict.fromkeys(("long", "long int", "long long", "long long int", "__int64"), "int64"),
    **dict.fromkeys(
        ("long unsigned int", "unsigned long", "unsigned long long", "long long unsigned int", "unsigned __int64"),
        "uint64",
    ),
}
MAX_COUNT = 2**56
"""A larger count can only come from a damaged file, and sums of such counts would overflow a 64-bit column."""
MAX_SHAPES_SHOWN = 6
MAX_RESULTS = 3
"""The backward operator of attention has the most results."""


class RecordedInputs(Struct):
    """The fields that `record_shapes=True` adds. PyTorch has recorded values since 2.1, and strides since 2.4."""

    shapes: list[Any] | None = field(name="Input Dims", default=None)
    types: list[str] = field(name="Input type", default=[])
    strides: list[Any] = field(name="Input Strides", default=[])
    values: list[str] = field(name="Concrete Inputs", default=[])


def dtype_named(cpp_type: str) -> str | None:
    """Return our name for a type of the profiler's. On Windows, a class's name follows the word `struct`."""
    return _DTYPES.get(cpp_type.removeprefix("struct "))


def recorded_tensors(recorded: RecordedInputs, list_dtype: str | None = None) -> list[View]:
    """Return the tensors that a call was given. The list is empty unless all their types and sizes are known."""
    try:
        return [view for argument in _arguments(recorded, list_dtype) for view in views_in(argument)]
    except (TypeError, ValueError, OverflowError):
        return []


def count_operator(op: str, recorded: RecordedInputs, list_dtype: str | None) -> Row:
    """Return those columns of an operator's row that can be known.

    The profiler gives no type for a list of tensors. `list_dtype` is that type, where other events show it.
    """
    if recorded.shapes is None:
        return {}
    try:
        arguments = list(_arguments(recorded, list_dtype))
        views = [view for argument in arguments for view in views_in(argument)]
        row: Row = {"shapes": describe_shapes(views)}
    except (TypeError, ValueError, OverflowError):
        return {}
    if op.startswith("triton_"):  # Inductor passes a kernel its results too, so the tensors are all that it moves.
        size_bytes = sum(_distinct_bytes(view) for view in views)
        return row | {"min_bytes": size_bytes} if 0 < size_bytes < MAX_COUNT else row
    signature = signature_of(op)
    if signature is None:
        return row
    # Each tensor is a buffer of its own. The results have negative numbers, so their buffers come last.
    buffers = [Buffer("activation", view.elements, view.dtype) for view in views]
    buffers += buffers[:1] * MAX_RESULTS
    try:
        return row | _work_columns(_nodes(op, signature, arguments), buffers)
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration, RuntimeError, ArithmeticError):
        return row  # An argument that the rule needs was not recorded.


def _distinct_bytes(view: View) -> int:
    """An axis with a stride of 0 repeats its elements."""
    lengths = (length for length, stride in zip(view.shape, view.strides, strict=True) if stride or not length)
    return prod(lengths) * SIZE_BYTES[view.dtype]


def _arguments(recorded: RecordedInputs, list_dtype: str | None) -> Iterator[Argument]:
    buffers = count()
    columns = zip_longest(recorded.shapes or (), recorded.types, recorded.strides, recorded.values)
    for shape, kind, strides, text in columns:
        dtype = dtype_named(kind or "")
        if dtype:
            yield _view(next(buffers), shape, strides, dtype)
        elif not shape:
            yield _parse_value(text)
        elif kind == "TensorList" and list_dtype:
            yield tuple(_view(next(buffers), item, None, list_dtype) for item in shape)
        else:
            raise ValueError(f"the type of a {kind} is unknown")


def _view(buffer: int, shape: Any, strides: Any, dtype: str) -> View:
    # A tool that rewrites a trace may save 128 as 128.0 or "128".
    shape = convert(shape, tuple[Size, ...], strict=False)
    if not strides or len(strides) != len(shape):
        strides = dense_strides(shape)
    strides = convert(strides, tuple[int, ...], strict=False)
    # In a graph, an axis of length 1 has stride 0.
    strides = tuple(stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True))
    return View(buffer, shape, strides, dtype)


def _parse_value(text: str | None) -> Any:
    """Parse a number, a boolean or a list of them. Anything else becomes None."""
    try:
        value = json.loads((text or "null").lower())
    except ValueError:
        return None
    return tuple(value) if isinstance(value, list) else value


def describe_shapes(views: list[View]) -> str | None:
    shown = [str(view) for view in views[:MAX_SHAPES_SHOWN]]
    if len(views) > MAX_SHAPES_SHOWN:
        shown.append("…")
    return ", ".join(shown) or None


def _nodes(op: str, signature: Signature, arguments: list[Argument]) -> list[Node]:
    """Rebuild a call as one node or, for a `_foreach_` operator, as one node for each position in its lists."""
    each_op = applied_op(op)
    if each_op == op:
        return [signature.rebuild(op, arguments)]
    tensor_lists = [argument for argument in arguments if isinstance(argument, tuple) and views_in(argument)]
    return [signature.rebuild(each_op, tensors) for tensors in zip(*tensor_lists, strict=True)]


def _work_columns(nodes: list[Node], buffers: list[Buffer]) -> Row:
    """Return the columns that describe the nodes' work together, or none if a count is not believable."""
    works = [work_of(node) for node in nodes]
    matmuls = [step for work in works for step in work.steps if isinstance(step, Matmul)]
    flops = sum(work.flops for work in works)
    tensor_flops = round(sum(matmul.flops for matmul in matmuls) * computed_share(works[0].causal))
    counts = {
        "model_flops": sum(work.model_flops for work in works),
        "flops": flops,
        "tensor_flops": tensor_flops,
        "engine_flops": tensor_flops if matmuls else flops,
        "min_bytes": sum(min_bytes(node, work, buffers) for node, work in zip(nodes, works, strict=True)),
    }
    if not all(isinstance(value, int) and 0 <= value < MAX_COUNT for value in counts.values()):
        return {}
    dtype = matmuls[0].dtype if matmuls else nodes[0].output.dtype
    if not matmuls and not flops:
        return {**counts, "dtype": dtype, "engine": None, "engine_dtype": None}
    return {**counts, "dtype": dtype, "engine": "tensor" if matmuls else "vector", "engine_dtype": dtype}
