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
from neuronscope.profiler.recording.session import Session
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.store import save_trace
from neuronscope.viewer.cli.launch_settings import LaunchSettings
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.signals import Interrupter, handling_stop_signals

CLEAN_UP_WITHIN_S = 3


def _run_as_main(target: list[str]) -> None:
    """Run a script, module or code with the `sys.argv` and `sys.path` that Python itself would give it."""
    if target[0] == "-m":
        sys.argv[:] = target[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(target[1], run_name="__main__", alter_sys=True)
    elif target[0] == "-c":
        sys.argv[:] = ["-c", *target[2:]]
        sys.path.insert(0, "")
        exec(compile(target[1], "<string>", "exec"), {"__name__": "__main__"})
    else:
        sys.argv[:] = target
        sys.path.insert(0, str(Path(target[0]).resolve().parent))
        runpy.run_path(target[0], run_name="__main__")


def _save(session: Session, settings: LaunchSettings, interrupter: Interrupter) -> None:
    """Save the recording at once, and then again with advice, which takes long enough to be interrupted."""
    with handling_stop_signals(lambda number, frame: None):
        if not session.executions:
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
    own_pid = os.getpid()
    try:
        with recording(session, settings.options):
            _run_as_main(target)
    except NeuronscopeError as error:
        say(f"Error: {error}", "red")
        sys.exit(error.exit_status)
    except Exception as error:
        # The traceback leaves out the launcher's frames, so that it reads as it would without `inspect`.
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [
            frame for frame in report.stack if frame.filename != __file__ and "runpy" not in frame.filename
        ]
        sys.exit("".join(report.format()).rstrip())
    finally:
        if os.getpid() == own_pid:  # A child that the script forked ends here too.
            _save(session, settings, interrupter)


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
