"""Runs inside the script's own interpreter for `inspect`: start a profile, run the script, and save the trace."""

import runpy
import sys
import traceback
from pathlib import Path

import msgspec

from neuronscope.profiler.recording.eager_code import recording
from neuronscope.profiler.recording.session import Session
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.settings.options import Options
from neuronscope.traces.store import save_trace
from neuronscope.viewer.cli.messages import say


def _run_as_main(target: list[str]) -> None:
    """With the `sys.argv` and `sys.path` that Python itself would give it."""
    if target[0] == "-m":
        sys.argv[:], sys.path[:0] = target[1:], [str(Path.cwd())]
        runpy.run_module(target[1], run_name="__main__", alter_sys=True)
    elif target[0] == "-c":
        sys.argv[:], sys.path[:0] = ["-c", *target[2:]], [""]
        exec(compile(target[1], "<string>", "exec"), {"__name__": "__main__"})
    else:
        sys.argv[:], sys.path[:0] = target, [str(Path(target[0]).resolve().parent)]
        runpy.run_path(target[0], run_name="__main__")


def main() -> None:
    options, advice, path, command = msgspec.json.decode(sys.argv[1], type=tuple[Options, bool, str, str])
    session = Session(advice=advice)
    try:
        with recording(session, options):
            _run_as_main(sys.argv[2:])
    except NeuronscopeError as error:
        say(f"Error: {error}", "red")
        sys.exit(error.exit_status)
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [
            frame for frame in report.stack if frame.filename != __file__ and "runpy" not in frame.filename
        ]
        sys.exit("".join(report.format()).rstrip())
    finally:
        save_trace(session.trace(command), path)


if __name__ == "__main__":
    main()
