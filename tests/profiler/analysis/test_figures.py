"""The summary and the roofline, against values derived from the hardware's description."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from helpers import meta, only_row, profiled
from neuronscope.profiler.analysis.modules import module_tree
from neuronscope.profiler.analysis.utilization import busy_until_ns

BF16_PEAK = 2 * 128 * 128 * 2.8e9
BANDWIDTH = 272e9


def linear(rows, dtype=torch.bfloat16, **options):
    layer = nn.Linear(2048, 4096, bias=False, dtype=dtype, device="meta")
    return profiled(layer, meta(rows, 2048, dtype=dtype), **options)


@pytest.mark.parametrize(("rows", "bound", "cause"), [(1, "memory", "memory"), (1024, "compute", "compute")])
def test_a_linear_layer_on_each_side_of_the_ridge(rows, bound, cause):
    row = only_row(linear(rows), "aten.linear")

    assert row.hbm_bytes == (2048 * 4096 + rows * 2048 + rows * 4096) * 2
    assert row.intensity == pytest.approx(2 * rows * 2048 * 4096 / row.hbm_bytes)
    assert row.ridge == pytest.approx(BF16_PEAK / BANDWIDTH) == pytest.approx(337, abs=0.5)
    assert (row.bound, row.cause) == (bound, cause)


def test_fp32_has_a_quarter_of_the_peak():
    tables = linear(1024, torch.float32)

    assert only_row(tables, "aten.linear").ridge == pytest.approx(BF16_PEAK / 4 / BANDWIDTH)
    assert tables.summary.mfu == pytest.approx(2 * 1024 * 2048 * 4096 / (BF16_PEAK / 4) / tables.summary.device_time_s)


def test_element_wise_work_has_its_own_engines_ridge():
    row = only_row(profiled(torch.add, meta(2**22), meta(2**22)), "aten.add")

    assert (row.intensity, row.bound) == (pytest.approx(1 / 12), "memory")
    assert row.ridge == pytest.approx(128 * 1.12e9 / BANDWIDTH)


def test_pure_data_movement_is_memory_bound_with_no_ridge():
    row = only_row(profiled(torch.clone, meta(2**22)), "aten.clone")

    assert row.bound == "memory"
    assert np.isnan(row.ridge)


def test_throughput_cost_and_utilization_follow_from_the_times():
    summary = linear(8).summary

    assert summary.device_time_s <= summary.interval_s < summary.latency_s
    assert summary.throughput_per_s == pytest.approx(8 / summary.interval_s)
    assert summary.usd_per_million == pytest.approx(0.758 / 3600 / summary.throughput_per_s * 1e6)
    assert summary.mbu == pytest.approx(summary.hbm_bytes / BANDWIDTH / summary.device_time_s)
    assert summary.peak_memory_bytes == summary.hbm_bytes
    assert summary.memory_capacity_bytes == 16 * 2**30


def test_an_unknown_price_stays_unknown():
    assert linear(1, instance="trn2u.48xlarge").summary.usd_per_million is None


def test_skipped_attention_tiles_are_not_credited():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    summary = profiled(attend, meta(1, 1, 512, 128, dtype=torch.bfloat16)).summary

    assert summary.mfu == pytest.approx(summary.model_flops * (10 / 16) / BF16_PEAK / summary.device_time_s)


def test_time_hidden_behind_streaming_weights_belongs_to_the_weights():
    with torch.device("meta"):
        model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(2048, 2048), nn.Softmax(-1))))

    ops = profiled(model, meta(8, 2048), fusion=False).ops

    assert list(ops.loc[ops["op"] == "aten._softmax", "time_s"] > 0) == [False, False, False, True]


def test_overlapping_intervals_are_busy_once():
    assert busy_until_ns(pd.DataFrame({"start_ns": [0, 3], "end_ns": [5, 7]}), np.array([4, 100])).tolist() == [4, 7]


def test_only_like_layers_are_folded():
    def block(width, depth):
        return nn.Sequential(*(nn.Sequential(nn.Linear(width, width)) for _ in range(depth)))

    model = nn.Sequential(block(8, 3), nn.Linear(8, 16), block(16, 2), nn.Linear(16, 8))
    tables = profiled(model, torch.randn(2, 8))

    assert list(tables.ops["folded"])[:-1] == ["0.*.0"] * 3 + ["1"] + ["2.*.0"] * 2 + ["3"]
    assert module_tree(tables.ops).at[0, "time_ns"] == tables.record.device_ns
