import pytest
import torch
from torch import nn

import neuronscope
from neuronscope.runtime.emulator.links import link_time
from neuronscope.runtime.emulator.timing import Collective
from neuronscope.runtime.hardware.catalog import find_device
from neuronscope.runtime.ir.mesh import Group, group_along
from neuronscope.traces.settings.options import Options


def time_us(kind, size_bytes, group, instance):
    return link_time(Collective(kind, size_bytes, group), find_device(instance)).total_ns / 1000


@pytest.mark.parametrize(
    ("size_bytes", "measured_us"), [(2**20, 68), (4 * 2**20, 107), (64 * 2**20, 1214), (2**30, 18_930)]
)
def test_two_cores_on_one_chip_match_the_published_all_reduce(size_bytes, measured_us):
    assert time_us("all_reduce", size_bytes, Group(2), "trn1.2xlarge") == pytest.approx(measured_us, rel=0.25)


def test_a_small_collective_pays_only_for_the_levels_that_it_crosses():
    constants = find_device("trn1.32xlarge").constants

    assert time_us("all_reduce", 2, Group(2), "trn1.32xlarge") == pytest.approx(10, abs=0.01)
    # Four chips are three peers, and two doublings of a torus.
    among_four_chips_us = 10 + 3 * constants.peer_us + 2 * 1.5
    assert time_us("all_reduce", 2, Group(8), "trn1.32xlarge") == pytest.approx(among_four_chips_us, abs=0.01)


def test_one_more_byte_never_makes_a_collective_jump():
    sizes_bytes = [2**power for power in range(10, 25)]
    for size_bytes in sizes_bytes:
        before, after = (
            time_us("all_reduce", size, Group(64), "trn2.48xlarge") for size in (size_bytes, size_bytes + 1)
        )
        assert after == pytest.approx(before, rel=0.001)


def test_a_torus_beats_a_ring_and_a_gather_moves_half_as_much():
    reduce_us = time_us("all_reduce", 2**30, Group(24), "inf2.48xlarge")

    assert time_us("all_reduce", 2**30, Group(32), "trn1.32xlarge") < reduce_us
    assert time_us("all_gather", 2**30, Group(24), "inf2.48xlarge") == pytest.approx(reduce_us / 2, rel=0.01)


def test_the_mesh_runs_from_tensor_to_data_parallel():
    options = Options(tp=2, pp=3, dp=5)

    assert [group_along(axis, options) for axis in ("tp", "pp", "dp")] == [Group(2, 1), Group(3, 2), Group(5, 2 * 3)]


class TwoBlocks(nn.Module):
    def __init__(self, is_parallel):
        super().__init__()
        self.is_parallel = is_parallel
        self.first, self.second = (nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512)) for _ in "ab")

    def forward(self, x):
        hidden = self.first(x)
        return hidden, self.second(x if self.is_parallel else hidden)


@pytest.mark.parametrize("is_parallel", [True, False])
def test_a_collective_overlaps_only_the_work_that_does_not_need_it(is_parallel):
    x = torch.ones(256, 512)
    compiled = neuronscope.trace(TwoBlocks(is_parallel), x, shape_only=True, tp=2)
    with neuronscope.profile(advice=False) as run:
        compiled(x)
    collective = run.ops.query("bound == 'communication'").iloc[0]
    following = run.ops.query("module == 'second.0'").iloc[0]

    assert (following["start_s"] < collective["start_s"] + collective["duration_s"]) == is_parallel
    assert (collective["time_s"] < collective["duration_s"]) == is_parallel
    assert run.ops["time_s"].min() >= 0
    assert run.ops["time_s"].sum() == pytest.approx(run.summary.device_time_s)
