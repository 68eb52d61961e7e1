"""The mechanisms of one core, against the published instruction costs."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import neuronscope
from helpers import meta, only_row, profiled
from neuronscope.runtime.emulator.cores.neuron_costs import matmul_cost, pass_cycles
from neuronscope.runtime.hardware.catalog import find_device, instance_names
from neuronscope.runtime.ops.work import ElementPass, Matmul
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import GIB, MIB

BF16 = torch.bfloat16


def stack(layers, width, dtype=BF16):
    return nn.Sequential(*(nn.Linear(width, width, bias=False, dtype=dtype, device="meta") for _ in range(layers)))


def busy_ns(tables, lane):
    own = tables.intervals.query("lane == @lane")
    return (own["end_ns"] - own["start_ns"]).sum()


@pytest.mark.parametrize(
    ("matmul", "instructions", "cycles_each"),
    [
        (Matmul(4096, 8192, 8192, "bf16"), 32_768, 512),  # Whole tiles of 128 x 128 x 512.
        (Matmul(512, 129, 128, "bf16"), 2, 512),  # One more element costs a whole tile.
        (Matmul(512, 8, 128, "bf16"), 1, 512),  # A short inner axis saves nothing.
        (Matmul(1, 1024, 2048, "bf16"), 8 * 16, 64),  # Matrix by vector: 64 cycles a block.
        (Matmul(1024, 3, 128, "bf16", taps=49), 49 * 2, 512),  # A matmul for each tap.
        (Matmul(512, 1, 1, "bf16", taps=9, groups=256), 9 * 2, 512),  # Depthwise: 128 groups at a time.
    ],
)
def test_tile_costs(matmul, instructions, cycles_each):
    assert matmul_cost(matmul) == (instructions * cycles_each, instructions)


def test_element_pass_costs():
    waiting = 100

    assert pass_cycles(ElementPass("add", 128 * 1000, "fp32"), 2) == 2 * 1000 + waiting
    assert pass_cycles(ElementPass("scale", 5, "fp32"), 1) == 64 + waiting
    assert pass_cycles(ElementPass("reduce", 4096, "fp32", row=4096), 1) == 4096 + waiting  # One row uses one lane.


def test_fp32_runs_at_a_quarter_of_the_rate():
    narrow, wide = (
        busy_ns(profiled(stack(1, 1024, dtype), meta(1024, 1024, dtype=dtype)), "tensor")
        for dtype in (BF16, torch.float32)
    )

    tiles_ns = (8 * 8 * 1024 + 8 * 1024) / 2.8  # The matmul, and transposing its left side.

    assert wide - narrow == pytest.approx(3 * tiles_ns, abs=2)


def test_a_transpose_uses_the_tensor_engine_and_a_plain_copy_does_not():
    assert busy_ns(profiled(lambda x: x.t().contiguous(), meta(512, 512)), "tensor") > 0
    assert busy_ns(profiled(torch.clone, meta(512, 512)), "tensor") == 0


def test_weights_are_loaded_again_at_each_use():
    summary = profiled(nn.Sequential(*[stack(1, 512)] * 5), meta(1, 512, dtype=BF16)).summary

    assert summary.weight_bytes == 512 * 512 * 2
    assert summary.hbm_bytes == 5 * summary.weight_bytes + 2 * 512 * 2


@pytest.mark.parametrize(("rows", "spilled_mib"), [(4096, 0), (16384, 2 * (32 - 12))])
def test_what_does_not_fit_in_half_of_sbuf_spills(rows, spilled_mib):
    assert profiled(stack(2, 1024), meta(rows, 1024, dtype=BF16)).ops["spill_bytes"].sum() == spilled_mib * MIB


def test_a_matmul_too_large_for_sbuf_reloads_its_tiles():
    row = only_row(profiled(torch.matmul, meta(4096, 8192, dtype=BF16), meta(8192, 8192, dtype=BF16)), "aten.matmul")

    # The sums are built in 2 x 4 blocks of 16 MiB.
    assert row.hbm_bytes == (4 * 64 + 2 * 128 + 64) * MIB


def test_small_transfers_cost_more_than_their_bytes():
    def lookup_ns(width):
        return busy_ns(
            profiled(functional.embedding, meta(2**20 // width, dtype=torch.long), meta(2**20, width)), "dma"
        )

    assert lookup_ns(1) > 2**20 / 128 * 600 > 100 * lookup_ns(1024)


def test_without_overlap_nothing_runs_beside_dma():
    overlapped, serial = (
        profiled(stack(8, 1024), meta(256, 1024, dtype=BF16), overlap=overlap) for overlap in (True, False)
    )
    dma, engines = serial.intervals.query("lane == 'dma'"), serial.intervals.query("lane != 'dma'")

    assert overlapped.summary.device_time_s < 0.8 * serial.summary.device_time_s
    assert not any(
        ((dma["start_ns"] < span.end_ns) & (span.start_ns < dma["end_ns"])).any() for span in engines.itertuples()
    )


def test_prefetched_bytes_belong_to_their_consumer():
    tables = profiled(stack(4, 1024), meta(2048, 1024, dtype=BF16))
    early = tables.intervals.query("activity == 'prefetch weights' and row == 3")

    assert early["size_bytes"].sum() == pytest.approx(2 * MIB, rel=1e-3)
    assert early["end_ns"].max() <= tables.ops.at[3, "start_ns"]
    assert list(tables.ops["weight_bytes"]) == [2 * MIB] * 4 + [0]


def test_flash_attention_stores_no_scores():
    inputs = [meta(1, 8, 4096, 64, dtype=BF16) for _ in range(3)]
    flash, materialized = (
        profiled(functional.scaled_dot_product_attention, *inputs, attention=kind).summary
        for kind in ("flash", "materialized")
    )

    assert flash.model_flops == materialized.model_flops
    assert flash.hbm_bytes == 4 * inputs[0].nbytes
    assert materialized.hbm_bytes > materialized.peak_memory_bytes > 8 * 4096 * 4096 * 2
    assert materialized.device_time_s > flash.device_time_s


def test_a_tiny_model_waits_for_the_host_and_queueing_hides_the_host_for_a_large_one():
    tiny, large = (profiled(stack(4, width), meta(1, width, dtype=BF16)) for width in (64, 4096))

    assert tiny.record.interval_ns == tiny.record.host_ns > tiny.record.device_ns
    assert large.record.interval_ns == large.record.device_ns == large.record.latency_ns - large.record.host_ns


def test_int8_halves_the_weights_and_shows_in_the_outputs():
    layer, x = nn.Linear(64, 3, bias=False), torch.randn(2, 64)
    scale = layer.weight.abs().amax(1, keepdim=True) / 127
    whole, stored = (
        profiled(stack(4, 4096), meta(1, 4096, dtype=BF16), quantize=kind).summary for kind in ("none", "int8")
    )

    torch.testing.assert_close(
        neuronscope.trace(layer, x, quantize="int8")(x), x @ ((layer.weight / scale).round() * scale).t()
    )
    assert stored.weight_bytes == 4 * (4096 * 4096 + 4096 * 4)  # A byte each, and a scale for each row.
    assert 0.5 < stored.device_time_s / whole.device_time_s < 0.75


@pytest.mark.parametrize(
    ("instance", "lnc", "cores", "memory_gib", "tflops", "ridge"),
    [
        ("inf1.24xlarge", None, 64, 2, 16.0, 298),
        ("inf2.48xlarge", None, 24, 16, 91.75, 337),
        ("Trn1n.32xlarge", None, 32, 16, 91.75, 337),
        ("trn2.48xlarge", 1, 128, 12, 78.64, 214),
        ("trn2.48xlarge", None, 64, 24, 157.29, 214),
        ("trn3.gen2-ultraserver", None, 576, 36, 157.29, 149),
    ],
)
def test_the_catalog(instance, lnc, cores, memory_gib, tflops, ridge):
    device = find_device(instance, lnc)
    peak = device.peak_flops_per_s("tensor", "bf16")

    assert (device.cores, device.memory_bytes) == (cores, memory_gib * GIB)
    assert (round(peak / 1e12, 2), round(peak / device.bandwidth_bytes_per_s)) == (tflops, ridge)


@pytest.mark.parametrize("instance", instance_names())
def test_every_instance_runs_on_all_its_cores(instance):
    tables = profiled(stack(2, 1024, torch.float32), meta(4, 1024), instance=instance, tp=find_device(instance).cores)

    assert 0 < tables.summary.mfu < 1


def test_inf1_casts_as_its_compiler_does():
    tables = profiled(stack(1, 64, torch.float32), meta(4, 64), instance="inf1.xlarge")

    assert only_row(tables, "aten.linear").dtype == "bf16"
    assert "no FP32 matmul" in tables.record.notes[0].text


def test_only_newer_chips_pair_their_cores():
    with pytest.raises(InputError, match="only Trn2 and Trn3"):
        find_device("inf2.xlarge", 2)
