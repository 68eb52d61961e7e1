"""Tensor parallelism. Executing a sharded program runs every rank, collectives included."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import neuronscope
from helpers import REFERENCE_MODELS, Calls, mlp, profiled, tables_of
from neuronscope.profiler.running.estimate import compile_program
from neuronscope.runtime.compiler.shard.cut import grouped_cut
from neuronscope.runtime.frontends.models.loader import capture_source, find_source
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.settings.options import Options
from zoo import add_adapters, write_config, write_model

INSTANCE = "trn1.32xlarge"
DECODERS = ["gpt2", "llama", "mixtral", "mistral", "qwen3", "phi3", "gpt_neox", "gemma2", "cohere"]


def collectives(tables):
    """Count each kind of collective in a program."""
    names = tables.ops.loc[tables.ops["bound"] == "communication", "op"]
    return names.str.removeprefix("neuronscope.").value_counts().to_dict()


def shapes_of(folder, **request):
    return capture_source(find_source(Request(model=str(folder), **request)), shape_only=True).graph


def assert_equal_to_unsharded(built, **options):
    """The comparison includes caches, both as results and as arguments that the call updates."""
    given, expected = copy.deepcopy(built.kwargs), copy.deepcopy(built.kwargs)
    for first, second in zip(trees.flatten(given, {})[0], trees.flatten(expected, {})[0], strict=True):
        if first.is_floating_point():
            second.copy_(first.normal_())

    outputs = neuronscope.trace(built.model, built.kwargs, instance=INSTANCE, **options)(**given)
    with torch.no_grad():
        reference = built.model(**expected)

    tensors = [trees.flatten(pair, {})[0] for pair in ((outputs, given), (reference, expected))]
    torch.testing.assert_close(*tensors, atol=1e-4, rtol=1e-4)


def built_with_biases(folder, name, changes=None, **request):
    folder = write_model(folder, name, **changes or {})
    built = find_source(Request(model=str(folder), batch=2, **request)).build(shape_only=False)
    for parameter in built.model.parameters():  # As initialised, biases are zero and would hide a fault.
        parameter.data.add_(torch.randn_like(parameter) * 0.1)
    return built


@pytest.mark.parametrize("name", ["bert", "t5", "vit", "whisper", "clip", "resnet", "convnext", *DECODERS])
@pytest.mark.parametrize("tp", [2, 3, 8])
def test_every_rank_together_gives_the_unsharded_outputs(tmp_path, name, tp):
    assert_equal_to_unsharded(built_with_biases(tmp_path, name, seq=6), tp=tp)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize(
    "options", [{}, {"tp": 2, "pp": 2, "microbatches": 2}, {"tp": 6, "attention": "materialized"}], ids=str
)
def test_prefill_and_decode_update_the_whole_cache(tmp_path, name, phase, options):
    assert_equal_to_unsharded(built_with_biases(tmp_path, name, phase=phase, seq=5, context=7), **options)


@pytest.mark.parametrize("name", ["bert", *DECODERS])
def test_a_layer_needs_two_all_reduces_whatever_its_code_looks_like(tmp_path, name):
    def collectives_with(layers):
        setting = "n_layer" if name == "gpt2" else "num_hidden_layers"
        graph = shapes_of(write_config(tmp_path, name, **{setting: layers}), seq=4, batch=2)
        return collectives(tables_of(graph, instance=INSTANCE, tp=2))

    two_layers, four_layers = collectives_with(2), collectives_with(4)

    assert four_layers == two_layers | {"all_reduce": two_layers["all_reduce"] + 2 * 2}


def _attention_with_copied_heads(self, x):
    query, key, value = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in self.qkv(x).split([32, 8, 8], -1))
    key, value = (part.repeat_interleave(4, dim=1) for part in (key, value))
    return self.out(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


def test_a_model_that_copies_its_kv_heads_is_still_split_by_query_heads():
    model, x = Calls(_attention_with_copied_heads, qkv=nn.Linear(16, 48), out=nn.Linear(32, 16)), torch.randn(2, 5, 16)

    tables = profiled(model, x, instance=INSTANCE, tp=8)

    torch.testing.assert_close(neuronscope.trace(model, x, instance=INSTANCE, tp=8)(x), model(x))
    assert collectives(tables) == {"all_reduce": 1}
    assert tables.ops.query("module == 'qkv'")["shapes"].str.endswith("[2, 5, 4]").all()  # One head of each kind.


def test_llama_3_8b_on_8_cores():
    graph = shapes_of(REFERENCE_MODELS / "llama-3-8b", phase="decode", context=1024)

    whole, tables = (tables_of(graph, instance=INSTANCE, tp=tp) for tp in (1, 8))

    assert collectives(tables) == {"all_reduce": 65, "all_gather": 1}
    assert tables.peak.bytes_by_kind["weights"] == pytest.approx(2.01e9, rel=0.002)
    assert tables.peak.bytes_by_kind["cache"] == pytest.approx(32 * 2 * 1024 * 128 * 2, rel=0.001)
    assert (tables.summary.model_flops, tables.summary.weight_bytes) == (
        whole.summary.model_flops,
        whole.summary.weight_bytes,
    )
    assert (tables.ops["model_flops"] * tables.ops["ranks"]).sum() == whole.summary.model_flops
    assert tables.record.notes == ()


def test_padding_and_replication_are_told_and_not_credited():
    tables = tables_of(
        shapes_of(REFERENCE_MODELS / "llama-3-8b", phase="decode", context=128), instance="inf2.48xlarge", tp=24
    )
    key = tables.ops.query("module == 'model.layers.0.self_attn.k_proj'").iloc[0]

    assert (
        "32 query heads are padded to 48 and 8 KV heads are replicated to 24, which wastes"
        in tables.record.notes[0].text
    )
    assert key["flops"] == 2 * 4096 * 128
    assert key["model_flops"] == round(key["flops"] / 3)


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (64, 8), (14, 2), (9, 3)])
@pytest.mark.parametrize("ranks", [2, 3, 5, 12, 24, 64])
def test_each_query_head_has_one_owner_who_has_its_kv_head(heads, kv_heads, ranks):
    cut = grouped_cut(heads, kv_heads, ranks)
    owned = [
        (rank, head) for rank in range(ranks) for head in range(cut.starts[rank], cut.starts[rank] + cut.counts[rank])
    ]

    assert [head for _, head in owned] == list(range(heads))
    for rank, head in owned:
        local_kv = (head - cut.starts[rank]) // (cut.size // cut.groups.size)
        assert cut.groups.starts[rank] + local_kv == head // (heads // kv_heads)


def test_experts_add_up_after_their_routing_weights(tmp_path):
    tables = tables_of(shapes_of(write_config(tmp_path, "mixtral"), seq=6), instance=INSTANCE, tp=2)

    assert set(tables.ops.query("op == 'neuronscope.all_reduce'")["min_bytes"]) == {2 * 6 * 32 * 4}


def test_sharding_combines_with_quantizing_and_survives_a_file():
    model, x = mlp(), torch.randn(3, 64)
    neuronscope.trace(model, x, quantize="int8", tp=2).save("m.nsprog")

    torch.testing.assert_close(
        neuronscope.load_program(Path("m.nsprog"))(x), neuronscope.trace(model, x, quantize="int8")(x)
    )


@pytest.mark.parametrize(
    "between",
    [lambda y: 1 - y, torch.ops.aten.gelu_, nn.Mish(inplace=True), nn.Threshold(0, 0, inplace=True), nn.LogSigmoid()],
)
def test_any_elementwise_operator_keeps_two_layers_split(between):
    model = Calls(lambda self, x: self.down(between(self.up(x))), up=nn.Linear(8, 16), down=nn.Linear(16, 8))
    x = torch.randn(3, 8)

    assert "neuronscope.all_gather" not in list(profiled(model, x, tp=2).ops["op"])
    torch.testing.assert_close(neuronscope.trace(model, x, tp=2)(x), model(x))


def exchanged(built):
    """Count the collectives on two cores, by their kind and the length of their last axis."""
    captured = capture(built.model, (), built.kwargs)
    graph = compile_program(captured.graph, Options(instance=INSTANCE, tp=2)).graph
    nodes = [node for node in graph.nodes if operator_of(node).collective and not node.is_executor_only]
    return Counter((operator_of(node).collective, node.output.shape[-1]) for node in nodes)


def adapted_llama(folder, **adapter):
    built = built_with_biases(folder, "llama", seq=6, changes={"num_hidden_layers": 1, "attention_bias": True})
    add_adapters(built.model.model.layers, **adapter)
    return built


def test_adapters_share_their_layers_all_reduce(tmp_path):
    built = adapted_llama(tmp_path)

    # The embedding, attention and the MLP each add up 32 features, and the 100 logits are gathered.
    assert exchanged(built) == {("all_reduce", 32): 3, ("all_gather", 100): 1}
    assert_equal_to_unsharded(built, tp=3)


def test_an_adapter_that_is_added_in_place_adds_up_its_own_narrow_sums(tmp_path):
    built = adapted_llama(tmp_path, in_place=True)

    assert exchanged(built) == {("all_reduce", 32): 3, ("all_reduce", 2): 2, ("all_gather", 100): 1}
    assert_equal_to_unsharded(built, tp=2)


def test_an_adapters_dropout_is_split_with_it(tmp_path):
    built = adapted_llama(tmp_path, dropout=0.1)

    built.model.train()

    assert exchanged(built) == {("all_reduce", 32): 3, ("all_gather", 100): 1}


ONE_LAYER = {"num_hidden_layers": 1}
GROUPED = {"new_decoder_architecture": True, "num_kv_heads": 2}
LAYERS = {
    # Each case has its changes to the config, and the all-reduces of its layers, by the length of their last axis.
    "heads merged with the batch": ("bloom", {}, {32: 2}),
    "one KV head in a fused projection": ("falcon", {}, {32: 2}),
    "groups of heads in a fused projection": ("falcon", GROUPED, {32: 2}),
    "a norm over all heads": ("olmo2", {}, {32: 2, 1: 2}),
    # The step sizes (2) and the input and output matrices (4 each) are sums over all channels.
    "a selective scan": ("mamba", ONE_LAYER, {32: 1, 2 + 4 + 4: 1}),
    "a chunked scan": ("mamba2", {}, {32: 1}),
    "a chunked scan with one group": ("mamba2", {"n_groups": 1}, {32: 1, 1: 1}),
    "linear attention": ("qwen3_next", {}, {32: 4}),
}


@pytest.mark.parametrize("case", LAYERS)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_layer_is_split_and_keeps_its_outputs_and_caches(tmp_path, case, phase):
    name, changes, all_reduces = LAYERS[case]
    built = built_with_biases(tmp_path, name, changes=changes, phase=phase, seq=7, context=9)

    # Three ranks need padding, so the two phases between them try even and uneven cuts.
    assert_equal_to_unsharded(built, tp=2 if phase == "prefill" else 3)

    counts = exchanged(built)
    embedding_and_logits = Counter({("all_reduce", 32): 1, ("all_gather", 100): 1})
    assert counts - embedding_and_logits == {("all_reduce", length): count for length, count in all_reduces.items()}


def test_a_norm_over_all_heads_counts_a_replicated_head_once(tmp_path):
    assert_equal_to_unsharded(built_with_biases(tmp_path, "olmo2", seq=3), tp=5)
