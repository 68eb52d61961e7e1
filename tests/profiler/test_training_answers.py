"""What a user asks of a training step: its pace and cost, how to make it fit, its best layout, and what to change."""

import csv
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from math import prod
from pathlib import Path

import pytest

from neuronscope.profiler.running.estimate import compile_program, record_of
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.profiler.running.training_state import STATE_KINDS, TrainingState
from neuronscope.profiler.sweep.rows import Sweep, SweepRow, ranked
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import GIB, MIB, parse_count
from neuronscope.viewer.wording.sweep import caveats, verdict

MODEL = """
import torch
from torch import nn

def stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)) for _ in range(4)))

def build(batch=1, seq=256):
    return stack(), torch.ones(batch, seq, 256)

def fixed():
    return stack(), torch.ones(2, 256)
"""
STEP = ("model.py:build", "--phase", "train", "--seq", 256, "--shape-only", "--instance", "node.toml")
"""The weights take 4 MiB, the gradients 4 and AdamW's state 8. A sample saves 5 MiB of activations."""


def write_node(memory_mib=1024):
    Path("model.py").write_text(MODEL)
    Path("node.toml").write_text(
        f"peak_tflops = {{ fp32 = 1 }}\nbandwidth_gb_per_s = 100\nmemory_gib = {memory_mib * MIB / GIB}\ncount = 2\n"
        "link_gb_per_s = 10\nnetwork_gb_per_s = 1\nusd_per_hour = 3"
    )


@pytest.fixture(autouse=True)
def _sweeps_in_this_process(monkeypatch):
    monkeypatch.setattr("neuronscope.profiler.sweep.search.workers", lambda *_, **__: ThreadPoolExecutor(1))


def test_tokens_give_the_days_and_dollars_of_all_nodes(cli):
    write_node()
    layout = ("--nodes", 3, "--pp", 2, "--dp", 3, "--batch", 2, "--grad-accum", 5, "--no-advice", "-o", "step.nstrace")
    document = cli("run", *STEP, *layout, "--tokens", "1.5T", "--json", "--html", "step.html").json()
    training, step_s = document["training"], document["summary"]["interval_s"]
    steps = 1.5e12 / (2 * 5 * 3 * 256)

    assert (training["global_batch"], training["run"]["steps"]) == (2 * 5 * 3, steps)
    assert training["tokens_per_s"] == pytest.approx(30 * 256 / step_s)
    assert training["run"]["days"] == pytest.approx(steps * step_s / 86_400)
    assert training["run"]["usd"] == pytest.approx(steps * step_s / 3600 * 3 * 3)
    assert sum(training["time_by_part_s"].values()) == pytest.approx(training["step_s"])
    for text in cli("view", "step.nstrace", "--output-format", "summary-text").out, Path("step.html").read_text():
        for words in "1.5T tokens", "exposed communication", "bubbles", "stage 0 is the fullest", "3 × node":
            assert words in " ".join(text.split())


@pytest.mark.parametrize("text", ["1.5T", "1,5 t", "1500B", "1.5e12", "1,500,000,000,000", "1_500_000M"])
def test_a_count_is_read_as_people_write_it(text):
    assert parse_count("--tokens", text) == 1_500_000_000_000


@pytest.mark.parametrize("text", ["", "0", "-1T", "1TB", "nan", "1e99", "0.1"])
def test_what_is_no_count_is_refused(text):
    with pytest.raises(InputError, match="such as 300B"):
        parse_count("--tokens", text)


def test_tokens_need_a_training_step_that_has_some(cli):
    write_node()

    assert "--phase train" in cli("run", "model.py:build", "--shape-only", "--tokens", "1T", status=2).err
    assert "no known number" in cli("run", "model.py:fixed", "--phase", "train", "--tokens", "1T", status=2).err


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_the_state_that_searches_expect_is_the_compiled_one(cli, zero):
    write_node()
    flags = ("--nodes", 4, "--pp", 2, "--dp", 4, "--zero", zero, "--dtype", "bf16", "--master-weights")
    held = cli("run", *STEP, *flags, "--no-advice", "--json").json()["memory_by_kind_bytes"]
    graph, _ = GraphLoader().load(Request(model="model.py:build", phase="train", dtype="bf16"), 1)
    options = parse_options({"pp": 2, "dp": 4, "zero": zero, "master_weights": True})

    assert 1 <= sum(held[kind] for kind in STATE_KINDS) / TrainingState(graph).least_bytes(options) < 1.01


