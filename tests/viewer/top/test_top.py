"""Tests of `neuron-top`. Set UPDATE_SCREENS=1 to write the screens in screens/ again, then read their diff."""

import io
import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from helpers import AWKWARD_NAME, awkwardly_named, drive, recorded
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.traces.live.monitor_reader import parse_report
from neuronscope.traces.live.monitor_stream import read_stream
from neuronscope.traces.live.monitor_writer import monitor_report
from neuronscope.traces.live.reading import CoreUse, Instance, LiveOperator, LoadedModel, Process, Reading
from neuronscope.traces.live.snapshots import OperatorGroup
from neuronscope.traces.store import load_trace
from neuronscope.viewer.top.explorer import Explorer
from neuronscope.viewer.top.live_app import LiveApp
from neuronscope.viewer.top.plain_report import plain_report
from neuronscope.viewer.top.prometheus import Exporter

GIB = 2**30
TOP = Path(sys.executable).with_name("neuron-top")


def process(pid, tag, cores, utilization):
    memory = {"weights": 3 * GIB, "cache": GIB}
    groups = [
        OperatorGroup("aten.linear", f"{tag}.layers.*.mlp.up", 32, 0.006, "memory", 1.0, 337.0, 2**25, 2**25),
        OperatorGroup(
            "aten.scaled_dot_product_attention",
            f"{tag}.layers.*.attention",
            32,
            0.002,
            "compute",
            900.0,
            337.0,
            900_000,
            1000,
        ),
    ]
    return Process(
        pid=pid,
        tag=tag,
        cores={
            core: CoreUse(
                utilization=utilization,
                flops_per_s=12.5e12,
                busy_shares={"tensor": 0.25, "dma": 0.5},
                memory_bytes=memory,
            )
            for core in cores
        },
        models=[
            LoadedModel(name=f"{tag}-model", model_id=10001, is_running=True, memory_bytes=dict.fromkeys(cores, memory))
        ],
        operators=[LiveOperator(tag, group, group.time_s * 100 * utilization) for group in groups],
        host_bytes={"application_memory": GIB},
        cpu_shares={"user": 0.25, "system": 0.0625},
        period_s=2.0,
        outcomes={"completed": 200},
        errors={"numerical": 1},
        totals={"completed": 900, "completed_with_num_err": 3},
        executions_per_s=100.0,
        latency_s={50: 0.009, 99: 0.01},
        device_latency_s={50: 0.008, 99: 0.009},
    )


TRN2 = Instance(
    name="trn2.48xlarge",
    chip="Trainium2",
    generation="v3d",
    lnc=2,
    cores=64,
    cores_per_chip=4,
    core_memory_bytes=24 * GIB,
)
BUSY = Reading(
    origin="emulated",
    instances=[TRN2],
    processes=[process(11, "llama", range(32), 0.75), process(12, "bert", [32], 0.125)],
)


def live(*readings):
    """Return a live view that takes the next of these readings only when the test calls `update_reading`."""
    waiting = list(readings)
    return LiveApp(lambda: waiting.pop(0) if waiting else None, 3600)


@pytest.mark.parametrize(
    ("name", "reading", "size"),
    [("busy", BUSY, (80, 24)), ("wide", BUSY, (160, 30)), ("nothing", Reading(origin="emulated"), (80, 24))],
)
def test_screens(name, reading, size):
    (screen,) = drive(live(reading), size=size)
    path = Path(__file__).with_name("screens") / f"{name}.txt"
    if os.environ.get("UPDATE_SCREENS"):
        path.write_text(screen, encoding="utf-8")

    assert screen == path.read_text(encoding="utf-8")


def test_a_core_alone_in_its_pair_has_the_memory_of_both():
    paired = Instance(name="trn2.3xlarge", lnc=1, cores=8, core_memory_bytes=12 * GIB, cores_per_bank=2)
    reading = Reading(origin="emulated", instances=[paired], processes=[process(11, "llama", range(3), 0.75)])

    (screen,) = drive(live(reading))

    assert re.findall(r"NC(\S+) .*/(\S+) GiB", screen) == [("0-1", "12.0"), ("2", "24.0"), ("3-7", "12.0")]


def test_no_color_and_resizing_lose_nothing(monkeypatch):
    (expected,) = drive(live(BUSY))
    monkeypatch.setenv("NO_COLOR", "1")

    assert drive(live(BUSY), (30, 8), (80, 24), size=(120, 40))[-1] == expected


