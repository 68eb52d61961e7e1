import os
import sys
from pathlib import Path
from statistics import mean, median

import pytest

from helpers import REFERENCE_MODELS
from neuronscope.profiler.validation.measurements import SERVING_ROWS, read_measurements
from neuronscope.traces.errors import NeuronscopeError
from zoo import write_config

LIMITS = {
    "encoder": 0.034,
    "vision": 0.034,
    "decode": 0.038,
    "prefill": 0.124,
    "inf1": 0.14,
    "few-core decode": 0.10,
    "few-core prefill": 0.13,
    "kernel": 0.12,
    "gpu operator": 0.08,
    "gpu model": 0.20,
    "neuron tpot": 0.15,
    "neuron ttft": 0.20,
    "gpu tpot": 0.15,
    "training": 0.10,
}


@pytest.fixture
def serving_figures(monkeypatch):
    """Count the serving figures to check. Each GPU degree and each model with experts takes about 10 s to compile.

    So unless ALL_SERVING_ROWS is set, only the `neuron` rows and those on two GPUs are kept.
    """
    if os.environ.get("ALL_SERVING_ROWS"):
        return 28 + 12 + 8
    header, *lines = SERVING_ROWS.read_text().splitlines()
    kept = [line for line in lines if line.startswith("neuron") or (line.startswith("gpu") and "--tp 2 " in line)]
    Path("models").symlink_to(REFERENCE_MODELS)
    Path("serving.csv").write_text("\n".join([header, *kept]))
    monkeypatch.setattr("neuronscope.profiler.validation.measurements.SERVING_ROWS", Path("serving.csv").resolve())
    return 28 + 3


def test_emulated_time_is_within_its_limits_of_real_silicon(cli, serving_figures):
    document = cli("validate", "--json").json()
    rows = document["rows"]
    traffic = [row["counters"]["hbm_mb"] for row in rows if row["counters"]]
    single_calls = [row for row in rows if "--output-tokens" not in row["args"]]
    banded = [row for row in single_calls if row["family"] not in ("inf1", "training") and "trn2" not in row["args"]]

    assert len(rows) == 82 + 30 + 6 + 120 + 10 + serving_figures
    for family, limit in LIMITS.items():
        assert document["median_abs_error"][family] <= limit, family
    assert max(abs(row["error"]) for row in rows if row["family"] == "kernel") <= 0.5
    assert [abs(point["error"]) <= 0.25 for point in document["single_points"]] == [True] * 3
    assert median(abs(item["predicted"] / item["measured"] - 1) for item in traffic) <= 0.1
    assert max(row["error_band"] for row in banded) <= 0.35
    assert mean(abs(row["error"]) <= row["error_band"] for row in banded) >= 0.7


def test_a_users_rows_give_what_run_gives_in_the_files_order(cli):
    Path("my rows").mkdir()
    Path("my rows/net.py").write_text(
        "import torch\nbuild = lambda batch=1: (torch.nn.Linear(512, 512), torch.ones(batch, 512))"
    )
    absolute = f"'{REFERENCE_MODELS / 'resnet18'}' --instance trn1.2xlarge"
    Path("my rows/rows.csv").write_text(f"args,measured_ms,metric\nnet.py:build --batch 9,2,interval\n{absolute},1,\n")

    first, second = cli("validate", "my rows/rows.csv", "--json").json()["rows"]

    assert first["predicted_ms"] == pytest.approx(
        cli("run", "my rows/net.py:build", "--batch", 9, "--json").json()["summary"]["interval_s"] * 1e3
    )
    assert (second["args"], second["measured_ms"], second["metric"]) == (absolute, 1, "latency")
    assert "Median error" in cli("validate", "my rows/rows.csv").out


def test_a_faulty_row_is_named_by_its_line(cli):
    Path("rows.csv").write_text("args,measured_ms\nbert --batch 1,2\n\nbert --btach 2,3\n")

    assert "rows.csv, line 4: Unrecognized arguments: --btach" in cli("validate", "rows.csv", status=2).err


