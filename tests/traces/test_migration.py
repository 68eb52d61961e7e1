"""Traces that the release of format 1 wrote keep their times, and gain the columns of format 2."""

import pytest

import neuronscope
from helpers import ROOT

FORMAT_1 = ROOT / "tests/fixtures/format-1"


def test_a_pipeline_keeps_its_times_on_the_critical_path_and_says_so(cli):
    run = neuronscope.load(FORMAT_1 / "pipeline.nstrace")
    run.save("again.nstrace")
    recorded = {"compute": 0.0, "memory": 1.68e-05, "communication": 0.000279076, "overhead": 0.000173677}

    assert run.summary.time_by_cause_s == pytest.approx(recorded)
    assert neuronscope.load("again.nstrace").summary == run.summary
    assert "An earlier version" in cli("view", "again.nstrace", "--output-format", "summary-text").out


def test_a_training_step_gains_its_parts_and_its_operators_own_flops():
    ops = neuronscope.load(FORMAT_1 / "training.nstrace").ops

    assert list(ops["step_part"].dropna().unique()) == ["forward", "backward", "collective", "optimizer"]
    # The first layer takes 4 x 16 rows from 64 to 96 features, and a GELU is fused into it.
    assert list(ops["roof_flops"][[0, 2]]) == [2 * 64 * 64 * 96, 64 * 96]
