import csv
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import REFERENCE_MODELS
from neuronscope.profiler.sweep.rows import Sweep, SweepRow, ranked
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import parse_seconds
from zoo import write_config

MODEL = """
import torch

def build(batch=1):
    open("captures.txt", "a").write(f"{batch}\\n")
    return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))), torch.randn(batch, 4096)

def huge():
    return torch.nn.Linear(2**17, 2**16), torch.randn(1, 2**17)
"""


@pytest.fixture
def model():
    Path("model.py").write_text(MODEL)
    return "model.py:build"


def test_rows_are_ranked_and_reproduce_under_run(cli, model):
    lists = ["--instance", "Inf2.xlarge,trn2.48xlarge,trn1n.32xlarge", "--batch", "1, 512", "--tp", "1,4"]
    prices = ["--price", "inf2.xlarge=0.5", "--price", "trn2.48xlarge=$90"]
    result = cli("sweep", model, *lists, *prices, "--quantize", "none,int8", "--max-latency", "2 ms", "--json").json()
    rows, fitting = result["rows"], [row for row in result["rows"] if row["fits"]]

    assert Path("captures.txt").read_text().split() == ["1", "512"]
    assert len(rows) == 24
    assert {row["reason"][:37] for row in rows[len(fitting) :]} == {"--tp 4 needs 4 cores, and inf2.xlarge"}
    assert all(row["meets_target"] == (row["latency_s"] <= 0.002) for row in fitting)
    order = [
        (not row["is_tp_supported"], not row["meets_target"], row["usd_per_million"] or float("inf")) for row in fitting
    ]
    assert order == sorted(order)
    assert {row["options"]["instance"]: row["usd_per_hour"] for row in fitting} == {
        "inf2.xlarge": 0.5,
        "trn2.48xlarge": 90,
        "trn1n.32xlarge": 24.78,
    }
    assert {row["options"]["dp"] * row["options"]["tp"] for row in fitting} == {2, 64, 32}
    for row in fitting[::4]:
        summary = cli("run", model, *shlex.split(row["args"]), "--shape-only", "--no-advice", "--json").json()[
            "summary"
        ]
        assert all(row[name] == summary[name] for name in ("latency_s", "throughput_per_s", "usd_per_million"))
    assert list(Path().glob("*.html")) == []


def test_the_answer_the_csv_and_the_batch_at_which_the_bound_turns(cli, model):
    printed = cli("sweep", model, "--batch", "1,32,256", "--csv", "rows.csv").out
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))

    assert "The cheapest set-up is inf2.xlarge, batch 256" in printed
    assert "between batch 32 and 256" in " ".join(printed.split())  # FP32's ridge is 84 FLOP/byte, or batch 168.
    assert [(row["batch"], row["bound"]) for row in rows] == [("256", "compute"), ("32", "memory"), ("1", "memory")]
    assert rows[0]["args"] == " --instance inf2.xlarge --batch 256 --dp 2"  # Neither a formula nor a quotation.


def test_all_instances_are_searched_at_degrees_that_can_hold_the_weights(cli, model):
    rows = cli("sweep", "model.py:huge", "--instance", "all", "--json").json()["rows"]
    degrees = sorted(row["options"]["tp"] for row in rows if row["options"]["instance"] == "inf2.48xlarge")

    assert degrees == [4, 8, 12, 24]  # Just over 32 GiB of weights, and 16 GiB a core.
    assert sorted(row["options"]["tp"] for row in rows if row["options"]["instance"] == "trn1.32xlarge") == [8, 16, 32]
    assert len({row["options"]["instance"] for row in rows}) == 17
    assert "does not fit" in next(row["reason"] for row in rows if row["options"]["instance"] == "inf2.xlarge")


def test_a_shape_that_the_model_refuses_is_a_row(cli, tmp_path):
    rows = cli("sweep", write_config(tmp_path / "m", "gpt2"), "--phase", "prefill", "--seq", "8,65", "--json").json()[
        "rows"
    ]

    assert [(row["fits"], row["throughput_unit"]) for row in rows] == [(True, "tokens"), (False, None)]
    assert "longer than the model allows" in rows[1]["reason"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--batch", "1,x"], "whole numbers"),
        (["--quantize", "int8,int3"], "Did you mean"),
        (["--instance", "inf2.xlarge,inf2.xlrage"], "Did you mean inf2.xlarge"),
        (["--max-latency", "30"], "with its unit"),
        (["--price", "inf2.xlrage=1"], "Did you mean inf2.xlarge"),
        (["--price", "inf2.xlarge=cheap"], "dollars an hour"),
        (["--batch", ",".join(map(str, range(1, 200))), "--tp", ",".join(map(str, range(1, 200)))], "the limit is"),
        (["nothing.py:build"], "no file"),
    ],
)
def test_bad_lists_are_refused(cli, arguments, cause):
    assert cause in cli("sweep", *arguments, status=2).err


def test_times_as_people_type_them():
    assert [parse_seconds("", text) for text in ("30ms", " 30 MS", "0,03 s", ".03s", "30000µs")] == pytest.approx(
        [0.03] * 5
    )
    with pytest.raises(InputError):
        parse_seconds("", "1,500ms")


def test_the_frontier_holds_what_nothing_beats_twice():
    figures = {"a": (1, 9), "b": (2, 10), "c": (3, 4), "d": (3, 5), "e": (0.5, None)}
    rows = ranked(
        SweepRow(args=name, fits=True, latency_s=s, usd_per_million=usd) for name, (s, usd) in figures.items()
    )

    assert [row.args for row in rows] == list("cdabe")
    assert [row.args for row in Sweep(name="", rows=rows, max_latency_s=None, is_complete=True).frontier] == ["a", "c"]


def test_a_dask_cluster_gives_the_same_rows(cli, model):
    distributed = pytest.importorskip("distributed")
    arguments = ["sweep", model, "--batch", "1,8", "--tp", "1,2", "--json"]
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        remote = cli(*arguments, "--scheduler", cluster.scheduler_address).json()
        assert cluster.scheduler.n_tasks == 4

    assert remote == cli(*arguments).json()


def test_a_signal_to_the_whole_group_keeps_what_is_done():
    lists = [
        "--instance",
        "trn1.32xlarge",
        "--tp",
        "2,4,8,16,32",
        "--dp",
        "1",
        "--quantize",
        "none,int8,int4,fp8,mxfp4",
    ]
    more = ["--attention", "flash,materialized", "--auto-cast", "none,matmult,all", "--pp", "1,2,3,4,5,6,7,8"]
    command = [Path(sys.executable).with_name("neuron-profile"), "sweep", REFERENCE_MODELS / "bert-base", *lists, *more]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--json"], start_new_session=True, **pipes) as process:
        next(line for line in process.stderr if "done" in line and " 0 of" not in line)
        os.killpg(process.pid, signal.SIGTERM)
        printed, messages = process.communicate()
    result = json.loads(printed)

    assert (process.returncode, result["is_complete"], "Traceback" in messages) == (128 + 15, False, False)
    assert 0 < len(result["rows"]) < 1200
