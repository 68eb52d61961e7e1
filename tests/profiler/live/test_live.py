"""Publishing and reading across real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest
import torch
from filelock import Timeout

import neuronscope
from helpers import graph_of, mlp
from neuronscope.profiler.advice.trials import Advised
from neuronscope.profiler.live.claims import claim_cores
from neuronscope.profiler.live.ledger import Ledger
from neuronscope.profiler.live.outcomes import outcome_of
from neuronscope.profiler.live.publisher import Publisher
from neuronscope.profiler.live.reader import LiveReader, percentiles
from neuronscope.profiler.running.estimate import estimate
from neuronscope.traces.errors import FileError
from neuronscope.traces.live.snapshots import Claim, Machine, live_folder, read_snapshots
from neuronscope.traces.settings.options import Options

MACHINE = Machine("inf2.24xlarge", "Inferentia2", "v2", 1, 12, 2, 2**34)
LOOP = """
import os, sys, time, torch, neuronscope
torch.set_num_threads(1)
model, x = torch.nn.Linear(1024, 1024), torch.randn(1, 1024)
call = model if "plain" in sys.argv else neuronscope.trace(model, x)
if "faulty" in sys.argv:
    call(x * torch.inf)
    try:
        call(x[:, :3])
    except neuronscope.NeuronscopeError:
        pass
parent = os.getpid()
for _ in range(int(sys.argv[1])):
    if os.fork() == 0:
        break
while not os.path.exists("stop"):
    call(x)
    time.sleep(0.05 if os.getpid() == parent else 0.5)  # Many busy copies would starve one another.
if os.getpid() != parent:
    os._exit(0)  # Unloading PyTorch would take each of them a second.
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURONSCOPE_LIVE_DIR", str(tmp_path / "live"))
    return live_folder()


@pytest.fixture
def start(folder):
    children = []
    Path("loop.py").write_text(LOOP)

    def start_one(*arguments, before=(), **variables):
        command = [*before, sys.executable, "loop.py", *map(str, arguments)]
        children.append(subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL))
        return children[-1]

    yield start_one
    Path("stop").touch()
    for child in children:
        child.wait(60)


def wait_for(folder, is_ready):
    """The other processes, once they are as wanted. This one may be publishing too, from earlier tests."""
    deadline_s = time.monotonic() + 120
    while True:
        reading = LiveReader(folder).read()
        others = [process for process in reading.processes if process.pid != os.getpid()]
        if is_ready(others):
            return reading, others
        assert time.monotonic() < deadline_s, others
        time.sleep(0.1)


def test_a_script_appears_with_its_figures_and_leaves_when_killed(folder, start):
    child = start(0, "faulty", NEURON_PROCESS_TAG="[b]mine", NEURON_RT_VISIBLE_CORES="1")

    _, (process,) = wait_for(
        folder, lambda others: others and others[0].operators and others[0].totals["completed"] > 10
    )
    ((core, use),) = process.cores.items()

    assert (process.tag, core % 2, use.memory_bytes["weights"]) == ("[b]mine", 1, 1025 * 1024 * 4)
    assert (process.totals["incorrect_input"], process.totals["completed_with_num_err"]) == (1, 1)
    assert use.utilization == pytest.approx(process.executions_per_s * process.device_latency_s[50])
    assert 0 < use.utilization < 0.01  # It sleeps for 50 ms between calls of under 0.1 ms.
    assert [item.group.bound for item in process.operators if item.group.op == "aten.linear"] == ["memory"]
    assert (folder.stat().st_mode & 0o777, (folder / f"{child.pid}.json").stat().st_mode & 0o777) == (0o700, 0o600)

    child.send_signal(signal.SIGKILL)
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # A zombie counts as gone.

    assert child.pid not in [snapshot.pid for snapshot in read_snapshots(folder)]
    assert not (folder / f"{child.pid}.json").exists()


def test_32_publishers_get_a_core_each_on_further_copies_of_the_instance(folder, start):
    start(31)

    reading, others = wait_for(folder, lambda others: len(others) == 32)
    cores = [core for process in reading.processes for core in process.cores]

    assert len(cores) == len(set(cores))
    assert [len(process.cores) for process in others] == [1] * 32
    assert len([instance for instance in reading.instances if instance.name == "inf2.xlarge"]) in (16, 17)


def test_a_script_under_inspect_appears_and_leaves_when_it_ends(folder, start):
    child = start(0, "plain", before=[Path(sys.executable).with_name("neuron-profile"), "inspect"])

    _, (process,) = wait_for(folder, lambda others: others)
    Path("stop").touch()

    assert [model.name for model in process.models] == ["Linear"]
    assert child.wait(60) == 0
    assert not (folder / f"{process.pid}.json").exists()


def test_half_written_and_foreign_files_are_passed_over(folder, start):
    child = start(0)
    wait_for(folder, lambda others: others)
    whole = (folder / f"{child.pid}.json").read_bytes()
    for name, content in ("1.json", whole[:-40]), ("2.json", b""), ("notes.json", b'{"mine": 1}'), ("3.json", b"\xff"):
        (folder / name).write_bytes(content)

    assert [snapshot.pid for snapshot in read_snapshots(folder) if snapshot.pid != os.getpid()] == [child.pid]
    assert (folder / "notes.json").exists()


def test_a_reused_pid_is_not_mistaken_for_the_process(folder, start):
    start(0)
    _, (process,) = wait_for(folder, lambda others: others)
    (snapshot,) = [item for item in read_snapshots(folder) if item.pid == process.pid]
    (folder / "1.json").write_bytes(msgspec.json.encode(msgspec.structs.replace(snapshot, pid=1)))

    assert 1 not in [item.pid for item in read_snapshots(folder)]


