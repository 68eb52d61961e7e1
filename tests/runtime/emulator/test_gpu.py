import pytest
import torch
from torch import nn

from helpers import only_row, profiled
from neuronscope.runtime.emulator.links import link_time
from neuronscope.runtime.emulator.timing import Collective
from neuronscope.runtime.hardware.catalog import find_device, gpu_instance_names
from neuronscope.runtime.ir.mesh import Group


def linear(rows, inputs, outputs, instance="p5.48xlarge", **options):
    layer = nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16, device="meta")
    return profiled(layer, torch.ones(rows, inputs, dtype=torch.bfloat16), instance=instance, **options)


def test_one_tile_past_a_wave_costs_a_whole_wave():
    # An H100 has 132 multiprocessors, and each takes a tile of 128 x 64.
    full, spilling = (only_row(linear(128, 256, 64 * tiles), "aten.linear") for tiles in (132, 133))

    assert full.padded_flops == full.model_flops == 2 * 128 * 256 * 64 * 132
    assert spilling.padded_flops == 2 * full.padded_flops


def test_a_matrix_vector_product_takes_its_least_time_and_its_bytes():
    constants = find_device("p5.48xlarge").constants
    moving_s = 2 * (4096 * 8192 + 4096 + 8192) / (3350e9 * constants.dma_efficiency)

    device_s = linear(1, 4096, 8192).summary.device_time_s
    assert device_s == pytest.approx(constants.kernel_gap_us / 1e6 + moving_s, rel=0.01)


@pytest.mark.parametrize("instance", gpu_instance_names())
def test_every_gpu_is_priced_and_only_a_measured_one_has_a_band(instance):
    tables = linear(512, 1024, 1024, instance)

    assert tables.summary.usd_per_million > 0
    assert 0 < tables.summary.mfu < 1
    assert (tables.summary.error_band is not None) == instance.startswith(("p4de.", "p5.", "g6e."))
    assert "good serving stack" in str(tables.record.notes[0])


def test_a_type_that_the_gpu_lacks_is_said():
    assert "the T4 has no bf16 matmuls" in str(linear(8, 8, 8, "g4dn.xlarge").record.notes[-1])


@pytest.mark.parametrize(
    ("instance", "ranks", "measured_us"),
    [("p5.48xlarge", 8, 198.7), ("g6e.48xlarge", 2, 1689), ("g6e.48xlarge", 4, 9837)],
)
def test_an_all_reduce_of_32_mib_matches_nccl(instance, ranks, measured_us):
    time = link_time(Collective("all_reduce", 2**25, Group(ranks)), find_device(instance))

    assert time.total_ns / 1000 == pytest.approx(measured_us, rel=0.15)
