"""FLOPs and bytes of an operator in a PyTorch profiler trace."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, zip_longest
from typing import Any

from msgspec import Struct, field

from neuronscope.profiler.measured.signatures import signature_of
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.ir.graph import Argument, Buffer, Node, View, dense_strides, views_in
from neuronscope.runtime.ops import min_bytes, work_of
from neuronscope.runtime.ops.work import Matmul, computed_share

_DTYPES = {
    "float": "fp32",
    "double": "fp64",
    "c10::Half": "fp16",
    "c10::BFloat16": "bf16",
    "c10::Float8_e4m3fn": "fp8_e4m3",
    "c10::Float8_e5m2": "fp8_e5m2",
    "c10::complex<float>": "complex64",
    "bool": "bool",
    "signed char": "int8",
    "unsigned char": "uint8",
    "short int": "int16",
    "int": "int32",
    **dict.fromkeys(("long", "long int", "long long", "__int64"), "int64"),
}
MAX_COUNT = 2**56


class Recorded(Struct):
    """What `record_shapes=True` adds. Releases before 2.1 have no values, and those before 2.4 no strides."""

    shapes: list[Any] | None = field(name="Input Dims", default=None)
    types: list[str] = field(name="Input type", default=[])
    strides: list[Any] = field(name="Input Strides", default=[])
    values: list[str] = field(name="Concrete Inputs", default=[])


def _view(buffer: int, shape: list[int], strides: Any, dtype: str) -> View:
    steps = strides if strides and len(strides) == len(shape) else dense_strides(tuple(shape))
    return View(
        buffer, tuple(shape), tuple(step * (length > 1) for length, step in zip(shape, steps, strict=True)), dtype
    )


def _arguments(recorded: Recorded, list_dtype: str) -> Iterator[Argument]:
    buffers = count()
    for shape, kind, strides, text in zip_longest(
        recorded.shapes or (), recorded.types, recorded.strides, recorded.values
    ):
        if kind in _DTYPES:
            yield _view(next(buffers), shape, strides, _DTYPES[kind])
        elif kind == "TensorList":
            yield tuple(_view(next(buffers), item, None, list_dtype) for item in shape) or None
        else:
            try:
                value = json.loads((text or "null").lower())
            except ValueError:
                value = None
            yield tuple(value) if isinstance(value, list) else value


def _nodes(op: str, arguments: list[Argument]) -> Iterator[Node]:
    names, build = signature_of(op) or ([], None)
    assert build is not None
    calls: Iterable[Sequence[Any]] = [arguments]
    if "._foreach_" in op:
        calls = zip(*(item for item in arguments if isinstance(item, tuple) and views_in(item)), strict=True)
    for given in calls:
        named = {name: value for name, value in zip(names, given, strict=False) if name != "_" and value is not None}
        yield build(op.replace("._foreach_", "."), named)


def counted(op: str, recorded: Recorded, list_dtype: str) -> Row:
    """The columns of its row that can be known. The profiler gives no type for a list of tensors."""
    if recorded.shapes is None:
        return {}
    try:
        arguments = list(_arguments(recorded, list_dtype))
        views = [view for argument in arguments for view in views_in(argument)]
        row: Row = {"shapes": ", ".join(map(str, views[:6])) + ", …" * (len(views) > 6) or None}
    except (TypeError, ValueError):
        return {}
    if signature_of(op) is None:
        return row
    # Each tensor is a buffer of its own, and the results come last.
    buffers = [Buffer("activation", view.elements, view.dtype) for view in (*views, *views[:1] * 3)]
    try:
        works = [(node, work_of(node)) for node in _nodes(op, arguments)]
        steps = [step for _, work in works for step in work.steps]
        products = [step for step in steps if isinstance(step, Matmul)]
        flops, dtype = sum(step.flops for step in steps), products[0].dtype if products else works[0][0].output.dtype
        tensor_flops = round(sum(step.flops for step in products) * computed_share(works[0][1].causal))
        counts = {
            "model_flops": sum(work.model_flops for _, work in works),
            "flops": flops,
            "tensor_flops": tensor_flops,
            "engine_flops": tensor_flops if products else flops,
            "min_bytes": sum(min_bytes(node, work, buffers) for node, work in works),
        }
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration, RuntimeError, ZeroDivisionError):
        return row  # An argument that the rule needs was not recorded.
    if not all(isinstance(value, int) and 0 <= value < MAX_COUNT for value in counts.values()):
        return row
    engine = "tensor" if products else "vector" if flops else None
    return row | counts | {"dtype": dtype, "engine": engine, "engine_dtype": engine and dtype}