@pytest.mark.parametrize(
    ("memory_mib", "flags", "change"),
    [
        (19, "--dp 2", "--zero 1"),  # 16 + 5 is too much, and 12 + 5 is not.
        (32, "--batch 8", "--batch 2 --grad-accum 4"),
        (19, "", "--recompute full"),
        (15, "--dp 2", "--zero 1 --recompute full"),
        (13, "", "--tp 2"),  # The state alone is too much for one core.
        (7, "", "--tp 2 --pp 2 --nodes 2"),
    ],
)
def test_a_step_that_does_not_fit_names_the_least_change_that_does(cli, memory_mib, flags, change):
    write_node(memory_mib)
    error = " ".join(cli("run", *STEP, *flags.split(), status=3).err.split())

    assert error.endswith(f"at the same global batch, is {change}")
    cli("run", *STEP, *flags.split(), *change.split(), "--no-advice", "--json")


def test_the_search_finds_the_fastest_of_all_layouts_that_fit(cli):
    write_node(memory_mib=14)
    result = cli("sweep", *STEP, "--nodes", 2, "--global-batch", 8, "--tokens", "1B", "--json", "-o", "rows.csv").json()
    best = result["rows"][0]

    times_s = []
    loader = GraphLoader()
    for batch, tp, pp, zero, recompute in product((1, 2), (1, 2), (1, 2), (1, 3), ("none", "full")):
        dp = 4 // (tp * pp)
        degrees = {"tp": tp, "pp": pp, "dp": dp, "grad_accum": 8 // (dp * batch), "zero": zero, "recompute": recompute}
        graph, _ = loader.load(Request(model="model.py:build", phase="train", batch=batch), 1)
        program = compile_program(graph, parse_options({"instance": "node.toml", "nodes": 2} | degrees))
        if program.fits:
            times_s.append(record_of(program).latency_ns / 1e9)

    assert best["latency_s"] <= min(times_s) < max(times_s)
    assert {prod(row["options"][name] for name in ("batch", "grad_accum", "dp")) for row in result["rows"]} == {8}
    assert result["answer"].startswith("The fastest layout that fits on 2 × node.toml is TP")
    again = cli("run", "model.py:build", *shlex.split(best["args"]), "--tokens", "1B", "--no-advice", "--json").json()
    assert (again["training"]["step_s"], again["training"]["run"]["usd"]) == (best["latency_s"], best["run_usd"])
    assert float(next(csv.DictReader(Path("rows.csv").read_text().splitlines()))["run_days"]) == best["run_days"]


def test_a_search_sums_up_the_layouts_that_do_not_fit(cli):
    write_node(memory_mib=19)
    flags = ("--global-batch", 2, "--tp", 1, "--pp", 1, "--zero", "0,1", "--recompute", "none")
    shown = " ".join(cli("sweep", *STEP, *flags).out.split())

    assert "1 more layout did not fit. The nearest, TP 1 × PP 1 × DP 2, batch 1×1, is" in shown
    assert "Not possible" not in shown


def test_a_search_keeps_to_the_values_given_and_to_a_models_own_batch(cli):
    write_node()
    flags = ("--phase", "train", "--instance", "node.toml", "--nodes", "1,2,3", "--tp", 1, "--zero", 0, "--pp", 1)
    shown = " ".join(cli("sweep", "model.py:fixed", *flags, "--global-batch", 8, "--html", "s.html").out.split())

    assert "1 1 2 2×2" in shown
    assert "1 1 4 2×1" in shown
    assert "No layout of the 6 cores of 3 × node has a global batch of 8" in shown
    assert "The best on each cluster, cheapest first" in Path("s.html").read_text()


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("--dp 2 --recompute full", "--recompute selective"),
        ("--dp 4 --nodes 2 --zero 3 --grad-accum 4", "--zero 1"),
        ("--pp 2 --batch 4", "--batch 2 --grad-accum 2"),
        ("--pp 2 --grad-accum 2", "--pp 1 --dp 2 --grad-accum 1"),
    ],
)
def test_advice_on_a_step_keeps_its_global_batch(cli, flags, change):
    write_node()
    findings = cli("run", *STEP, *flags.split(), "--json").json()["findings"]

    assert [finding["gain"] > 1 for finding in findings if finding["change"] == change] == [True]


