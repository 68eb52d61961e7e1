"""`neuron-profile inspect`."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Annotated

import msgspec
import typer

from neuronscope.runtime.frontends.models.reference import output_stem_of
from neuronscope.traces.errors import InputError
from neuronscope.viewer.cli.flags import CompileFlags, ViewFlags
from neuronscope.viewer.cli.inputs import device_files, python_files
from neuronscope.viewer.cli.launch_settings import LaunchSettings
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.outputs import Outputs, command_line
from neuronscope.viewer.cli.requests import checked_options
from neuronscope.viewer.cli.signals import handling_stop_signals

_USAGE = "as in `neuron-profile inspect python script.py`"


def _interpreter(name: str) -> str:
    """Return the path of the Python to run the script with.

    A bare `python` that lacks neuronscope, as when its environment is not activated, stands for this interpreter.
    """
    found = shutil.which(name)
    if found and subprocess.run([found, "-P", "-c", "import neuronscope"], capture_output=True).returncode == 0:
        return found
    if name in ("python", "python3"):
        say(f"The `{name}` on PATH has no neuronscope, so the script runs on {sys.executable}.")
        return sys.executable
    raise InputError(f"{name} is not a Python that has neuronscope. Install it there, or name another.")


def _split_command(command: list[str]) -> tuple[list[str], list[str]]:
    """Return the interpreter with its own flags, and the script, `-m` module or `-c` code with its arguments."""
    if command[0].lower().endswith(".py"):
        command = [sys.executable, *command]
    if not Path(command[0]).name.lower().startswith("python"):
        raise InputError(f"inspect runs Python scripts, and '{command[0]}' is not Python. Call it {_USAGE}.")
    first = 1
    while first < len(command) and command[first].startswith("-") and command[first] not in ("-m", "-c"):
        takes_a_value = command[first] in ("-W", "-X")
        first += 2 if takes_a_value else 1
    target = command[first:]
    if not target or target in (["-m"], ["-c"]):
        raise InputError(f"Name the script to run, {_USAGE}.")
    if target[0] not in ("-m", "-c") and not Path(target[0]).exists():
        raise InputError(f"There is no script {target[0]}. Check the path.")
    return [_interpreter(command[0]), *command[1:first]], target


def _name_of(target: list[str]) -> str:
    """Return the script or module after which the results are named."""
    if target[0] == "-c":
        return "profile"
    return target[1] if target[0] == "-m" else target[0]


def _script_files(target: list[str]) -> list[Path]:
    """Return the files of the script or module, and any that its arguments may name."""
    code = []
    if target[0] == "-m":
        module = Path(target[1].replace(".", os.sep))
        code = python_files(Path(f"{module}.py")) + python_files(module / "__main__.py")
    elif target[0] != "-c":
        code = python_files(Path(target[0]))
    words = [*target[1:], *(word.partition("=")[2] for word in target[1:])]
    # `Path.is_file` would raise for a word that is too long to be a name.
    return code + [Path(word) for word in words if os.path.isfile(word)]  # noqa: PTH113


def _is_in_foreground() -> bool:
    """Tell whether the terminal's Ctrl-C reaches this process's group."""
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _pass_on(script: subprocess.Popen[bytes], number: int, frame: FrameType | None) -> None:
    """Pass a signal on to the script, which then saves what it has recorded. It gets the terminal's Ctrl-C itself."""
    if number != signal.SIGINT or not _is_in_foreground():
        script.send_signal(number)


def _wait_for(script: subprocess.Popen[bytes]) -> int:
    """Return the script's status. A blocking wait would not wake for a signal that another thread received."""
    while script.poll() is None:
        time.sleep(0.05)
    return script.returncode


def _deliver_recording(recording: Path, outputs: Outputs) -> None:
    if not recording.exists():
        say("Nothing was recorded: the script's process ended before a recording could be saved.", "yellow")
    elif recording.stat().st_size == 0:
        say(f"Nothing was recorded: {recording.with_suffix('.txt').read_text()}", "yellow")
    else:
        from neuronscope.traces.store import load_trace

        outputs.deliver(load_trace(recording))


def inspect(
    *,
    invocation: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="python SCRIPT [ARGUMENTS]...")],
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="PATH", help="The trace, or a folder for it."),
    ] = None,
    output_dir: Annotated[str | None, typer.Option(metavar="PATH", help="A folder for the trace.")] = None,
    compile_flags: CompileFlags,
    view_flags: ViewFlags,
) -> None:
    """Profile an unchanged Python script. Each top-level module call is one execution."""
    options = checked_options(compile_flags)
    python, target = _split_command(command)
    name = _name_of(target)
    if output is None and output_dir:
        names_a_file = output_dir.endswith(".nstrace") or (Path(output_dir).exists() and not Path(output_dir).is_dir())
        output = output_dir if names_a_file else output_dir + os.sep
    reading = _script_files(target) + device_files(compile_flags.get("instance"))
    outputs = Outputs.plan(output, view_flags, stem=output_stem_of(name), reading=reading)
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "recording.nstrace")
        settings = LaunchSettings(
            options=options,
            given=tuple(compile_flags),
            advice=view_flags.advice,
            trace_path=os.fspath(recording),
            command=command_line(invocation.obj),
        )
        launch = [*python, "-P", "-m", "neuronscope.viewer.cli.launcher", msgspec.json.encode(settings).decode()]
        script = subprocess.Popen([*launch, *target], stdout=sys.__stderr__ if view_flags.json else None)
        # A signal that comes after the script's end goes nowhere, so it cannot cost the recording.
        with handling_stop_signals(partial(_pass_on, script)):
            status = _wait_for(script)
            _deliver_recording(recording, outputs)
    if status:
        say(f"The script ended with status {status}.", "red")
        # A negative status is the signal that ended the script, which shells report as 128 plus its number.
        raise typer.Exit(status if status > 0 else 128 - status)
