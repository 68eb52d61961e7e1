"""What must hold for every schedule, on generated graphs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from helpers import graph_of, meta, tables_of
from neuronscope.profiler.analysis.memory import peak_memory
from neuronscope.profiler.running.estimate import estimate
from neuronscope.runtime.fences.pytorch import ShapeOnlyTensor
from neuronscope.runtime.options import parse_options

LAYERS = {
    "linear": lambda x, earlier, width: functional.linear(x, weight(width, x.shape[-1]), weight(width)),
    "gelu": lambda x, earlier, width: functional.gelu(x),
    "softmax": lambda x, earlier, width: x.softmax(-1),
    "norm": lambda x, earlier, width: functional.layer_norm(x, x.shape[-1:]),
    "residual": lambda x, earlier, width: x + next(y for y in earlier if y.shape == x.shape),
    "transpose": lambda x, earlier, width: x.t().contiguous(),
    "attention": lambda x, earlier, width: functional.scaled_dot_product_attention(
        *[x[None]] * 3, is_causal=width > 100
    )[0],
    "scan": lambda x, earlier, width: x.cumsum(-1),
    "sort": lambda x, earlier, width: x.sort().values,
    "lookup": lambda x, earlier, width: x[torch.zeros(width, dtype=torch.long)],
    "convolution": lambda x, earlier, width: functional.conv1d(x, weight(width, x.shape[0], 3), padding=1),
}


def weight(*shape):
    """A parameter of any size, with no storage."""
    return ShapeOnlyTensor.of(torch.nn.Parameter(meta(*shape)))


sizes = st.sampled_from([1, 3, 64, 130, 1024, 5000])
options = st.fixed_dictionaries(
    {
        "instance": st.sampled_from(["inf2.24xlarge", "trn1.32xlarge", "trn2.48xlarge", "inf1.6xlarge"]),
        "auto_cast": st.sampled_from(["none", "matmult", "all"]),
        "attention": st.sampled_from(["flash", "materialized"]),
        "quantize": st.sampled_from(["none", "none", "int8", "int4", "fp8", "mxfp4"]),
        "quantize_activations": st.booleans(),
        "tp": st.sampled_from([1, 1, 2, 3]),
        "pp": st.sampled_from([1, 1, 2]),
        "fusion": st.booleans(),
        "overlap": st.booleans(),
    }
)


@st.composite
def graphs(draw):
    layers = draw(st.lists(st.tuples(st.sampled_from(list(LAYERS)), sizes), min_size=1, max_size=10))

    def model(x):
        earlier = [x]
        for name, width in layers:
            earlier.append(LAYERS[name](earlier[-1], earlier, width))
        return earlier[-1].sort().values * 2  # Two kernels, so that there can be two stages.

    return graph_of(model, meta(draw(sizes), draw(sizes)))


generated = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@generated
@given(graphs(), options)
def test_an_engine_does_one_thing_at_a_time(graph, options):
    tables = tables_of(graph, **options)

    for _, lane in tables.intervals.sort_values("start_ns").groupby(["stage", "lane"]):
        assert (lane["start_ns"].to_numpy()[1:] >= lane["end_ns"].to_numpy()[:-1]).all()
        assert 0 <= lane["start_ns"].min() < lane["end_ns"].max() <= tables.record.device_ns


@generated
@given(graphs(), options)
def test_nothing_starts_before_its_inputs(graph, options):
    program, trace = estimate(graph, parse_options(options))
    intervals = trace.tables["intervals"].to_pandas().query("activity != 'prefetch weights' and microbatch == 0")
    computing = intervals[intervals["lane"] != "dma"].groupby("row").agg({"start_ns": "min", "end_ns": "max"})
    spans = intervals.groupby("row").agg({"start_ns": "min", "end_ns": "max"})
    kernels = [kernel for stage in program.stages for kernel in stage.kernels]

    writers = {}
    operators = [(number, operator) for number, kernel in enumerate(kernels) for operator in kernel]
    for row, (kernel, operator) in enumerate(operators):
        sources = [writers[read.view.buffer] for read in operator.reads if read.view.buffer in writers]
        for earlier_kernel, earlier in sources:
            if earlier_kernel != kernel and {earlier, row} <= set(spans.index):
                assert spans.at[row, "start_ns"] >= spans.at[earlier, "end_ns"]
            elif {earlier, row} <= set(computing.index):  # Fused: it follows tile by tile.
                assert (computing.loc[row] >= computing.loc[earlier]).all()
        writers |= {write.view.buffer: (kernel, row) for write in operator.writes}


@generated
@given(graphs(), options)
def test_nothing_beats_the_roofline(graph, options):
    tables = tables_of(graph, **options)
    hardware, summary = tables.record.hardware, tables.summary
    dma = tables.intervals[tables.intervals["lane"] == "dma"]
    dma_s = (dma["end_ns"] - dma["start_ns"]).groupby(dma["row"].map(tables.ops["kernel"])).sum() / 1e9

    for number, kernel in tables.ops.groupby("kernel"):
        assert dma_s.get(number, 0) >= kernel["hbm_bytes"].sum() / hardware.bandwidth_bytes_per_s
        if kernel["ridge"].notna().all():
            peak = kernel["ridge"].iloc[0] * hardware.bandwidth_bytes_per_s
            assert kernel["duration_s"].iloc[0] >= kernel["engine_flops"].sum() / peak
    assert 0 <= summary.mfu <= 1
    assert 0 < summary.mbu <= 1


@generated
@given(graphs(), options)
def test_the_shares_add_up_and_sbuf_is_never_overfull(graph, options):
    tables = tables_of(graph, **options)
    summary = tables.summary

    assert (tables.ops["time_ns"] >= 0).all()
    assert tables.ops["time_ns"].sum() == tables.record.device_ns
    assert sum(summary.time_by_cause_s.values()) == pytest.approx(summary.latency_s, rel=1e-12)
    assert (tables.ops["model_flops"] * tables.ops["ranks"]).sum() == pytest.approx(
        summary.model_flops, abs=2 * len(tables.ops)
    )
    assert peak_memory(tables.buffers, "sbuf").size_bytes <= tables.record.hardware.sbuf_bytes
    assert summary.interval_s <= summary.latency_s
    assert estimate(graph, parse_options(options))[0].peak_memory_bytes == summary.peak_memory_bytes


@settings(generated, max_examples=15)
@given(graphs(), options)
def test_the_same_input_gives_the_same_tables(graph, options):
    first, second = (estimate(graph, parse_options(options))[1] for _ in range(2))

    assert first == second
