"""Record `flex_attention` as one operator, whether or not the model wraps it in `torch.compile`."""

from typing import Any

import torch
from torch.nn.attention.flex_attention import noop_mask

from neuronscope.runtime.fences.pytorch import FlexCall, OpInfo, ShapeOnlyTensor, flex_call
from neuronscope.runtime.frontends.pytorch.operator_mode import OperatorMode
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.runtime.frontends.pytorch.score_tracing import trace_formula
from neuronscope.runtime.frontends.pytorch.shape_inference import attention_strides
from neuronscope.runtime.ir.graph import Graph, dense_strides
from neuronscope.runtime.ir.score_formula import POSITIONS, SCORE
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.flex_attention import FLEX_ATTENTION
from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.notes import Note

_INFO = OpInfo(FLEX_ATTENTION, "default", (), (), (), is_composite=False, is_view=False, tags=frozenset())


def record_flex_attention(mode: OperatorMode, recording: Recording, func: Any, args: Any, kwargs: Any) -> Any:
    call = flex_call(*args, **kwargs)
    named = None
    try:
        named = _arguments(call)
    except Exception as error:
        recording.fail(error)
    with mode.sending_to(None):
        if recording.watching:
            results = func(*args, **kwargs)
        elif recording.shapes is not None:
            results = _shape_only_results(call)
        else:
            with torch.no_grad():
                result, *statistics = func(*args, **kwargs)
                strides = attention_strides(call.query, tuple(result.shape))
                result = result.new_empty_strided(result.shape, strides).copy_(result)
                results = result, *(tensor.contiguous() for tensor in statistics)
        try:
            if named is not None:
                recording.record_operator(_INFO, named | _block_shares(call, recording), results)
        except Exception as error:
            recording.fail(error)
    return results


def block_mask_notes(graph: Graph) -> list[Note]:
    """Say so if a block mask had no values, and so could save no work."""
    if not any(operator_of(node).modifies_scores and "visited_share" not in node.arguments for node in graph.nodes):
        return []
    text = (
        "A block mask of flex_attention has no values in this shape-only run, so all its blocks are timed. Make the "
        "mask on the CPU before the call, or run with real weights."
    )
    return [Note.warning(text)]


def _arguments(call: FlexCall) -> dict[str, Any]:
    score_mod, score_values = trace_formula(call.score_mod, (SCORE, *POSITIONS))
    mask_mod, mask_values = (None, []) if call.mask_mod is noop_mask else trace_formula(call.mask_mod, POSITIONS)
    samples, heads = call.query.shape[:2]
    return {
        "query": call.query,
        "key": call.key.expand(samples, -1, -1, -1),
        "value": call.value.expand(samples, -1, -1, -1),
        "heads": torch.arange(heads).view(heads, 1, 1),
        "scale": call.scale,
        "score_mod": score_mod,
        "score_values": score_values,
        "mask_mod": mask_mod,
        "mask_values": mask_values,
    }


def _shape_only_results(call: FlexCall) -> tuple[torch.Tensor, ...]:
    rows = tuple(call.query.shape[:-1])
    shape = (*rows, call.value.shape[-1])
    result = ShapeOnlyTensor.make(shape, attention_strides(call.query, shape), 0, call.query.dtype, object())
    dtype = torch.promote_types(call.query.dtype, torch.float32)
    return result, *(ShapeOnlyTensor.make(rows, dense_strides(rows), 0, dtype, object()) for _ in range(2))


def _block_shares(call: FlexCall, recording: Recording) -> dict[str, float]:
    """Measure how sparse the block mask is, or return nothing if its values are unknown."""
    counts = [call.partial_blocks] if call.full_blocks is None else [call.partial_blocks, call.full_blocks]
    if recording.shapes is not None and any(map(recording.shapes.is_unknown, counts)):
        return {}
    key_blocks = ceil_div(call.key.shape[-2], call.key_block_size)
    masked, *full = (float(count.double().mean()) / key_blocks for count in counts)
    visited = masked + sum(full)
    query_blocks = call.partial_blocks.shape[-1]
    # Different blocks of queries are taken to visit different keys, as far as there are any.
    return {"visited_share": visited, "masked_share": masked, "key_share": min(visited * query_blocks, 1.0)}