def test_a_failure_to_publish_does_not_break_the_model(monkeypatch):
    Path("a file").touch()
    monkeypatch.setenv("NEURONSCOPE_LIVE_DIR", "a file/live")
    model, x = mlp(), torch.randn(64)

    torch.testing.assert_close(neuronscope.trace(model, x)(x), model(x))
    with pytest.raises(FileError, match="Set NEURONSCOPE_LIVE_DIR"):
        live_folder()


def test_each_distinct_failure_to_publish_is_logged_once(folder, monkeypatch, caplog):
    publisher = Publisher()
    failures = [FileError("unusable"), Timeout("cores.lock"), KeyError(1)]
    failures += [FileError("unusable"), Timeout("cores.lock"), KeyError(2)]  # The same bug, with another value.

    def fail(folder):
        if failures:
            raise failures.pop(0)
        publisher.stop()

    monkeypatch.setattr(publisher, "_publish", fail)
    monkeypatch.setattr(publisher._stopping, "wait", lambda timeout_s: publisher._stopping.is_set())
    publisher._publish_until_stopped()
    # The process's own publisher may be running too, from earlier tests.
    unusable, timeout, bug = (record for record in caplog.records if record.threadName != "neuronscope-live")

    assert (unusable.levelname, unusable.exc_info, "unusable" in unusable.message) == ("WARNING", None, True)
    assert (timeout.levelname, timeout.exc_info, "cores.lock" in timeout.message) == ("WARNING", None, True)
    assert (bug.levelname, bug.exc_info[0]) == ("ERROR", KeyError)
    assert not failures


def test_a_default_folder_that_others_can_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("NEURONSCOPE_LIVE_DIR")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    live_folder().chmod(0o755)

    with pytest.raises(FileError, match="not private"):
        live_folder()


@pytest.mark.parametrize(
    ("variables", "needed", "copy", "cores"),
    [
        ({}, 2, 0, (1, 3)),
        ({}, 11, 1, tuple(range(11))),
        ({"NEURON_RT_NUM_CORES": "3"}, 1, 0, (1, 3, 4)),
        ({"NEURON_RT_NUM_CORES": "0"}, 1, 1, tuple(range(12))),
        ({"NEURON_RT_VISIBLE_CORES": "4-6", "NEURON_RT_NUM_CORES": "1"}, 1, 0, (4, 5, 6)),
        ({"NEURON_RT_VISIBLE_CORES": "2, 7"}, 1, 1, (2, 7)),
        ({"NEURON_RT_VISIBLE_CORES": "40", "NEURON_RT_NUM_CORES": "many"}, 1, 0, (1,)),
    ],
)
def test_which_cores_a_process_takes(monkeypatch, variables, needed, copy, cores):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert claim_cores(MACHINE, needed, [Claim(MACHINE, 0, (0, 2))]) == Claim(MACHINE, copy, cores)


def test_the_clock_adds_latencies_and_time_outside_but_not_time_emulating():
    now_s = [100.0]
    ledger = Ledger(lambda: now_s[0])
    for _ in range(3):
        now_s[0] += 0.25  # Loading data. Before the first call it does not count.
        with ledger:
            now_s[0] += 60
            ledger.add("program", "completed", 0.125)

    recent, clock_s, outcomes = ledger.close_period()

    assert (clock_s, recent.calls, outcomes) == (3 * 0.125 + 2 * 0.25, {"program": 3}, {"completed": 3})


def test_recent_figures_last_through_a_long_call_and_fade_when_idle():
    now_s = [0.0]
    ledger = Ledger(lambda: now_s[0])

    def calls_after(seconds):
        for _ in range(seconds):
            now_s[0] += 1
            recent, _, _ = ledger.close_period()
        return recent.calls.total()

    with ledger:
        ledger.add("program", "completed", 0.001)
    with ledger:
        assert calls_after(10) == 1
    assert calls_after(10) == 0


def test_percentiles_are_by_rank():
    assert percentiles([(9.0, 1), (1.0, 74), (2.0, 25), (5.0, 0)]) == {0: 1, 1: 1, 25: 1, 50: 1, 75: 2, 99: 2, 100: 9}


def test_large_finite_outputs_are_not_errors():
    assert outcome_of([torch.full((9,), 3e38), torch.arange(3)]) == "completed"
    assert outcome_of([torch.tensor([1, torch.nan])]) == "completed_with_num_err"


def test_every_one_of_many_programs_counts_though_few_are_listed(folder, monkeypatch):
    live = Publisher()
    monkeypatch.setattr(live, "_start", lambda: None)
    monkeypatch.setattr("neuronscope.profiler.live.publisher.PROGRAMS_LISTED_AT_ONCE", 1)
    monkeypatch.setattr("neuronscope.profiler.live.publisher.LISTING_SHARE_OF_TIME", 0)
    monkeypatch.setattr("neuronscope.profiler.live.ledger.RECENT_S", 1000)
    graph, other_graph = (graph_of(torch.nn.Linear(width, 8), torch.randn(1, width)) for width in (1024, 8))
    estimated = estimate(graph, Options())
    shapes = [Advised(graph, *estimated) for _ in range(40)]
    other = Advised(other_graph, *estimate(other_graph, Options()))
    for shape in shapes:
        live.note(shape, "model", "completed")
    live.note(other, "another model", "completed")

    live._publish(folder)

    (process,) = LiveReader(folder).read().processes
    loads = {item.group.op: item.load for item in process.operators}
    assert process.executions_per_s == pytest.approx(41 / process.period_s)
    assert len(loads) == len(process.operators)
    assert loads["(not listed yet)"] == pytest.approx(other.record.device_ns / 1e9 / process.period_s)
    assert sum(loads.values()) == pytest.approx(sum(use.utilization for use in process.cores.values()))
