"""`neuron-profile view`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.declaration import parse_choice
from neuronscope.viewer.cli.flags import MeasuredOn, Open
from neuronscope.viewer.cli.inputs import device_files, trace_files
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.outputs import check_outputs, open_in_browser, output_path

_SUFFIXES = {
    "html": ".html",
    "summary-text": ".txt",
    "summary-json": ".summary.json",
    "json": ".result.json",
    "chrome": ".json",
    "perfetto": ".json",
    "csv": ".csv",
    "parquet": ".parquet",
}
_PRINTED = ("summary-text", "summary-json", "json", "csv")
"""These formats go to standard output, unless a file or folder is named."""


def _beside(file: Path, suffix: str) -> Path:
    """Return the default path for a view of `file`.

    It never replaces a measurement, which may be JSON or Parquet itself, and never lies among the tables of an export.
    """
    if file.is_dir() or file.suffix == ".parquet":
        folder = (file if file.is_dir() else file.parent).resolve()
        return folder.with_name(folder.name + suffix)
    name = file.name.removesuffix(".gz")
    stem = Path(name).stem
    if name.endswith(suffix):
        stem += ".neuronscope"
    return file.with_name(stem + suffix)


def view(
    *,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="A .nstrace, a PyTorch profiler trace, or an export of AWS's profiler."),
    ] = None,
    session_file: Annotated[
        Path | None, typer.Option("-s", "--session-file", metavar="FILE", help="The same, as AWS's tool takes it.")
    ] = None,
    program: Annotated[
        Path | None,
        typer.Option("-n", "--neff-path", metavar="FILE", help="Not needed: a trace is complete by itself."),
    ] = None,
    output_format: Annotated[str, typer.Option(metavar="FORMAT", help=f"One of {', '.join(_SUFFIXES)}.")] = "html",
    output_file: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Default: standard output for text, JSON and CSV; otherwise beside FILE."),
    ] = None,
    instance: MeasuredOn = None,
    open_report: Open = False,
) -> None:
    """Turn a saved trace into a report, a summary or another format."""
    file = file or session_file
    if file is None and program is not None:
        raise InputError(
            f"-n names a program, which has no times. Record them with `neuron-profile capture -n "
            f"{shlex.quote(str(program))}`, and give that trace with -s."
        )
    if file is None:
        raise InputError("Name the trace to view, as in `neuron-profile view bert.nstrace`.")
    output_format = parse_choice("output_format", output_format, tuple(_SUFFIXES))
    if open_report and output_format != "html":
        raise InputError("--open is for the HTML report. Leave it out, or leave out --output-format.")
    from neuronscope.profiler.analysis.tables import Analysis
    from neuronscope.profiler.measured.open_file import open_trace
    from neuronscope.viewer.export.formats import print_view, write_view

    analysis = Analysis(open_trace(file, instance))
    if output_file is None and output_format in _PRINTED:
        print_view(analysis, output_format, sys.stdout)
        return
    default = _beside(file, _SUFFIXES[output_format])
    path = default if output_file is None else output_path(output_file, default.name)
    reading = trace_files(file) + device_files(instance)
    check_outputs(path, reading=[*reading, program] if program else reading)
    write_view(analysis, output_format, path)
    say(f"Saved {path}")
    if open_report:
        open_in_browser(path)