def test_the_keys_of_aws():
    first, flops, picked, stepped, back, opened, folded = drive(
        live(BUSY), "f", "3", "d", "a a", "x", "x", size=(100, 50)
    )

    assert ("75%" in first, "12.5" in first, "12.5" in flops) == (True, False, True)
    assert (">[3]:bert<" in picked, "llama.layers" in picked, "NC0-31" in picked) == (True, False, False)
    assert (">[1]:all<" in stepped, ">[2]:llama<" in back) == (True, True)
    assert ("─ weights" in opened or "├ weights" in opened, "NC 0" in folded) == (True, False)


def test_sorting_and_searching_operators():
    app = live(BUSY)
    orders = []

    def look():
        """Record each row as its process and the first letter of its bound."""
        rows = app.operators.shown
        orders.append([row.cells["Module"].value.split(".")[0] + row.cells["Bound"].value[0] for row in rows])

    drive(app, look, "r", look, "s", look, "slash b e r t space m e m enter", look, "escape", "slash q escape", look)

    assert orders[0] == orders[1][::-1] == ["llamam", "llamac", "bertm", "bertc"]
    assert orders[2:] == [["llamam", "bertm", "llamac", "bertc"], ["bertm"], ["llamam", "bertm", "llamac", "bertc"]]


def test_pause_help_and_a_tab_that_follows_its_process():
    later = replace(BUSY, processes=BUSY.processes[1:])
    app = live(BUSY, later, later)

    _, _, paused, _, resumed, helped, closed = drive(
        app, "3 p", app.update_reading, "p", app.update_reading, "question_mark", "escape"
    )

    assert ("PAUSED" in paused, "[2]:llama" in paused) == (True, True)
    assert (">[2]:bert<" in resumed, "llama" in resumed) == (True, False)
    assert ("The emulated clock" in helped, closed) == (True, resumed)


def test_a_tag_stays_text():
    (screen,) = drive(live(replace(BUSY, processes=[process(1, "[red]\x1b[2J", [0], 0.5)])))

    assert "[2]:[red]\\x1b[2J" in screen


def as_text(reading):
    console = Console(width=110, file=io.StringIO())
    console.print(plain_report(reading, 110))
    return console.file.getvalue()


def test_our_json_has_the_documented_tree_and_reads_back():
    report = json.loads(json.dumps(monitor_report(BUSY)))
    groups = report["neuron_runtime_data"][1]["report"]

    assert groups["neuroncore_counters"]["neuroncores_in_use"]["32"]["neuroncore_utilization"] == 12.5
    assert groups["execution_stats"]["latency_stats"]["total_latency"]["p99"] == 0.01
    assert groups["memory_used"]["neuron_runtime_used_bytes"]["usage_breakdown"]["neuroncore_memory_usage"]["32"] == {
        "constants": 3 * GIB, "model_code": None, "model_shared_scratchpad": 0, "runtime_memory": None, "tensors": GIB,
    }  # fmt: skip
    assert groups["memory_used"]["loaded_models"][0]["subgraphs"]["sg_00"]["neuron_device_index"] == 8
    assert report["neuron_hardware_info"]["neuron_device_memory_size"] == 96 * GIB
    assert (parse_report(report).origin, parse_report(report).instances[0].cores) == ("emulated", 64)


def paths_in(value, parent=()):
    """Yield the path of keys and indices to every part of a JSON value."""
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list):
        children = enumerate(value)
    else:
        return
    for key, child in children:
        path = (*parent, key)
        yield path
        yield from paths_in(child, path)


@pytest.mark.parametrize("damage", [None, "text", [1], {"a": {}}, -1, float("nan")], ids=repr)
def test_any_part_of_a_report_may_be_missing_or_wrong(damage):
    text = json.dumps(monitor_report(replace(BUSY, processes=BUSY.processes[1:])))
    for *parents, last in paths_in(json.loads(text)):
        report = part = json.loads(text)
        for key in parents:
            part = part[key]
        part[last] = damage
        reading = parse_report(report)
        Exporter().update(reading)

        assert "Executions" in as_text(reading)


