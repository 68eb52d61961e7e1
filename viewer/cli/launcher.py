"""Start a profile, run a script, and save the trace. `inspect` runs this module in the script's own interpreter."""

import os
import runpy
import signal
import sys
import threading
import traceback
from pathlib import Path

import msgspec

from neuronscope.profiler.recording.eager_code import recording
from neuronscope.profiler.recording.session import Session, active_sessions
from neuronscope.profiler.sdk.loaded import refusal_behind
from neuronscope.profiler.sdk.offer import offering_sdk
from neuronscope.profiler.sdk.process import Process
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.store import save_trace
from neuronscope.viewer.cli.launch_settings import LaunchSettings
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.signals import Interrupter, handling_stop_signals

CLEAN_UP_WITHIN_S = 3
_NO_MODEL = "the script ran no PyTorch model in its own process."
_NO_COMPILED_CALL = "the script called no compiled model. Run the script that calls one under `inspect` too."


def _import_folder(target: list[str]) -> str:
    """Return what Python itself would put first on `sys.path`."""
    if target[0] == "-c":
        return ""
    return str(Path.cwd() if target[0] == "-m" else Path(target[0]).resolve().parent)


def _run_as_main(target: list[str]) -> None:
    """Run a script, module or code with the `sys.argv` that Python itself would give it."""
    if target[0] == "-m":
        sys.argv[:] = target[1:]
        runpy.run_module(target[1], run_name="__main__", alter_sys=True)
    elif target[0] == "-c":
        sys.argv[:] = ["-c", *target[2:]]
        exec(compile(target[1], "<string>", "exec"), {"__name__": "__main__"})
    else:
        sys.argv[:] = target
        runpy.run_path(target[0], run_name="__main__")


def _save(session: Session, why_empty: str, settings: LaunchSettings, interrupter: Interrupter) -> None:
    """Save the recording at once, and then again with advice, which takes long enough to be interrupted."""
    with handling_stop_signals(lambda number, frame: None):
        if not session.executions:
            Path(settings.trace_path).with_suffix(".txt").write_text(why_empty)
            Path(settings.trace_path).touch()
            return
        save_trace(session.trace(settings.command, advice=False), settings.trace_path)
    if settings.advice:
        try:
            with handling_stop_signals(interrupter):  # The script may have left handlers of its own.
                save_trace(session.trace(settings.command), settings.trace_path)
        except KeyboardInterrupt:
            say("Interrupted while trying changes, so the recording has no advice.")
            raise


def _record(settings: LaunchSettings, target: list[str], interrupter: Interrupter) -> None:
    session = Session(advice=settings.advice)
    # A script that uses AWS's SDK runs only its compiled programs on the device, so those are also kept apart.
    compiled_only = Session(advice=settings.advice)
    active_sessions.append(compiled_only)
    process = Process(options=settings.options, given=settings.given, say=say)
    own_pid = os.getpid()
    sys.path.insert(0, _import_folder(target))
    try:
        with recording(session, settings.options) as watcher, offering_sdk(process):
            process.stop_recording_plain_code = watcher.stop
            _run_as_main(target)
    except Exception as error:
        if expected := error if isinstance(error, NeuronscopeError) else refusal_behind(error):
            say(f"Error: {expected}", "red")
            sys.exit(expected.exit_status)
        # The traceback leaves out the launcher's frames, so that it reads as it would without `inspect`.
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [
            frame for frame in report.stack if frame.filename != __file__ and "runpy" not in frame.filename
        ]
        sys.exit("".join(report.format()).rstrip())
    finally:
        active_sessions.remove(compiled_only)
        if os.getpid() == own_pid:  # A child that the script forked ends here too.
            if process.uses_sdk:
                _save(compiled_only, _NO_COMPILED_CALL, settings, interrupter)
            else:
                _save(session, _NO_MODEL, settings, interrupter)


def _exit_soon(status: int) -> None:
    """Exit, without waiting for ever on threads that the script has left running."""
    timer = threading.Timer(CLEAN_UP_WITHIN_S, os._exit, [status])
    timer.daemon = True
    timer.start()
    sys.exit(status)


def main() -> None:
    settings = msgspec.json.decode(sys.argv[1], type=LaunchSettings)
    interrupter = Interrupter()
    try:
        with handling_stop_signals(interrupter):
            _record(settings, sys.argv[2:], interrupter)
    except KeyboardInterrupt:
        sys.exit(interrupter.status)
    finally:
        # Without `inspect`, these would have ended the script at once, whatever it does about Ctrl-C.
        if interrupter.received in (signal.SIGTERM, signal.SIGHUP):
            _exit_soon(interrupter.status)


if __name__ == "__main__":
    main()
