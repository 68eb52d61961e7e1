"""`sweep` and `plan` from Python."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import neuronscope
from helpers import ROOT
from neuronscope.profiler.sweep import pool
from zoo import write_config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searches") / "llama"
    return write_config(folder, "llama", num_hidden_layers=1, max_position_embeddings=2048)


@pytest.fixture(autouse=True)
def _no_processes(monkeypatch):
    """A new process would run again a script that has no `if __name__ == "__main__"`."""
    monkeypatch.delattr(pool, "ProcessPoolExecutor")


def test_a_sweep_takes_values_lists_and_texts(model):
    prices = {"inf2.xlarge": 3.6}
    found = neuronscope.sweep(model, instance="inf2.xlarge", seq=16, tp="1,2", batch=np.array([1, 4]), price=prices)
    rows = found.rows

    assert sorted(zip(rows.tp, rows.batch, strict=True)) == [(1, 1), (1, 4), (2, 1), (2, 4)]
    # $3.60 an hour is a tenth of a cent a second.
    assert list(rows.usd_per_million) == pytest.approx(list(0.001 / rows.throughput_per_s * 1e6))
    assert rows.usd_per_million.is_monotonic_increasing
    assert (rows.latency_s.dtype, rows.fits.dtype) == (float, bool)


def test_a_plan_has_the_rows_of_the_command_that_its_args_spell(cli, model):
    found = neuronscope.plan(
        model, instance="inf2.xlarge", tp=1, concurrency=2, prompt_tokens=(20, 30), output_tokens=4, max_ttft=0.5
    )
    args = found.rows.args[0]
    document = cli("plan", model, *shlex.split(args), "--no-advice", "--json", "-o", "rows.csv").json()
    saved = pd.read_csv("rows.csv")
    found.export_html("plan.html")

    assert "--prompt-tokens 20-30 --output-tokens 4 --max-ttft 0.5s" in args
    assert found.answer == document["answer"]
    assert list(found.rows.columns) == list(saved.columns)
    assert found.rows.ttft_p99_s[0] == document["rows"][0]["ttft_s"]["p99"]
    assert "neuronscope.plan(" in Path("plan.html").read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: neuronscope.plan(rate=1, max_tft=1), "max_ttft"),
        (lambda: neuronscope.plan(), "exactly one of --rate"),
        (lambda: neuronscope.sweep(tp=[]), "a value or a list"),
        (lambda: neuronscope.sweep(max_latency=-1), "takes a time"),
        (lambda: neuronscope.sweep(torch.nn.ReLU()), "not a ReLU"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(neuronscope.NeuronscopeError, match=message):
        call()


def test_the_notebook_runs(model):
    cells = json.loads((ROOT / "examples/what_to_rent.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = {}
    exec(re.sub(r"MODEL = .*", lambda _: f"MODEL = {str(model)!r}", code), names)

    assert names["service"].rows.meets_target[0]
    assert names["service"]._repr_html_().startswith("<iframe")