def test_a_missing_group_and_a_broken_line_are_unknown_and_never_zero():
    report = monitor_report(BUSY) | {"origin": None}
    lines = [
        json.dumps(report),
        '{"neuron_runtime_data": [{"pid',
        "",
        "[1]",
        json.dumps(report | {"neuron_runtime_data": [{"pid": 5}]}),
        json.dumps(report, indent=2),
    ]

    whole, broken, _, bare, indented = read_stream(io.BytesIO("\r\n".join(lines).encode()))

    assert (whole.origin, whole.processes[0].executions_per_s) == ("measured", 100)
    assert indented.processes[0].cores == whole.processes[0].cores
    for reading in broken, bare:
        assert "0.0%" not in as_text(reading)
        assert "Executions    unknown" in as_text(reading)
    assert "Unknown: a monitor's stream has no operators" in drive(live(whole))[0]


def top(*arguments, **settings):
    done = subprocess.run([TOP, *arguments], capture_output=True, text=True, timeout=120, **settings)
    return done.returncode, done.stdout + done.stderr


def test_without_a_terminal_it_prints_one_report_and_imports_no_torch_or_pandas(tmp_path):
    environment = os.environ | {"NEURONSCOPE_LIVE_DIR": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}

    status, output = top(env=environment)

    assert (status, "Nothing is running" in output) == (0, True)
    assert {"torch", "pandas"}.isdisjoint(line.split("|")[-1].strip() for line in output.splitlines())
    assert "NC0-31" in top("-", input="broken\n" + json.dumps(monitor_report(BUSY)))[1]
    assert top("--period", "soon")[0] == 2


def test_the_demo_runs_real_workloads_and_stops_them(tmp_path):
    import psutil

    status, output = top("--demo", "--once", "--json", env=os.environ | {"NEURONSCOPE_LIVE_DIR": str(tmp_path)})
    processes = json.loads(output)["neuron_runtime_data"]

    assert (status, {item["neuron_runtime_tag"] for item in processes}) == (
        0,
        {"vision", "streaming-tp4", "slow-loader"},
    )
    assert not any(psutil.pid_exists(item["pid"]) for item in processes)


def test_prometheus_serves_the_names_of_aws_on_loopback():
    with subprocess.Popen(
        [TOP, "-", "--json", "--prometheus", "0"],
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as child:
        address = child.stderr.readline().split()[-1]
        for _ in range(2):
            print(json.dumps(monitor_report(BUSY)), file=child.stdin, flush=True)
            child.stdout.readline()
        assert address.startswith("http://127.0.0.1:")
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def value(name, **labels):
        (found,) = [
            item.value
            for item in samples
            if item.name == name and (labels | {"runtime_tag": "bert"}).items() <= item.labels.items()
        ]
        return found

    assert value("neuroncore_utilization_ratio", neuroncore="32", instance_type="trn2.48xlarge") == 0.125
    assert value("execution_status_total", status_type="completed") == 2 * 200
    assert value("execution_errors_total", error_type="numerical") == 2
    assert value("execution_latency_seconds", percentile="p99") == 0.01
    assert value("neuroncore_memory_usage_constants") == 3 * GIB
    assert "model_code" not in text


def test_exploring_a_trace():
    recorded(awkwardly_named(), torch.randn(4, 512)).save("run.nstrace")
    app = Explorer(Analysis(load_trace("run.nstrace")))
    device_ns = app.window_ns[1]
    windows = []

    summary, modules, ops, roofline, timeline, *_, memory, _ = drive(
        app,
        "2",
        "slash o n e r r o r enter",
        "4",
        "d",
        "+ + right",
        lambda: windows.append(app.window_ns),
        "0",
        lambda: windows.append(app.window_ns),
        "6",
        (20, 6),
        size=(100, 40),
    )

    assert ("emulated estimate" in summary, "What to change" in summary) == (True, True)
    assert ("plain" in modules, AWKWARD_NAME[-11:] in modules) == (True, True)
    assert "is under the Tensor engine's ridge of 84.3: memory-bound" in ops
    assert re.search(r"Intensity: [\d.]+ .FLOP ÷ [\d.]+ .iB = [\d.]+ FLOP/byte", ops)
    assert "unfused, it would move" in ops
    assert "Source: torch/nn/modules/linear.py:" in ops
    assert ("◆" in roofline, "ridge 84.3" in roofline, "DMA│" in timeline) == (True, True, True)
    assert windows == [pytest.approx((0.425 * device_ns, 0.675 * device_ns)), (0, device_ns)]
    assert "HBM: 1.03 MiB of 16.0 GiB" in memory
    assert "Top operators" in top("run.nstrace")[1]
