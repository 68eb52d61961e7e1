"""`diff` compares whole jobs."""

import pytest
import torch
from torch import nn

import neuronscope
from helpers import mlp


def save_job(path, small_calls):
    large, small = nn.Linear(2048, 2048), mlp()
    with torch.no_grad(), neuronscope.profile(advice=False) as run:
        large(torch.randn(512, 2048))
        for call in range(small_calls):
            small(torch.randn(1 + call % 2, 64))
    run.save(path)
    return run


def test_the_gate_fails_a_job_that_got_slower_outside_its_largest_program(cli):
    before, after = save_job("a.nstrace", 1), save_job("b.nstrace", 3)
    before_s, after_s = (run.executions["latency_s"].sum() for run in (before, after))

    result = cli("diff", "a.nstrace", "b.nstrace", "--fail-above", "5%", "--json", "--html", "d.html", status=1)

    document = result.json()
    assert before.summary == after.summary
    assert document["latency_change"] == pytest.approx(after_s / before_s - 1)
    assert sum(op["change_s"] for op in document["ops"]) == pytest.approx(after_s - before_s)
    assert {op["module"].split(".")[0] for op in document["ops"]} == {"Sequential"}
    assert [document[side]["job"]["calls"] for side in ("before", "after")] == [2, 4]
    assert "The job's time is" in cli("diff", "a.nstrace", "b.nstrace").out