def test_a_search_ranks_by_the_cost_of_a_token_and_leads_with_each_clusters_best(cli):
    write_node()
    flags = ("--global-batch", 8, "--nodes", "1,2", "--tp", 1, "--pp", 1, "--recompute", "none", "--zero", "0,1")
    flags += ("--batch", 1, "--seq", "16,256")
    rows = cli("sweep", *STEP, *flags, "--json").json()["rows"]
    leaders = cli("sweep", *STEP, *flags).out.split("The best on each cluster")[1].split("Other layouts")[0]

    # A short sample costs less than a long one, but each of its tokens bears more of the update.
    assert rows[0]["options"]["seq"] == 256
    assert rows[0]["usd_per_million"] > min(row["usd_per_million"] for row in rows)
    assert "$/M tokens" in leaders
    assert (leaders.count("node.toml"), leaders.count("2 × node.toml")) == (2, 1)


def layout_row(instance, core_kind, usd_per_million, zero=1):
    """Make a layout whose samples have 1,000 tokens, and whose run takes a billion."""
    options = {"instance": instance, "nodes": 2, "phase": "train", "tp": 1, "pp": 1, "dp": 4, "grad_accum": 2}
    return SweepRow(
        args=f"--zero {zero}",
        fits=True,
        latency_s=1,
        throughput_per_s=8,
        throughput_unit="samples",
        tokens_per_s=8000,
        usd_per_million=usd_per_million,
        run_days=1e9 / 8000 / 86_400,
        run_usd=usd_per_million,
        core_kind=core_kind,
        options=options | {"zero": zero},
    )


def test_a_contest_of_training_gives_both_runs_and_the_best_without_zero_3():
    rows = [layout_row("trn", "neuron", 500, zero=3), layout_row("trn", "neuron", 600), layout_row("p5", "gpu", 550)]
    sweep = Sweep(
        name="", rows=ranked(rows), max_latency_s=None, is_complete=True, global_batch=8, training_tokens=10**9
    )

    assert "1.1 times cheaper than p5 to train on ($0.500 against $0.550 per million tokens)" in verdict(sweep)
    assert "34.7 hours and $500 on 2 × trn, or 34.7 hours and $550 on 2 × p5." in verdict(sweep)
    assert [text[:4] for text, _ in caveats(sweep) if "without --zero 3 is TP 1" in text] == ["trn:"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--dp 2 --zero 3", "Warning: the time may be too low, since the exchanges of --zero 3"),
        ("--dp 2 --instance p5.48xlarge --dtype bf16 --master-weights", "which favours the GPU"),
        ("--dp 2 --dtype bf16", "in place of 8: add --master-weights"),
        ("--instance trn1.32xlarge --dp 8", "pays for 24 idle cores too"),
    ],
)
def test_a_step_says_what_makes_its_figures_look_better_or_worse(cli, flags, words):
    write_node()
    neutral = ("--dp", 2, "--zero", 1, "--dtype", "bf16", "--master-weights")

    assert words in " ".join(cli("run", *STEP, *flags.split(), "--no-advice").out.split())
    assert words not in " ".join(cli("run", *STEP, *neutral, "--no-advice").out.split())


def test_mfu_follows_from_the_figures_beside_it_under_a_causal_mask(cli):
    Path("causal.py").write_text(
        "import torch\n"
        "class Causal(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x)\n"
        "        return torch.nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)\n"
        "def build():\n"
        "    return Causal(128, 128), torch.ones(1, 1, 4096, 128)\n"
    )
    step = ("run", "causal.py:build", "--phase", "train", "--dtype", "bf16", "--shape-only", "--no-advice")
    summary = cli(*step, "--json").json()["summary"]
    skipped = re.search(r"less (\S+) GFLOP that attention skips", " ".join(cli(*step).out.split()))

    credited_flops = summary["model_flops"] - float(skipped[1]) * 1e9
    assert credited_flops / 91.75e12 / summary["device_time_s"] == pytest.approx(summary["mfu"], rel=0.01)


def test_a_wide_model_that_does_not_fit_is_told_that_fp32_was_a_guess(cli):
    write_node(memory_mib=1)
    sizes = {"hidden_size": 2048, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 16}
    Path("wide").mkdir()
    Path("wide/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 64} | sizes))

    error = cli("run", "wide", "--instance", "node.toml", status=3).err

    assert "so FP32 is assumed" in " ".join(error.split())


def test_a_sweep_of_steps_without_a_global_batch_points_to_the_search(cli):
    write_node()

    assert "Add --global-batch N" in " ".join(cli("sweep", *STEP).out.split())


def test_advice_that_changes_the_global_batch_says_so_and_counts_tokens(cli):
    write_node()
    shown = " ".join(cli("run", *STEP, "--pp", 2).out.split())

    assert re.search(r"--grad-accum 8 gives [^T]+ tokens/s \(\S+\)\. The global batch goes from 1 to 8,", shown)
