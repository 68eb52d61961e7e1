"""The formats of `view`, and `diff`."""

import csv
import io
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import neuronscope
from helpers import AWKWARD_NAME, awkwardly_named, recorded


@pytest.fixture
def run():
    made = recorded(awkwardly_named(), torch.randn(4, 512))
    made.save("run.nstrace")
    return made


def view(cli, output_format, *more):
    return cli("view", "run.nstrace", "--output-format", output_format, *more)


def test_names_stay_text_in_the_terminal_json_and_spreadsheets(cli, run):
    terminal = view(cli, "summary-text").out

    assert "[bold]\\x1b[31m" in terminal
    assert "\x1b" not in terminal
    assert view(cli, "json").json()["ops"][0]["module"] == AWKWARD_NAME
    view(cli, "csv", "--output-file", "ops.csv")
    printed, saved = (
        next(csv.DictReader(io.StringIO(text))) for text in (view(cli, "csv").out, Path("ops.csv").read_text())
    )
    assert saved["module"] == f"'{AWKWARD_NAME}"
    assert printed["module"] == saved["module"].replace("\x1b", "\\x1b")


def test_files_go_beside_the_trace_unless_named(cli, run):
    for output_format in "html", "perfetto", "parquet":
        assert view(cli, output_format).out == ""

    assert {path.name for path in Path().iterdir()} == {"run.nstrace", "run.html", "run.json", "run.parquet"}
    assert list(pd.read_parquet("run.parquet")["time_s"]) == list(run.ops["time_s"])
    assert Path("run.html").read_text().count("* plotly.js v") == 1


def test_summary_json_has_the_keys_and_denominators_of_aws(cli, run):
    ((key, metrics),) = view(cli, "summary-json").json().items()
    flops = 2 * 4 * 512 * (512 + 8)
    seconds = run.summary.device_time_s

    assert (key[:2], len(key)) == ("n_", 42)
    assert (metrics["total_time"], metrics["model_flops"], metrics["hbm_write_bytes"]) == (seconds, flops, 4 * 8 * 4)
    assert metrics["peak_flops_bandwidth_ratio"] == pytest.approx(223.78, abs=0.005)
    assert (
        metrics["mfu_estimated_percent"]
        == pytest.approx(flops / 91.7504e12 / seconds)
        == pytest.approx(run.summary.mfu / 4)
    )
    assert metrics["mbu_estimated_percent"] == pytest.approx(run.summary.hbm_bytes / 410e9 / seconds)
    assert "sync_engine_active_time" not in metrics


def test_open_starts_a_browser_on_the_report(cli, run, monkeypatch):
    opened = []

    def open_browser(address):
        opened.append(address)
        return True

    monkeypatch.setattr("webbrowser.open", open_browser)

    cli("view", "run.nstrace", "--open")

    assert opened == [Path("run.html").resolve().as_uri()]


def save_stack(path, widths, **options):
    layers = nn.Sequential(*(nn.Linear(1024, width) for width in widths))
    recorded(layers, torch.randn(8, 1024), **options).save(path)
    return neuronscope.load(path).summary.latency_s


def test_diff_finds_the_layer_that_changed_and_gates_on_latency(cli):
    change = save_stack("b.nstrace", [1024, 1024, 8192]) / save_stack("a.nstrace", [1024, 1024, 1024]) - 1

    document = cli("diff", "a.nstrace", "b.nstrace", "--json").json()

    assert document["latency_change"] == pytest.approx(change)
    assert [(row["module"], row["status"]) for row in document["ops"]] == [("2", "slower"), ("", "slower")]
    assert document["ops"][1]["op"] == "(host)"  # It copies eight times the output.
    assert "Slower" in cli("diff", "a.nstrace", "b.nstrace", "--fail-above", f"{100 * change - 0.1:.2f}%", status=1).out
    cli("diff", "a.nstrace", "b.nstrace", "--fail-above", f"{100 * change + 0.1:.2f} %")
    assert "Faster" in cli("diff", "b.nstrace", "a.nstrace", "--fail-above", "0%").out
    assert "No operator's time or bound changed" in cli("diff", "a.nstrace", "a.nstrace", "--fail-above", "0").out


@pytest.mark.parametrize("options", [{}, {"pp": 2, "microbatches": 4}])
def test_the_rows_of_a_diff_add_up_to_its_change(cli, options):
    change_s = save_stack("b.nstrace", [1024, 1024, 8192], **options) - save_stack("a.nstrace", [1024, 1024])

    rows = cli("diff", "a.nstrace", "b.nstrace", "--json").json()["ops"]

    assert sum(row["change_s"] for row in rows) == pytest.approx(change_s)
    assert ("(stage overlap)" in {row["op"] for row in rows}) == bool(options)


def test_diff_shows_operators_that_only_one_side_has(cli):
    save_stack("a.nstrace", [1024, 1024])
    save_stack("b.nstrace", [1024, 1024], tp=2)

    rows = cli("diff", "a.nstrace", "b.nstrace", "--json").json()["ops"]

    assert [(row["status"], row["before_s"]) for row in rows if row["op"] == "neuronscope.all_reduce"] == [
        ("added", None)
    ]


@pytest.mark.parametrize("limit", ["0.05", "five", "-3%"])
def test_an_unclear_limit_is_refused(cli, limit):
    assert "such as 5%" in cli("diff", "a", "b", "--fail-above", limit, status=2).err
