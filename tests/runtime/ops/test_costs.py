"""Counts that other tools get wrong. A multiply-add is two FLOPs, and bias is not a model FLOP."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import neuronscope
from helpers import Calls, graph_of, meta, only_row, op_names, profiled, tables_of
from neuronscope.runtime.frontends.models.loader import capture_source, find_source
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.ops import reads_of, work_of
from zoo import write_config

attention = functional.scaled_dot_product_attention


def grouped_attention(query, key, value):
    return attention(query, key, value, enable_gqa=True)


def flops(model, *shapes):
    return profiled(model, *(torch.randn(shape) for shape in shapes)).summary.model_flops


def from_config(folder, text, **request):
    (folder / "config.json").write_text(text)
    return tables_of(capture_source(find_source(Request(model=str(folder), **request)), shape_only=True).graph)


def test_fused_attention_counts_once():
    assert flops(attention, *[(1, 12, 64, 64)] * 3) == 12 * 2 * (2 * 64 * 64 * 64) == 12_582_912


def test_masked_attention_counts_in_full():
    assert (
        flops(lambda q, k, v: attention(q, k, v, is_causal=True), *[(1, 2, 512, 16)] * 3) == 2 * 2 * 2 * 512 * 512 * 16
    )


def test_attention_with_other_lengths_and_depths():
    assert flops(attention, (2, 3, 5, 7), (2, 3, 11, 7), (2, 3, 11, 13)) == 2 * 3 * 2 * 5 * 11 * (7 + 13)


def test_bert_base(tmp_path):
    summary = from_config(tmp_path, '{"model_type": "bert", "architectures": ["BertModel"]}', seq=128).summary

    layer = 2 * 128 * 768 * (4 * 768 + 2 * 3072) + 2 * 2 * 128 * 128 * 768
    assert summary.model_flops == 12 * layer + 2 * 768 * 768 == 22_348_431_360


def test_grouped_attention_flops_follow_query_heads():
    assert (
        flops(grouped_attention, (1, 8, 16, 32), (1, 2, 16, 32), (1, 2, 16, 32)) == 8 * 2 * 2 * 16 * 16 * 32 == 262_144
    )


def test_grouped_attention_bytes_follow_kv_heads():
    query, key, value = (
        meta(1, heads, length, 128, dtype=torch.bfloat16) for heads, length in [(32, 1), (8, 1024), (8, 1024)]
    )

    row = only_row(profiled(grouped_attention, query, key, value), "aten.scaled_dot_product_attention")

    assert row.min_bytes == row.hbm_bytes == 4_194_304 + 2 * (32 * 128 * 2)  # K and V, then the query and the result.


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (nn.ConvTranspose2d(32, 1, 3), (1, 32, 1, 1), 576),
        (nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2), (2, 4, 5), 2 * (2 * 5) * 3 * 4 * 3),
        (nn.Conv2d(8, 8, 3, padding=1, groups=8), (1, 8, 8, 8), 27_648 // 3),
        (nn.Conv1d(3, 5, 3, dilation=2), (2, 3, 11), 2 * (2 * 7) * 3 * 3 * 5),
        (nn.Conv3d(2, 3, (1, 2, 3), stride=(1, 2, 3)), (1, 2, 4, 4, 6), 2 * (4 * 2 * 2) * 6 * 2 * 3),
        (nn.Conv2d(3, 5, 3), (3, 6, 7), 2 * (4 * 5) * 9 * 3 * 5),
    ],
)
def test_convolutions(layer, shape, expected):
    with FlopCounterMode(display=False) as second_opinion:
        layer(torch.randn(shape))

    assert flops(layer, shape) == expected == second_opinion.get_total_flops()


def test_a_strided_convolution_reads_only_what_it_touches():
    row = only_row(profiled(nn.Conv2d(4, 6, 1, stride=2, bias=False), torch.randn(1, 4, 8, 8)), "aten.convolution")

    assert row.min_bytes == (4 * 4 * 4 + 6 * 4 + 6 * 4 * 4) * 4


@pytest.mark.parametrize(
    ("layer", "per_token"),
    [
        (nn.LSTM(10, 20), 72_000 // 15),
        (nn.GRU(10, 20), 2 * 3 * 20 * (10 + 20)),
        (nn.RNN(10, 20, bias=False), 2 * 20 * (10 + 20)),
        (nn.LSTM(10, 20, 2, bidirectional=True), 2 * (2 * 80 * (10 + 20) + 2 * 80 * (40 + 20))),
        (nn.LSTM(10, 20, proj_size=7), 2 * 80 * (10 + 7) + 2 * 20 * 7),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_compiled_and_under_autograd(layer, per_token):
    with neuronscope.profile() as run:
        layer(torch.randn(5, 3, 10))

    assert flops(layer, (5, 3, 10)) == run.summary.model_flops == 5 * 3 * per_token
    assert run.summary.unmodelled_ops == []


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (torch.matmul, [(2, 8, 16), (2, 16, 4)], 2_048),
        (torch.matmul, [(64, 32), (32,)], 4_096),
        (torch.matmul, [(3,), (2, 3, 5)], 2 * 2 * 3 * 5),
        (torch.matmul, [(7,), (7,)], 2 * 7),
        (torch.matmul, [(2, 1, 3, 5), (4, 5, 7)], 2 * 4 * 2 * 3 * 5 * 7),
        (torch.mm, [(3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (torch.mv, [(3, 5), (5,)], 2 * 3 * 5),
        (torch.dot, [(5,), (5,)], 2 * 5),
        (torch.addmm, [(7,), (3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (torch.Tensor.addmm_, [(3, 7), (3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (torch.addmv, [(3,), (3, 5), (5,)], 2 * 3 * 5),
        (torch.baddbmm, [(2, 3, 7), (2, 3, 5), (2, 5, 7)], 2 * 2 * 3 * 5 * 7),
        (torch.addbmm, [(3, 7), (2, 3, 5), (2, 5, 7)], 2 * 2 * 3 * 5 * 7),
        (functional.linear, [(2, 3, 5), (7, 5), (7,)], 2 * 2 * 3 * 5 * 7),
        (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, 3, 5), (2, 7, 5)], 2 * 2 * 3 * 5 * 7),
        (lambda a, b: torch.tensordot(a, b, 2), [(3, 2, 5), (2, 5, 7)], 2 * 3 * 10 * 7),
        (functional.bilinear, [(2, 3), (2, 5), (7, 3, 5)], 2 * 2 * 7 * 5 * (3 + 1)),
        (nn.LSTMCell(10, 20), [(3, 10)], 2 * 3 * 80 * (10 + 20)),
        (nn.GRUCell(10, 20), [(3, 10)], 2 * 3 * 60 * (10 + 20)),
    ],
)
def test_matmuls(function, shapes, expected):
    assert flops(function, *shapes) == expected


def test_the_fast_path_hides_nothing():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    with torch.no_grad(), neuronscope.profile() as run:
        layer(torch.randn(1, 16, 64))

    assert flops(layer, (1, 16, 64)) == run.summary.model_flops == 1_114_112


def test_tied_weights_count_once_and_the_head_still_costs(tmp_path):
    tables = from_config(tmp_path, '{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}', seq=1)

    assert tables.summary.parameters == 124_439_808
    assert tables.summary.weight_bytes == 4 * 124_439_808
    assert tables.ops.query("module == 'lm_head'")["model_flops"].sum() == 2 * 768 * 50257 == 77_194_752


@pytest.mark.parametrize(
    "lookup",
    [functional.embedding, lambda ids, table: table[ids], lambda ids, table: table.index_select(0, ids)],
)
def test_a_lookup_reads_only_its_rows(lookup):
    (row, _) = profiled(lookup, torch.arange(128), meta(30522, 768)).ops.itertuples()

    assert row.flops == 0
    assert row.min_bytes == row.hbm_bytes == 393_216 + 128 * 8 + 393_216  # Rows, ids and result.
    assert row.bound == "memory"


def test_a_lookup_never_reads_more_than_its_table():
    row = only_row(profiled(functional.embedding, torch.zeros(100, dtype=torch.long), meta(2, 8)), "aten.embedding")

    assert row.min_bytes == 2 * 8 * 4 + 100 * 8 + 100 * 8 * 4


@pytest.mark.parametrize(("tokens", "weight_bytes"), [(1, 98_304), (64, 393_216)])
def test_only_the_chosen_experts_are_charged(tmp_path, tokens, weight_bytes):
    write_config(tmp_path, "mixtral", hidden_size=64, intermediate_size=128, num_local_experts=8, num_hidden_layers=1)
    graph = capture_source(find_source(Request(model=str(tmp_path), seq=tokens, dtype="bf16")), shape_only=True).graph
    ops = tables_of(graph).ops
    experts = [node for node in graph.nodes if node.op == "aten._grouped_mm"]

    read = [access for node in experts for access in reads_of(node, work_of(node), graph.buffers)]

    assert ops[ops["module"].str.endswith("experts")]["model_flops"].sum() == tokens * 98_304
    assert ops[ops["module"].str.endswith("gate")]["model_flops"].sum() == tokens * 1_024
    assert sum(access.size_bytes for access in read if access.argument == "mat2") == weight_bytes


def _assign_slice(cache, position, new):
    cache[:, :, 5:6] = new


def _assign_index(cache, position, new):
    cache[:, :, position] = new


@pytest.mark.parametrize(
    "update",
    [
        lambda cache, position, new: cache.index_copy_(2, position, new),
        lambda cache, position, new: cache.scatter_(2, position.expand(1, 8, 1, 128), new),
        _assign_slice,
        _assign_index,
    ],
)
def test_a_cache_update_writes_only_its_slice(update):
    cache, new = meta(1, 8, 1024, 128, dtype=torch.bfloat16), meta(1, 8, 1, 128, dtype=torch.bfloat16)

    (row, _) = profiled(update, cache, torch.tensor([5]), new).ops.itertuples()

    assert row.written_bytes == 2_048
    assert row.min_bytes in (2 * 2_048, 2 * 2_048 + 8)  # The new token is read too, and perhaps its position.


def test_views_move_nothing():
    tables = profiled(lambda x: x.view(4, 6).t()[1:].unsqueeze(0).expand(3, -1, -1).detach(), torch.randn(24))

    assert op_names(tables) == []
    assert tables.summary.hbm_bytes == 0


@pytest.mark.parametrize(
    ("function", "read", "written"),
    [
        (lambda x: x * x, 60, 60),
        (lambda x: x[:2] + 1, 20, 20),
        (lambda x: x[0].expand(7, 10) + 1, 10, 70),
        (lambda x: x[1:] - x[:-1], 60, 50),
        (lambda x: x.unfold(1, 3, 1).sum(-1), 60, 48),
        (lambda x: x.t().contiguous(), 60, 60),
        (lambda x: x.sum(1), 60, 6),
        (lambda x: torch.cat([x, x]), 60, 120),
        (lambda x: x.softmax(-1), 60, 60),
        (lambda x: functional.avg_pool2d(x[None], 2), 60, 15),
    ],
)
def test_each_distinct_element_counts_once(function, read, written):
    (row, _) = profiled(function, torch.randn(6, 10)).ops.itertuples()

    assert row.min_bytes == (read + written) * 4


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x + x, 60),
        (torch.tanh, 60),
        (lambda x: x.sum(), 60),
        (lambda x: x.mean(1), 60 + 6),
        (lambda x: x.softmax(-1), 5 * 60),  # Maximum, subtract, exponentiate, sum, divide.
        (nn.LayerNorm(10), (3 + 2 + 2) * 60),  # Statistics, normalize, scale and shift.
        (lambda x: functional.max_pool2d(x[None], 3, 1), 9 * 4 * 8),
        (lambda x: functional.adaptive_avg_pool2d(x[None], (3, 5)), 60 + 15),
    ],
)
def test_arithmetic_outside_matmuls_is_not_model_flops(function, expected):
    (row, _) = profiled(function, torch.randn(6, 10)).ops.itertuples()

    assert (row.flops, row.model_flops) == (expected, 0)


def test_an_operator_without_a_rule_pays_for_its_bytes_and_is_listed():
    tables = profiled(Calls(lambda self, x: torch.renorm(x, 2, 0, 1)), torch.randn(8, 8))
    row = tables.ops.astype(object).iloc[0]

    assert tables.summary.unmodelled_ops == ["aten.renorm"]
    assert row["hbm_bytes"] == row["min_bytes"] == 2 * 64 * 4
    assert row["time_s"] > 0
    assert row[["flops", "bound", "intensity"]].isna().all()


def test_matmul_flops_agree_with_pytorch_on_a_whole_network():
    model, images = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 36, 5)), torch.randn(2, 3, 8, 8)
    with FlopCounterMode(display=False) as second_opinion:
        model(images)

    assert tables_of(graph_of(model, images)).summary.model_flops == second_opinion.get_total_flops()
