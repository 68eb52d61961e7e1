"""Where a command's results go: checked before the work starts, and written after it."""

import os
import shlex
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from neuronscope.traces.errors import InputError
from neuronscope.traces.files import check_writable, make_folder, write_text
from neuronscope.viewer.cli.flags import ViewFlags
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.streams import stdout_to_stderr

if TYPE_CHECKING:
    from neuronscope.traces.schema import Trace


def command_line(arguments: list[str]) -> str:
    return shlex.join(["neuron-profile", *arguments])


def open_in_browser(path: Path) -> None:
    import webbrowser

    with stdout_to_stderr():  # A browser may print as it starts.
        has_opened = webbrowser.open(path.resolve().as_uri())
    if not has_opened:
        say(f"No browser could be started here. Copy {path} to a machine that has one; it needs no other file.")


def output_path(given: str | None, default_name: str) -> Path:
    """Return the file that an option names. A name that ends in a slash is a folder, which is made if need be."""
    if given is None:
        return Path(default_name)
    if given.endswith((os.sep, f"{os.sep}.")):
        make_folder(Path(given))
        return Path(given, default_name)
    return Path(given)


def optional_output_path(given: str | None, default_name: str) -> Path | None:
    """Do as `output_path` for a file that is written only if it is asked for."""
    return None if given is None else output_path(given, default_name)


def _identity(path: Path) -> Hashable:
    """Return a value that is equal for all the names of one file, whether they are links or other spellings."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def check_outputs(*paths: Path | None, reading: Iterable[Path] = (), prints_json: bool = False) -> None:
    """Raise unless each path can be written, and none would replace another or a file that the command reads."""
    taken = {_identity(path): f"the input {path}" for path in reading}
    if prints_json:
        taken[_identity(Path("/dev/stdout"))] = "the JSON on standard output"
    for path in paths:
        if path is None:
            continue
        check_writable(path)
        identity = _identity(path)
        if identity in taken and not path.is_char_device():
            raise InputError(
                f"One file is named twice: writing {path} would replace {taken[identity]}. Name another output."
            )
        taken[identity] = f"the output {path}"


def say_saved(*paths: Path | None) -> None:
    """Name the files that were written, if there are any."""
    written = [str(path) for path in paths if path]
    if written:
        say(f"Saved {', '.join(written)}")


@dataclass(frozen=True)
class Outputs:
    """The files that a command will write from its trace. A file that is None is not written."""

    trace: Path | None
    html: Path | None
    chrome: Path | None
    flags: ViewFlags
    reading: Sequence[Path]
    """The command reads these files, so no output may replace one."""

    @staticmethod
    def plan(given_trace: str | None, flags: ViewFlags, *, stem: str, reading: Sequence[Path]) -> "Outputs":
        """Name with `stem` the files that the user did not name, and check that all can be written."""
        if flags.open and flags.json and flags.html is None:
            raise InputError("--open needs a report, and with --json only named files are written. Add --html PATH.")
        default_name = f"{stem}.nstrace"
        trace = optional_output_path(given_trace, default_name)
        html = optional_output_path(flags.html, f"{stem}.html")
        chrome = optional_output_path(flags.chrome, f"{stem}.trace.json")
        if trace is not None and os.path.isdir(trace):  # noqa: PTH112 - `Path.is_dir` raises for an overlong name.
            trace /= default_name
        if not flags.json:
            trace = trace or Path(default_name)
            check_writable(trace)
            if html is None and not trace.is_char_device():
                html = trace.with_suffix(".html")
        outputs = Outputs(trace, html, chrome, flags, reading)
        outputs.check()
        return outputs

    def check(self, *others: Path | None) -> None:
        """Check these files, together with any others that the command will write."""
        check_outputs(self.trace, self.html, self.chrome, *others, reading=self.reading, prints_json=self.flags.json)

    def deliver(self, trace: "Trace") -> None:
        """Write the files, and print the summary or the JSON."""
        from neuronscope.profiler.analysis.tables import Analysis
        from neuronscope.traces.store import save_trace
        from neuronscope.viewer.export.chrome import export_chrome_trace
        from neuronscope.viewer.report.page import render_report
        from neuronscope.viewer.terminal.blocks import make_console
        from neuronscope.viewer.terminal.summary import print_summary

        analysis = Analysis(trace)
        if self.trace:
            save_trace(trace, self.trace)
        if self.html:
            write_text(self.html, render_report(analysis))
        if self.chrome:
            export_chrome_trace(analysis, self.chrome)
        if self.flags.json:
            print(analysis.to_json())
            for note in analysis.main.record.notes:
                say(str(note))
        else:
            print_summary(make_console(), analysis)
            print(flush=True)
        say_saved(self.trace, self.html, self.chrome)
        if self.flags.open and self.html:
            open_in_browser(self.html)
