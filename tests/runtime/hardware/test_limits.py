"""The limits of AWS's instances: tensor-parallel degrees, and the memory that a pair of cores shares."""

import pytest
import torch
from torch import nn

from helpers import graph_of, meta, mlp, profiled
from neuronscope.profiler.running.estimate import compile_program
from neuronscope.runtime.hardware.catalog import find_device
from neuronscope.runtime.options import parse_options
from neuronscope.traces.units import GIB


def layers_of(*sizes_gib):
    """Each layer has FP32 weights of the given size."""
    rows = 16_384  # 16,384 x 16,384 x 4 bytes are 1 GiB.
    pairs = [
        (nn.Linear(rows, size * rows // 2, False, "meta"), nn.Linear(size * rows // 2, rows, False, "meta"))
        for size in sizes_gib
    ]
    return graph_of(nn.Sequential(*(layer for pair in pairs for layer in pair)), meta(1, rows), shape_only=True)


@pytest.mark.parametrize(
    ("instance", "lnc", "degrees"),
    [
        ("trn1.32xlarge", None, [1, 2, 8, 16, 32]),
        ("inf2.24xlarge", None, [1, 2, 4, 8, 12]),
        ("trn2.3xlarge", None, [1, 2, 4]),
        ("trn2.3xlarge", 1, [1, 2, 4, 8]),
        ("trn2.ultraserver", None, [1, 2, 4, 8, 16, 32, 64]),
    ],
)
def test_only_listed_degrees_are_recommended(instance, lnc, degrees):
    assert find_device(instance, lnc).recommended_tp() == degrees


@pytest.mark.parametrize(
    ("instance", "tp", "warns"),
    [("trn1.32xlarge", 4, True), ("trn1.32xlarge", 8, False), ("inf2.48xlarge", 4, False), ("inf2.48xlarge", 16, True)],
)
def test_an_unsupported_degree_runs_with_a_warning(instance, tp, warns):
    record = profiled(mlp(), torch.randn(4, 64), instance=instance, tp=tp).record

    assert record.ranks == tp
    assert any(note.is_warning and f"does not support --tp {tp}" in note.text for note in record.notes) == warns


@pytest.mark.parametrize(
    ("size_gib", "options", "capacity_gib", "fits"),
    [
        (20, {}, 24, True),
        (26, {}, 24, False),
        (20, {"dp": 2}, 12, False),
        (20, {"tp": 2}, 12, True),
        (26, {"tp": 2}, 12, False),
        (26, {"pp": 2}, 12, False),
    ],
)
def test_with_lnc_1_the_busy_cores_of_a_pair_share_24_gib(size_gib, options, capacity_gib, fits):
    program = compile_program(layers_of(size_gib), parse_options({"instance": "trn2.3xlarge", "lnc": 1, **options}))

    assert program.memory_capacity_bytes / GIB == pytest.approx(capacity_gib, rel=1e-3)
    assert program.fits == fits


def test_unequal_stages_fit_if_their_sum_does():
    model = nn.Sequential(nn.Linear(65_536, 65_536, False, "meta"), nn.Linear(65_536, 16_384, False, "meta"))
    options = parse_options({"instance": "trn2.3xlarge", "lnc": 1, "pp": 2})
    program = compile_program(graph_of(model, meta(1, 65_536), shape_only=True), options)

    assert program.peak_memory_bytes / GIB == pytest.approx(16, rel=1e-3)
    assert program.memory_capacity_bytes / GIB == pytest.approx(24 * 16 / (16 + 4), rel=1e-3)
    assert program.fits


@pytest.mark.parametrize(("dp", "capacity_gib"), [(1, 24), (8, 12)])
def test_a_result_reports_the_memory_that_its_core_has(dp, capacity_gib):
    summary = profiled(mlp(), torch.randn(4, 64), instance="trn2.3xlarge", lnc=1, dp=dp).summary

    assert summary.memory_capacity_bytes == capacity_gib * GIB
