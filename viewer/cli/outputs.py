"""Where a command's results go: checked before the work starts, and written after it."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from neuronscope.traces.errors import InputError
from neuronscope.traces.files import check_writable, write_text
from neuronscope.viewer.cli.flags import ViewFlags
from neuronscope.viewer.cli.messages import say

if TYPE_CHECKING:
    from neuronscope.traces.schema import Trace


def command_line(arguments: list[str]) -> str:
    return shlex.join(["neuron-profile", *arguments])


def open_in_browser(path: Path) -> None:
    import webbrowser

    if not webbrowser.open(path.resolve().as_uri()):
        say(f"No browser could be started here. Copy {path} to a machine that has one; it needs no other file.")


def check_outputs(*paths: Path | None, reading: Path | None = None) -> None:
    """Raise unless each path can be written, and none would replace another or the file that is being read."""
    taken = {reading.resolve()} if reading else set()
    for path in paths:
        if path is None:
            continue
        check_writable(path)
        if path.resolve() in taken and not path.is_char_device():
            raise InputError(f"{path} is named twice, so one file would replace another. Give each its own name.")
        taken.add(path.resolve())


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
    flags: ViewFlags

    @staticmethod
    def plan(trace: Path | None, flags: ViewFlags, *, stem: str, reading: Path | None) -> "Outputs":
        """Name with `stem` the files that the user did not name, and check that all can be written."""
        html = flags.html
        default_name = f"{stem}.nstrace"
        if trace is not None and trace.is_dir():
            trace /= default_name
        if flags.open and flags.json and html is None:
            raise InputError("--open needs a report, and with --json only named files are written. Add --html PATH.")
        if not flags.json:
            trace = trace or Path(default_name)
            if html is None and not trace.is_char_device():
                html = trace.with_suffix(".html")
        check_outputs(trace, html, flags.chrome, reading=reading)
        return Outputs(trace, html, flags)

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
        if self.flags.chrome:
            export_chrome_trace(analysis, self.flags.chrome)
        if self.flags.json:
            print(analysis.to_json())
            for note in analysis.main.record.notes:
                say(str(note))
        else:
            print_summary(make_console(), analysis)
            print(flush=True)
        say_saved(self.trace, self.html, self.flags.chrome)
        if self.flags.open and self.html:
            open_in_browser(self.html)
