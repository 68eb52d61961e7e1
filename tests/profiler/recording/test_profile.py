"""`neuronscope.profile`, `load`, and the run that they give."""

import subprocess
import sys
import threading

import pandas as pd
import pytest
import torch
from torch import nn

import neuronscope
from helpers import Calls, mlp, recorded
from neuronscope.traces.errors import InputError


def test_a_run_holds_each_program_and_each_call():
    small, large = (neuronscope.trace(mlp(width), torch.randn(2, width)) for width in (64, 1024))
    small(torch.randn(2, 64))  # Outside the profile.

    with neuronscope.profile() as run:
        large(torch.randn(2, 1024))
        for _ in range(5):
            small(torch.randn(2, 64))

    assert [(program.name, program.calls) for program in run.programs] == [("Sequential", 1), ("Sequential #2", 5)]
    assert list(run.executions["program"]) == ["Sequential"] + ["Sequential #2"] * 5
    assert set(run.ops["program"]) == {"Sequential", "Sequential #2"}
    assert run.summary == run.programs[1].summary  # Five launches outweigh the larger weights.


def test_plain_code_gives_the_figures_of_the_compiled_model():
    model, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 6, 32)

    with torch.no_grad(), neuronscope.profile(auto_cast="matmult") as run:
        model(x)
        model(x + 1)

    assert [program.calls for program in run.programs] == [2]
    assert run.summary == recorded(model, x, auto_cast="matmult").summary


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_plain_code_computes_the_same_in_every_grad_mode(mode):
    model, x = mlp(), torch.randn(3, 64)

    with neuronscope.profile() as run, mode():
        output = model(x)

    assert torch.equal(output, model(x))
    assert run.summary.model_flops == 2 * (2 * 3 * 64 * 128)
    assert list(run.ops["module"])[:3] == ["0", "1", "2"]


def test_training_still_works_inside_a_profile():
    model, x = mlp(), torch.randn(3, 64)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]

    with neuronscope.profile() as run:
        model(x).sum().backward()
        gradient = model[0].weight.grad.clone()
        torch.optim.AdamW(model.parameters()).step()

    assert torch.equal(gradient, expected)
    assert len(run.executions) == 1


def test_products_outside_modules_are_recorded_and_preparing_inputs_is_not():
    model = mlp()

    with neuronscope.profile() as run:
        features = model(torch.randn(3, 64) * 2)
        features @ features.t()

    assert [(item.name, item.summary.model_flops) for item in run.programs][1:] == [
        ("(outside modules)", 2 * 3 * 64 * 3)
    ]


def test_calls_on_other_threads_are_recorded():
    model = mlp()
    compiled = neuronscope.trace(model, torch.randn(3, 64))

    with neuronscope.profile() as run:
        threads = [threading.Thread(target=target, args=(torch.randn(3, 64),)) for target in [model, compiled] * 4]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    assert [program.calls for program in run.programs] == [4, 4]


def test_tracing_inside_a_profile_is_not_an_execution():
    with neuronscope.profile() as run:
        neuronscope.trace(mlp(), torch.randn(64))(torch.randn(64))

    assert len(run.executions) == 1


def test_a_call_that_cannot_be_recorded_still_runs_and_warns():
    model = Calls(lambda self, x: x.to_sparse().to_dense())

    with pytest.warns(UserWarning, match="not in the profile"), neuronscope.profile():
        assert model(torch.eye(2)).sum() == 2


@pytest.mark.filterwarnings("ignore")
def test_other_tracers_and_transforms_still_work_inside_a_profile():
    model, x = mlp(), torch.randn(3, 64)

    with neuronscope.profile():
        results = torch.jit.trace(model, x)(x), torch.vmap(model)(x), torch.func.jacrev(model)(x[0])

    torch.testing.assert_close(results, (model(x), model(x), torch.func.jacrev(model)(x[0])))


def test_an_exception_leaves_pytorch_as_it_was():
    call = nn.Module.__call__

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), neuronscope.profile() as run:
        mlp()(torch.randn(3))
    mlp()(torch.randn(64))

    assert nn.Module.__call__ is call
    assert run.programs == []
    with pytest.raises(InputError, match="Nothing was recorded"):
        _ = run.summary


def test_a_saved_run_loads_the_same():
    run = recorded(mlp(), torch.randn(3, 64))
    run.save("run.nstrace")

    loaded = neuronscope.load("run.nstrace")

    assert type(loaded) is type(run)
    assert loaded.programs == run.programs
    pd.testing.assert_frame_equal(loaded.ops, run.ops)
    pd.testing.assert_frame_equal(loaded.executions, run.executions)


def test_a_saved_run_is_read_and_viewed_without_pytorch():
    recorded(mlp(), torch.randn(3, 64)).save("run.nstrace")
    script = (
        "import sys, neuronscope; run = neuronscope.load('run.nstrace'); run.export_html('run.html'); "
        "run.export_chrome_trace('run.json'); import neuronscope.viewer.cli.main; assert 'torch' not in sys.modules"
    )

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_misspelt_option_offers_the_right_one():
    with pytest.raises(InputError, match="Did you mean auto_cast"):
        neuronscope.trace(mlp(), torch.randn(64), autocast="all")