@pytest.mark.parametrize(
    "content",
    [
        b"args,measured_ms\na --tp 2,1.5\nb,1234.25\n",
        b'\xef\xbb\xbfArgs,Measured (ms)\r\n"a --tp 2",1.5 ms\r\nb,"1,234.25"\r\n,\r\n',
        b"sep=;\nargs;measured_ms\na --tp 2;1,5\nb;1.234,25\n",
        "Mesures d'été;;\n;;\nnote;args;measured_ms\nrépété;a --tp 2;1,5\nà côté;b;1 234,25\n".encode("cp1252"),
        "args\tmeasured_ms\r\na --tp 2\t1.5\r\nb\t1234.25\r\n".encode("utf-16"),
        b",args , measured_ms\r, a --tp 2 , 1.5\r,b,1.23425E+03",
    ],
    ids=["plain", "excel", "semicolons", "title", "unicode text", "margins"],
)
def test_rows_however_a_spreadsheet_saved_them(content):
    Path("rows.csv").write_bytes(content)

    assert [(row.args, row.measured_ms) for row in read_measurements(Path("rows.csv"))] == [
        ("a --tp 2", 1.5),
        ("b", 1234.25),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"args;measured_ms\na;1,234\n", "line 2: it is not clear whether the comma in 1,234"),
        (b"args,measured_ms\na,1,5\n", "line 2 has more cells"),
        (b"args,measured_ms\na,#N/A\n", "line 2: measured_ms is '#N/A'"),
        (b"measured_ms,args\n# a note\n1,a\n#DIV/0!,b\n", "line 4: measured_ms is '#DIV/0!'"),
        (b"args,measured_ms\na,0\n", "line 2: measured_ms is '0'"),
        (b"args,measured_ms,metric\na,1,p99\n", "the metric is 'p99'"),
        (b"args,tpot_ms,ttft_ms\na,,\n", "line 2 has no measured figure"),
        (b"args,tpot_ms,measured_ms\na,1,2\n", "line 2 has both"),
        (b"model,ms\na,1\n", "no header row"),
        (b"args,measured_ms\n", "no rows"),
        (b"PK\x03\x04 a workbook", "Save the sheet as CSV"),
    ],
)
def test_rows_that_cannot_be_read_say_why(content, message):
    Path("rows.csv").write_bytes(content)

    with pytest.raises(NeuronscopeError, match=message):
        read_measurements(Path("rows.csv"))


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Modèles", "cp1252"),
        ("größe", "cp1252"),
        ("é", "cp1252"),
        ("推論", "utf-8"),
        ("à", "utf-8-sig"),
        ("Łódź", "utf-16"),
    ],
)
def test_names_keep_their_letters(name, encoding):
    Path("rows.csv").write_bytes(f"family,args,measured_ms\r\n{name},{name} --tp 2,1.5\r\n".encode(encoding))

    (row,) = read_measurements(Path("rows.csv"))

    assert (row.family, row.args) == (name.lower(), f"{name} --tp 2")


def test_ls_says_which_instances_were_validated(cli):
    rows = {row["instance"]: row for row in cli("ls", "--json").json()}

    assert [rows[name]["validated"] for name in ("inf1.xlarge", "inf2.xlarge", "trn2.48xlarge")] == [False, True, False]
    assert rows["trn2u.48xlarge"]["usd_per_hour"] is None
    assert [rows[name]["price_kind"] for name in ("trn1n.32xlarge", "trn2.3xlarge")] == ["on-demand", "Capacity Block"]
    assert all(name in cli("ls").out for name in rows)


SERVICE = "--instance inf2.xlarge --max-batch 2 --max-len 128 --prompt-tokens 20 --output-tokens 5 --concurrency 4"


def test_a_services_figures_are_those_of_plan_each_in_its_own_family(cli):
    write_config(Path("rows/tiny"), "llama")
    Path("rows/rows.csv").write_text(f"family;args;TTFT (ms);tpot_ms;requests_per_s\nmine;tiny {SERVICE};1,5;;250\n")

    first, interval = cli("validate", "rows/rows.csv", "--json").json()["rows"]
    (planned,) = cli("plan", "rows/tiny", *SERVICE.split(), "--json").json()["rows"]

    assert (first["family"], first["metric"], first["measured_ms"]) == ("mine ttft", "ttft", 1.5)
    assert (interval["family"], interval["measured_ms"]) == ("mine interval", 1000 / 250)
    assert first["predicted_ms"] == pytest.approx(planned["ttft_s"]["mean"] * 1e3, rel=0.01)
    assert interval["predicted_ms"] == pytest.approx(1e3 / planned["requests_per_s"], rel=0.01)
    assert first["error_band"] == planned["error_band"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--tp 1,2", "make 2 set-ups"), ("--max-ttft 1s", "Leave out the targets"), ("--rat 1", "neuron-profile plan")],
)
def test_a_row_that_is_not_one_service_is_named_by_its_line(cli, flags, message):
    write_config(Path("tiny"), "llama")
    Path("rows.csv").write_text(f'args,tpot_ms\n"tiny {SERVICE} {flags}",2\n')

    error = " ".join(cli("validate", "rows.csv", status=2).err.split())

    assert "rows.csv, line 2" in error
    assert message in error


def test_a_row_imports_its_own_neighbours_and_leaves_none_behind(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "row_kernels", pytest)  # A library has the same name.
    for folder, width in ("narrow", 64), ("wide", 4096):
        Path(folder).mkdir()
        Path(folder, "row_kernels.py").write_text(f"WIDTH = {width}")
        Path(folder, "model.py").write_text(
            "import torch\n"
            "def build():\n"
            "    from row_kernels import WIDTH\n"
            f"    assert WIDTH == {width}\n"
            "    return torch.nn.Linear(WIDTH, 8), torch.ones(WIDTH)\n"
        )
    Path("rows.csv").write_text("args,measured_ms\nnarrow/model.py:build,1\nwide/model.py:build,1\n")
    earlier_path = list(sys.path)

    assert len(cli("validate", "rows.csv", "--json").json()["rows"]) == 2
    assert (sys.path, sys.modules["row_kernels"]) == (earlier_path, pytest)
