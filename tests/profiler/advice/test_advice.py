import shlex
from pathlib import Path

import pytest
import torch

import neuronscope
from helpers import mlp, recorded

MODELS = """
import torch
from torch import nn
from torch.nn import functional

def layers(*widths, dtype=torch.bfloat16):
    return nn.Sequential(*(nn.Linear(a, b, bias=False, dtype=dtype, device="meta") for a, b in zip(widths, widths[1:])))

def inputs(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")

def fp32(batch=512):
    return layers(*[2048] * 9, dtype=torch.float32), inputs(batch, 2048, dtype=torch.float32)

def wide(batch=1):
    return layers(*[4096] * 9), inputs(batch, 4096)

def narrow(batch=1):
    return layers(16, *[680] * 99, 16), inputs(batch, 16)

def spilling(batch=2):
    return rescaled, inputs(batch, 3 * 2**20)

def rescaled(x):
    for _ in range(400):
        x = x * 2
    return x[:, :8] + 0

def attention(batch=1):
    return lambda x: functional.scaled_dot_product_attention(x, x, x), inputs(batch, 8, 4096, 64)

def handwritten(batch=1):
    return lambda x: (x @ x.mT).softmax(-1) @ x, inputs(batch, 8, 4096, 64)

def ragged(batch=8192):
    return layers(*[130] * 60), inputs(batch, 130)

def lopsided(batch=1):
    return layers(64, 8192, 16384, 64), inputs(batch, 64)

def tiny(batch=1):
    return layers(16, 16), inputs(batch, 16)
"""


@pytest.fixture
def run(cli):
    Path("models.py").write_text(MODELS)
    return lambda arguments: cli("run", *shlex.split(f"models.py:{arguments}"), "--shape-only", "--json").json()


@pytest.mark.parametrize(
    ("arguments", "title", "change"),
    [
        ("fp32", "FP32 matmuls", "--auto-cast matmult --auto-cast-type bf16"),
        ("wide", "Quantize", "--quantize int8"),
        ("wide", "idle cores", "--dp 2"),
        ("wide", "Split each layer over the idle", "--tp 2"),
        ("spilling --no-fusion", "spill", "--batch 1"),
        ("spilling --no-fusion --batch 64", "spill", None),
        ("spilling --no-fusion --dtype fp32", "spill", "--auto-cast all"),
        ("attention --attention materialized", "flash", "--attention flash"),
        ("handwritten", "one fused operator", None),
        ("ragged", "tiles", None),
        ("wide --instance trn1.32xlarge --tp 32", "collectives", "--tp 16 --dp 2"),
        ("wide --instance trn1.32xlarge --tp 8", "collectives", "--tp 2 --dp 4"),  # Trn1 has no --tp 4.
        ("lopsided --pp 2", "unbalanced", "--pp 1 --tp 2"),
        ("wide --pp 2 --batch 4096", "bubbles", "--microbatches 4"),
        ("tiny", "launch overhead", "--batch 256"),
        ("fp32 --no-overlap", "Overlap", "--overlap"),
    ],
)
def test_each_problem_is_found_and_every_change_gives_exactly_its_figures(run, arguments, title, change):
    findings = run(arguments)["findings"]
    gains = [finding["gain"] or 0 for finding in findings]

    assert change in [finding["change"] for finding in findings if title in finding["title"]]
    assert gains == sorted(gains, reverse=True)
    for finding in findings:
        if finding["change"] is None:
            assert (finding["latency_s"], finding["throughput_per_s"]) == (None, None)
        else:
            summary = run(f"{arguments} {finding['change']} --no-advice")["summary"]
            assert (summary["latency_s"], summary["throughput_per_s"]) == (
                finding["latency_s"],
                finding["throughput_per_s"],
            )


def test_the_suggested_batch_crosses_the_ridge_and_the_trades_are_told(run):
    findings = {
        finding["change"].split()[0]: finding for finding in run("wide")["findings"] if "launch" not in finding["title"]
    }
    # With inputs and results in HBM: 2 b n^2 / (2 n^2 + 4 b n) = ridge.
    batch = round(337.3176 * 4096 / (4096 - 2 * 337.3176) + 0.5)

    assert findings["--batch"]["change"] == f"--batch {batch}"
    assert {op["bound"] for op in run(f"wide --batch {batch}")["ops"] if op["model_flops"]} == {"compute"}
    assert findings["--batch"]["caveat"] == "It trades latency for throughput."
    assert findings["--quantize"]["caveat"] == "It may cost accuracy."


def test_a_narrow_layer_crosses_the_ridge_with_its_activations_on_chip(run):
    (finding,) = (finding for finding in run("narrow")["findings"] if "crosses the ridge" in finding["evidence"])

    # Its intensity is then its batch. Through HBM, it would need 337.3 * 680 / (680 - 2 * 337.3), which is 42,757.
    assert "at batch 338, if its activations stay on chip" in finding["evidence"]


def test_no_advice_gives_none(run):
    assert run("wide --no-advice")["findings"] == []


def test_findings_are_saved_and_a_fixed_shape_offers_no_batch_to_pass():
    recorded(mlp(2048), torch.randn(2048)).save("run.nstrace")

    changes = {finding.title.split(",")[0]: finding.change for finding in neuronscope.load("run.nstrace").findings}

    assert (changes["Use a larger batch"], changes["Quantize the weights"]) == (None, "--quantize int8")


def test_a_target_limits_the_batch_and_every_other_change(run):
    free = run("wide")
    target_s = 1.2 * free["summary"]["latency_s"]
    limited = run(f"wide --max-latency {target_s:.9f}s")

    def batch_of(document):
        (finding,) = (finding for finding in document["findings"] if "larger batch" in finding["title"])
        return int(finding["change"].removeprefix("--batch "))

    assert (free["meets_target"], limited["meets_target"]) == (None, True)
    assert max(finding["latency_s"] for finding in free["findings"]) > target_s
    assert max(finding["latency_s"] for finding in limited["findings"]) <= target_s
    assert 1 < batch_of(limited) < batch_of(free)


def test_a_run_that_misses_its_target_is_told_what_meets_it(run, cli):
    document = run("wide --batch 4096 --max-latency 10ms")
    changes = {finding["change"]: finding["latency_s"] for finding in document["findings"] if finding["change"]}

    assert document["meets_target"] is False
    assert any(change.startswith("--batch") for change in changes)
    assert max(changes.values()) <= 0.01
    cli("run", "--max-latency", "soon", status=2)
