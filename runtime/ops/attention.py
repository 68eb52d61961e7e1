"""Fused attention. Its arithmetic follows the query heads, and its bytes follow the key and value heads."""

from math import prod

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.axes import Axes, elementwise_axes
from neuronscope.runtime.ops.entry import Operator, StepsAndSamples
from neuronscope.runtime.ops.normalization import softmax_passes
from neuronscope.runtime.ops.registry import declare, declare_measured
from neuronscope.runtime.ops.signature import Arguments, Signature, backward_node, node_with_result
from neuronscope.runtime.ops.work import Causal, ElementPass, Matmul, Pairing, Step, Work

_OPERANDS = ("query", "key", "value")


def attention_work(node: Node, keys_each: int | None = None) -> Work:
    """Count attention in which each query meets `keys_each` of the keys, or by default all of them."""
    query, key, value = node["query"], node["key"], node["value"]
    queries, depth = query.shape[-2:]
    keys, value_depth = value.shape[-2:]
    if keys_each is not None:
        keys = max(keys_each, 1)
    heads = prod(node.output.shape[:-2])
    kv_heads = max(prod(key.shape[:-2]), 1)
    rows = queries * (heads // kv_heads)  # Query heads that share a key head are more rows against it.
    scores = heads * queries * keys
    dtype = query.dtype

    steps: list[Step] = [Matmul(rows, depth, keys, dtype, kv_heads)]
    if node.get("attn_mask"):
        steps.append(ElementPass("add", scores, dtype, row=keys))
    # The last pass of the softmax divides by the sum, which flash attention does to the result instead.
    steps += softmax_passes(scores, keys, dtype)[:-1]
    if node.get("dropout_p"):
        steps.append(ElementPass("scale", scores, dtype, flops_each=2, row=keys))
    steps.append(Matmul(rows, keys, value_depth, dtype, kv_heads))
    steps.append(ElementPass("scale", node.output.elements, dtype))
    is_causal = node.get("is_causal") or node.window or node.cached_keys
    return Work(
        tuple(steps),
        "anchor",
        pairing=Pairing(("query",), ("key", "value"), kv_heads),
        causal=Causal(queries, keys, node.window, node.cached_keys) if is_causal else None,
    )


def _batch_and_head_axes(node: Node, axis: int) -> Axes | None:
    return elementwise_axes(node, axis) if axis < -2 else None


def _steps_and_samples(node: Node) -> StepsAndSamples | None:
    shape = node["query"].shape
    return StepsAndSamples(steps=shape[2], samples=shape[0]) if len(shape) == 4 else None


def _rebuild(op: str, named: Arguments) -> Node:
    """Every kernel for attention is counted as the same operator."""
    shape = (*named["query"].shape[:-1], named["value"].shape[-1])
    return node_with_result("aten.scaled_dot_product_attention", named, shape)


def _rebuild_backward(op: str, named: Arguments) -> Node:
    grad = named.pop("grad")
    return backward_node(op, _rebuild(op, named), grad, wanted=_OPERANDS, saved=_OPERANDS)


ATTENTION = Operator(
    family="attention",
    work=attention_work,
    axes=_batch_and_head_axes,
    multiplied=_OPERANDS,
    steps_and_samples=_steps_and_samples,
)
_FLASH_SIGNATURE = Signature("query key value dropout_p is_causal", _rebuild)

declare("scaled_dot_product_attention", ATTENTION, is_kept_whole=True, grouped_heads_flag="enable_gqa")
declare("_scaled_dot_product_flash_attention_for_cpu", ATTENTION, signature=_FLASH_SIGNATURE)
declare_measured("_scaled_dot_product_flash_attention", _FLASH_SIGNATURE)
declare_measured(
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    Signature("query key value attn_mask _ dropout_p is_causal", _rebuild),
)
declare_measured(
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    Signature("grad query key value _ _ dropout_p is_causal", _rebuild_backward),
)
declare_measured(
    "_scaled_dot_product_flash_attention_backward",
    Signature("grad query key value _ _ _ _ _ _ dropout_p is_causal", _rebuild_backward),
)
declare_measured(
    "_scaled_dot_product_efficient_attention_backward",
    Signature("grad query key value _ _ _ _ _ dropout_p _ is_causal", _rebuild_backward),
)
declare_measured(
    "_scaled_dot_product_cudnn_attention_backward",
    Signature("grad query key value _ _ _ _ _ _ _ _ _ dropout_p is_causal", _rebuild_backward),
)
# XPU and PrivateUse1 devices have these two.
declare_measured(
    "_scaled_dot_product_fused_attention_overrideable",
    Signature("query key value attn_mask dropout_p is_causal", _rebuild),
)
declare_measured(
    "_scaled_dot_product_fused_attention_overrideable_backward",
    Signature("grad query key value _ _ _ _ _ _ _ _ dropout_p is_causal", _rebuild_backward),
)


def attention_weights_work(node: Node) -> Work:
    """Count the mask and the softmax between the two matmuls of materialized attention."""
    scores = node["self"]
    keys = scores.shape[-1]
    steps: list[Step] = []
    if node.get("attn_mask") or node.get("is_causal"):
        steps.append(ElementPass("add", scores.elements, scores.dtype, row=keys))
    steps += softmax_passes(scores.elements, keys, scores.dtype)
    return Work(tuple(steps), reduced=keys)


declare(
    "neuronscope.attention_weights",
    Operator(family="softmax", work=attention_weights_work, gives_probabilities=True),
    saves="result",
)
