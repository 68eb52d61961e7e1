"""Rebuild an operator from the shapes that PyTorch's profiler recorded, so that the usual rules can count it.

The profiler gives arguments by position, and no results. Composite operators, such as `linear`, are left out: the
operators that they call are recorded too, with plainer shapes.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Gradient, Node, Shape, View, dense_strides, views_in
from neuronscope.runtime.ops.attention import ATTENTION_OPS
from neuronscope.runtime.ops.convolution import per_axis
from neuronscope.runtime.ops.matmul import FACTORS
from neuronscope.traces.settings.dtypes import FLOATS, SIZE_BYTES

Arguments = dict[str, Any]
Builder = Callable[[str, Arguments], Node]
SIGNATURES: dict[str, tuple[list[str], Builder]] = {}


def _signature(ops: str, names: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        SIGNATURES.update({f"aten.{op}": (names.split(), builder) for op in ops.split()})
        return builder

    return register


def _node(op: str, named: Arguments, shape: Sequence[int], dtype: str | None = None, **fields: Any) -> Node:
    first = next(view for value in named.values() for view in views_in(value))
    return Node(op, named, (View(-1, tuple(shape), dense_strides(tuple(shape)), dtype or first.dtype),), **fields)


def _backward(op: str, forward: Node, grad: View, wanted: Sequence[str], saved: Sequence[str]) -> Node:
    positions = [
        tuple(at for at, name in enumerate(forward.operand_names) if name in names) for names in (wanted, saved)
    ]
    results, kept = ([forward.operands[at] for at in chosen] for chosen in positions)
    outputs = tuple(replace(view, buffer=-1 - at) for at, view in enumerate(results))
    return Node(op, {"grad": (grad,), "saved": tuple(kept)}, outputs, gradient=Gradient(forward, *positions))


def _broadcast(shapes: Iterable[Shape]) -> Shape:
    return tuple(
        0 if 0 in lengths else max(lengths) for lengths in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    )[::-1]


_COMPARISONS = "eq ne lt le gt ge isnan isinf logical_and logical_or logical_not logical_xor"


@_signature(
    f"{_COMPARISONS} add sub rsub mul div neg abs sign pow sqrt rsqrt exp expm1 log log1p log2 sin cos tanh erf "
    f"sigmoid "
    "reciprocal floor ceil round relu gelu silu mish elu leaky_relu softplus hardtanh hardswish hardsigmoid threshold "
    "clamp clamp_min clamp_max maximum minimum where masked_fill remainder fmod floor_divide addcmul addcdiv lerp "
    "bitwise_and bitwise_or bitwise_not bitwise_xor tril triu nan_to_num native_dropout threshold_backward "
    "gelu_backward silu_backward tanh_backward sigmoid_backward hardtanh_backward hardswish_backward "
    "leaky_relu_backward elu_backward native_dropout_backward mse_loss_backward",
    "self other third",
)
def _pointwise(op: str, named: Arguments) -> Node:
    views = [value for value in named.values() if isinstance(value, View)]
    shape = _broadcast(view.shape for view in views)
    widest = max(views, key=lambda view: (bool(view.shape), view.dtype in FLOATS, SIZE_BYTES[view.dtype])).dtype
    return _node(op, named, shape, "bool" if op[5:] in _COMPARISONS.split() else widest, traits=("pointwise",))


@_signature("mm bmm _int_mm _scaled_mm", "self mat2")
@_signature("addmm _addmm_activation", "self mat1 mat2")
@_signature("baddbmm", "self batch1 batch2")
@_signature("mv", "self vec")
@_signature("addmv", "self mat vec")
@_signature("dot", "self tensor")
def _product(op: str, named: Arguments) -> Node:
    left, right = (named[name].shape for name in FACTORS[op.removesuffix("_")])
    return _node(op, named, (*left[:-1], *right[1:][-1:]))


@_signature("convolution", "input weight bias stride padding dilation transposed output_padding groups")
def _convolution(op: str, named: Arguments) -> Node:
    source, window = named["input"].shape, named["weight"].shape
    strides, paddings, dilations, extras = (
        per_axis(named[name], len(window) - 2) for name in ("stride", "padding", "dilation", "output_padding")
    )
    reaches = [
        (taps - 1) * step + 1 - 2 * padding for taps, step, padding in zip(window[2:], dilations, paddings, strict=True)
    ]
    lengths = [
        (length - 1) * stride + reach + extra if named["transposed"] else (length - reach) // stride + 1
        for length, stride, reach, extra in zip(source[2:], strides, reaches, extras, strict=True)
    ]
    return _node(op, named, (source[0], window[1] * named["groups"] if named["transposed"] else window[0], *lengths))


@_signature(
    "convolution_backward", "grad input weight sizes stride padding dilation transposed output_padding groups mask"
)
def _convolution_backward(op: str, named: Arguments) -> Node:
    grad, mask = named.pop("grad"), named.pop("mask")
    wanted = [name for name, is_wanted in zip(("input", "weight"), mask, strict=False) if is_wanted]
    saved = [name for name in ("input", "weight") if wanted != [name]]
    return _backward(op, _convolution("aten.convolution", named), grad, wanted, saved)


_FLASH = "_scaled_dot_product_flash_attention"


@_signature(f"{_FLASH} {_FLASH}_for_cpu", "query key value dropout_p is_causal")
@_signature(
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    "query key value attn_mask _ dropout_p is_causal",
)
def _attention(_: str, named: Arguments) -> Node:
    return _node(ATTENTION_OPS[0], named, (*named["query"].shape[:-1], named["value"].shape[-1]))


@_signature(f"{_FLASH}_for_cpu_backward", "grad query key value _ _ dropout_p is_causal")
@_signature(f"{_FLASH}_backward", "grad query key value _ _ _ _ _ _ dropout_p is_causal")
@_signature(
    "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward",
    "grad query key value",
)
def _attention_backward(op: str, named: Arguments) -> Node:
    grad, names = named.pop("grad"), ("query", "key", "value")
    return _backward(op, _attention(op, named), grad, names, names)


@_signature("mkldnn_rnn_layer", "input weight0 weight1 weight2 weight3")
def _lstm_layer(op: str, named: Arguments) -> Node:
    return _node(op, named | {"has_biases": True}, (*named["input"].shape[:2], named["weight1"].shape[1]))


@_signature("native_layer_norm", "input normalized_shape weight bias")
@_signature("_fused_rms_norm", "input normalized_shape weight")
@_signature(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm", "input weight bias running_mean running_var training"
)
@_signature("native_group_norm", "input weight bias _ _ _ group")
def _norm(op: str, named: Arguments) -> Node:
    shape = named["input"].shape
    return _node("aten.batch_norm" if "batch" in op else op, {"normalized_shape": shape[-1:]} | named, shape)


@_signature("native_layer_norm_backward", "grad input normalized_shape _ _ weight")
@_signature("native_batch_norm_backward", "grad input weight")
@_signature("cudnn_batch_norm_backward miopen_batch_norm_backward", "input grad weight")
def _norm_backward(op: str, named: Arguments) -> Node:
    grad, names = named.pop("grad"), ("input", "weight")
    return _backward(op, _norm(op.removesuffix("_backward"), named | {"training": True}), grad, names, names)


@_signature("_softmax _log_softmax _safe_softmax _masked_softmax", "self")
@_signature("cumsum cumprod", "self")
def _along_rows(op: str, named: Arguments) -> Node:
    """Which axis it runs along changes neither its FLOPs nor its bytes."""
    return _node(op.replace("_masked", ""), named | {"dim": -1}, named["self"].shape)


@_signature("_softmax_backward_data _log_softmax_backward_data", "grad self")
def _softmax_backward(op: str, named: Arguments) -> Node:
    grad = named.pop("grad")
    return _backward(op, _along_rows("aten._softmax", named), grad, ["self"], ["self"])


@_signature("sum mean amax amin argmax argmin var std", "self dim")
@_signature("linalg_vector_norm norm", "self _ dim")
@_signature("max min any all", "self")
@_signature("mse_loss binary_cross_entropy binary_cross_entropy_with_logits", "self target")
def _reduction(op: str, named: Arguments) -> Node:
    """Where the axes were not recorded, the result is left out. It is small beside the operand."""
    shape, axes = named["self"].shape, named.get("dim")
    gone = {axis % max(len(shape), 1) for axis in axes} if isinstance(axes, tuple) and axes else range(len(shape))
    return _node(op, named, [length for axis, length in enumerate(shape) if axis not in gone])


@_signature("copy_", "self src")
@_signature("fill_ zero_ uniform_ normal_ bernoulli_", "self")
def _overwriting(op: str, named: Arguments) -> Node:
    return _node(op, named, named["self"].shape)


@_signature("cat", "tensors")
def _joining(op: str, named: Arguments) -> Node:
    return _node(op, named, [sum(view.elements for view in named["tensors"])])


@_signature("embedding", "weight indices")
def _embedding(op: str, named: Arguments) -> Node:
    return _node(op, named, (*named["indices"].shape, named["weight"].shape[1]))


@_signature("index_select gather", "self dim index")
def _picking(op: str, named: Arguments) -> Node:
    shape = list(named["self"].shape)
    shape[named["dim"]] = named["index"].elements
    return _node(op, named, named["index"].shape if op == "aten.gather" else shape)


@_signature("max_pool2d_with_indices", "self kernel_size stride padding dilation")
@_signature("avg_pool2d", "self kernel_size stride padding")
def _pooling(op: str, named: Arguments) -> Node:
    shape, window = named["self"].shape, per_axis(named["kernel_size"], 2)
    sizes = zip(
        shape[-2:], window, per_axis(named.get("stride") or window, 2), per_axis(named["padding"], 2), strict=True
    )
    return _node(
        op,
        named,
        (*shape[:-2], *((length + 2 * padding - taps) // stride + 1 for length, taps, stride, padding in sizes)),
    )


def signature_of(op: str) -> tuple[list[str], Builder] | None:
    """An operator over lists of tensors has that of the operator that it applies to each."""
    op = op.replace("._foreach_", ".")
    return SIGNATURES.get(op) or SIGNATURES.get(op.removesuffix("_"))
