"""Fused attention. Its arithmetic follows the query heads, and its bytes follow the key and value heads."""

from math import prod

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.normalization import softmax_sweeps
from neuronscope.runtime.ops.work import ElementPass, Matmul, Pairing, Step, Work, cost_rule

ATTENTION_OPS = ("aten.scaled_dot_product_attention", "aten._scaled_dot_product_flash_attention_for_cpu")


@cost_rule(" ".join(ATTENTION_OPS))
def attention_work(node: Node) -> Work:
    query, key, value = node["query"], node["key"], node["value"]
    queries, depth = query.shape[-2:]
    keys, value_depth = value.shape[-2:]
    heads = prod(node.output.shape[:-2])
    kv_heads = max(prod(key.shape[:-2]), 1)
    rows = queries * (heads // kv_heads)  # Query heads that share a key head are more rows against it.
    scores, dtype = heads * queries * keys, query.dtype
    steps: list[Step] = [Matmul(rows, depth, keys, dtype, kv_heads)]
    if node.get("attn_mask"):
        steps.append(ElementPass("add", scores, dtype, row=keys))
    # The last sweep of the softmax divides by the sum, which flash attention does to the result instead.
    steps += softmax_sweeps(scores, keys, dtype)[:-1]
    if node.get("dropout_p"):
        steps.append(ElementPass("scale", scores, dtype, 2, row=keys))
    steps += [Matmul(rows, keys, value_depth, dtype, kv_heads), ElementPass("scale", node.output.elements, dtype)]
    return Work(
        tuple(steps),
        "anchor",
        pairing=Pairing(("query",), ("key", "value"), kv_heads),
        causal=(queries, keys) if node.get("is_causal") else None,
    )


@cost_rule("neuronscope.attention_weights")
def attention_weights_work(node: Node) -> Work:
    """The mask and softmax between the two products of materialized attention."""
    scores = node["self"]
    is_masked = node.get("attn_mask") or node.get("is_causal")
    mask = [ElementPass("add", scores.elements, scores.dtype, row=scores.shape[-1])] if is_masked else []
    return Work((*mask, *softmax_sweeps(scores.elements, scores.shape[-1], scores.dtype)), reduced=scores.shape[-1])
