"""However a command ends, it keeps its work, gives a true status, and leaves no process behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import neuronscope
from neuronscope.viewer.cli.runner import make_app, run_command

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
# This stands for a command whose check fails, and spares the tests an import of PyTorch.
NOISY_COMMAND = """
import atexit, ctypes, os, pathlib, sys, typer
from neuronscope.viewer.cli.messages import working
from neuronscope.viewer.cli.runner import make_app, run_command
from neuronscope.viewer.terminal.blocks import make_console

app = make_app()

@app.command()
def noisy():
    with working():
        os.write(1, b"descriptor ")
        ctypes.CDLL(None).printf(b"printf ")
        sys.__stdout__.write("original ")
        os.system("echo child")
        atexit.register(print, "atexit")
    print("the")
    make_console().print("result")
    pathlib.Path("finished").touch()
    raise typer.Exit(3)

run_command(app, "noisy", None)
"""


def test_standard_output_holds_the_result_alone():
    ended = subprocess.run([sys.executable, "-c", NOISY_COMMAND], **PIPES)

    assert ended.stdout == "the\nresult\n"
    assert set(ended.stderr.split()) == {"descriptor", "printf", "original", "child", "atexit"}


def test_a_closed_pipe_changes_neither_the_status_nor_the_files():
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    ended = subprocess.run([sys.executable, "-c", NOISY_COMMAND], **PIPES | {"stdout": writing_end})
    os.close(writing_end)

    assert (ended.returncode, Path("finished").exists(), "Error" in ended.stderr) == (3, True, False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(("inherited", "is_heeded"), [(signal.SIG_DFL, True), (signal.SIG_IGN, False)])
def test_a_signal_interrupts_once_unless_it_was_ignored(number, inherited, is_heeded):
    app = make_app()

    @app.command()
    def signalled():
        try:
            signal.raise_signal(number)
        finally:
            signal.raise_signal(number)
            Path("saved").touch()

    earlier = signal.signal(number, inherited)
    with pytest.raises(SystemExit) as ended:
        run_command(app, "signalled", [])
    signal.signal(number, earlier)

    assert (ended.value.code, Path("saved").exists()) == (128 + number if is_heeded else 0, True)


@pytest.mark.parametrize(
    "code",
    ["sys.exit(0)", "build = lambda: sys.exit(0)", "build = lambda: (lambda x: sys.exit(0), torch.ones(2))"],
    ids=["import", "build", "forward"],
)
def test_a_model_that_exits_is_an_error(cli, code):
    Path("net.py").write_text(f"import sys, torch\n{code}")

    message = cli("run", "net.py:build", "--json", status=2).err

    assert "called sys.exit(0) at" in message
    assert "line 2" in message or "net.py:2" in message


def test_inspect_keeps_its_recording_when_it_is_terminated(cli):
    script = """
import os, signal, time, torch
model = torch.nn.Linear(8, 16)
for _ in range(3):
    model(torch.randn(4, 8))
os.kill(os.getppid(), signal.SIGTERM)
for _ in range(600):
    time.sleep(0.1)
"""
    cli("inspect", "--output-dir", "new", "--no-advice", sys.executable, "-c", script, status=128 + 15)

    (program,) = neuronscope.load("new/profile.nstrace").programs
    assert (program.calls, program.summary.model_flops) == (3, 2 * 4 * 8 * 16)


def test_inspect_says_when_nothing_ran(cli):
    assert "ran no PyTorch model" in cli("inspect", sys.executable, "-c", "print(1)", status=0).err
    assert list(Path().iterdir()) == []


def test_a_sweeps_workers_end_with_a_parent_that_is_killed():
    parent = """
import os, signal, time
from neuronscope.profiler.sweep.pool import _local_workers
with _local_workers() as pool:
    print(pool.submit(os.getpid).result(), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    # The pipes close, and so this returns, only once every process that inherited them has ended.
    ended = subprocess.run([sys.executable, "-c", parent], timeout=60, **PIPES)

    assert (ended.returncode, ended.stdout.strip().isdecimal()) == (-signal.SIGKILL, True)


def test_neuron_top_reports_a_failure_of_its_reading_thread(monkeypatch):
    from neuronscope.viewer.top import main as top
    from neuronscope.viewer.top.live_app import LiveApp

    run_on_a_terminal = LiveApp.run
    monkeypatch.setattr(LiveApp, "run", lambda app: run_on_a_terminal(app, headless=True))
    monkeypatch.setattr(top, "_take_keys_from_the_terminal", lambda: None)

    with pytest.raises(ValueError, match="a bug"):
        top._show_live(map(int, ["a bug"]), 1, is_piped=True, demo=False)
