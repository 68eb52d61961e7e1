"""Attention over a compressed cache: split by heads, and with its projections absorbed where that is cheaper."""

import copy

import pytest
import torch
import transformers

import neuronscope
from helpers import Calls, graph_of, op_names, tables_of
from neuronscope.runtime.frontends.models.causal import causal_call
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.pytorch.call import capture

BATCH, POSITIONS, HEADS, RANK, OWN, ROTARY, VALUE = 2, 24, 4, 16, 6, 4, 8
WIDTH, INNER, VOCABULARY, QUERY_RANK = 32, 48, 100, 12
# These are the multiply-adds of one token, apart from attention and the expansion of the cache.
QUERIES = WIDTH * QUERY_RANK + QUERY_RANK * HEADS * (OWN + ROTARY)
LAYERS = QUERIES + WIDTH * (RANK + ROTARY) + HEADS * VALUE * WIDTH + 3 * WIDTH * INNER
EXPANSION = RANK * HEADS * (OWN + VALUE)


@pytest.fixture(scope="module")
def model():
    config = transformers.DeepseekV3Config(
        hidden_size=WIDTH, intermediate_size=INNER, vocab_size=VOCABULARY, num_hidden_layers=1, q_lora_rank=QUERY_RANK,
        num_attention_heads=HEADS, num_key_value_heads=HEADS, kv_lora_rank=RANK, qk_nope_head_dim=OWN,
        qk_rope_head_dim=ROTARY, v_head_dim=VALUE, initializer_range=0.3,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.DeepseekV3ForCausalLM(config).eval()


def inputs_of(model, tokens):
    """One token is a decode step, and more are a prefill. The cache is full of random values."""
    phase, seq = ("decode", None) if tokens == 1 else ("prefill", tokens)
    kwargs = causal_call(model, "", Request(model="", phase=phase, batch=BATCH, seq=seq, context=POSITIONS)).kwargs
    (cache,) = (value for value in kwargs.values() if isinstance(value, transformers.Cache))
    cache.layers[0].keys.normal_()
    cache.layers[0].values.normal_()
    return kwargs


def logits(model, kwargs, **options):
    return neuronscope.trace(model, kwargs, instance="trn1.32xlarge", **options)(**copy.deepcopy(kwargs)).logits


@pytest.mark.parametrize(("tokens", "tp"), [(1, 1), (1, 2), (1, 8), (3, 3), (POSITIONS, 2)])
def test_the_outputs_are_those_of_eager_pytorch(model, tokens, tp):
    kwargs = inputs_of(model, tokens)
    with torch.no_grad():
        expected = model(**copy.deepcopy(kwargs)).logits

    torch.testing.assert_close(logits(model, kwargs, tp=tp), expected, atol=1e-4, rtol=1e-4)


def test_absorbing_a_quantized_weight_rounds_it_as_expanding_does(model, monkeypatch):
    kwargs = inputs_of(model, 1)
    absorbed = logits(model, kwargs, tp=2, quantize="int8")
    monkeypatch.setattr("neuronscope.runtime.compiler.pipeline.absorb_projections", lambda graph: graph)

    torch.testing.assert_close(absorbed, logits(model, kwargs, quantize="int8"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("tokens", "depths"), [(1, RANK + ROTARY + RANK), (POSITIONS, OWN + ROTARY + VALUE)])
def test_decode_is_absorbed_and_prefill_is_expanded_and_both_are_split_by_heads(model, tokens, depths):
    graph = capture(model, (), inputs_of(model, tokens), shape_only=True).graph
    tables = tables_of(graph, instance="trn1.32xlarge", tp=2)
    each_token = LAYERS + EXPANSION + HEADS * POSITIONS * depths
    flops = 2 * BATCH * (tokens * each_token + WIDTH * VOCABULARY)

    assert tables.summary.model_flops == pytest.approx(flops, rel=0.002)  # The rotary angles are a small matmul too.
    attention = tables.ops[tables.ops["op"] == "aten.scaled_dot_product_attention"]
    fused_depths = depths - ROTARY if tokens == 1 else depths
    assert attention["model_flops"].sum() == 2 * BATCH * tokens * (HEADS // 2) * POSITIONS * fused_depths


@pytest.mark.parametrize("is_read_between", [False, True])
def test_slices_become_a_concatenation_only_if_nothing_comes_between_them(is_read_between):
    def fill(_, x):
        joined, part = x.new_empty(3, 8), x + 1
        joined[:, 4:] = part
        joined[:, :4] = joined[:, 4:] * 2 if is_read_between else x
        return joined

    x = torch.randn(3, 4)

    assert ("aten.cat" in op_names(tables_of(graph_of(Calls(fill), x)))) != is_read_between
    torch.testing.assert_close(neuronscope.trace(Calls(fill), x)(x), fill(None, x))
