"""The `neuron-top` command."""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from neuronscope.traces.errors import InputError
from neuronscope.traces.live.monitor_stream import BROKEN_LINE, read_stream
from neuronscope.traces.live.monitor_writer import monitor_report
from neuronscope.traces.live.reading import Reading
from neuronscope.traces.units import parse_seconds
from neuronscope.viewer.cli.flags import MeasuredOn, with_flag_groups
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.runner import make_app, run_command
from neuronscope.viewer.cli.streams import reader_has_left
from neuronscope.viewer.terminal.blocks import make_console
from neuronscope.viewer.top.demo import WORKLOADS, demo_running
from neuronscope.viewer.top.plain_report import NOTHING_RUNNING, plain_report
from neuronscope.viewer.top.prometheus import Exporter

SCREEN_PERIOD_S = 1.0
STREAM_PERIOD_S = 5.0
"""The JSON stream has the same default period as neuron-monitor."""
PIPE_POLL_PERIOD_S = 0.25
"""The screen looks this often for a new report from a pipe."""
DEMO_START_TIMEOUT_S = 60
STANDARD_INPUT = "-"


def top(
    *,
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE | -]", help="A trace or a measurement to explore, or - for a neuron-monitor stream."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Stream neuron-monitor's JSON, a report a line.")] = False,
    period: Annotated[
        str | None, typer.Option(metavar="TIME", help="Between reports. Default: 1s, or 5s with --json.")
    ] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Print one report, as when the output is not a terminal.")
    ] = False,
    prometheus: Annotated[
        str | None, typer.Option(metavar="[ADDRESS:]PORT", help="Serve AWS's metrics. Default address: loopback.")
    ] = None,
    instance: MeasuredOn = None,
    demo: Annotated[bool, typer.Option("--demo", help="Run a few built-in workloads meanwhile.")] = False,
) -> None:
    """A live view of every process on the emulated NeuronCores, or of a saved trace.

    Emulating takes longer than the device would, so utilization, rates and percentiles are on an emulated clock. It
    advances by each call's latency, plus the real time that the program spends outside the emulator. So a slow data
    loader, or a tiny launch-bound model, shows as a mostly idle core.

    This is neuronscope's command, not AWS's tool of the same name.
    """
    period_s = _choose_period_s(period, as_json=as_json)
    on_screen = sys.stdout.isatty() and not (as_json or once)
    if on_screen and not sys.stderr.isatty():
        os.dup2(1, 2)  # Textual draws on standard error.
    _check_source(file, demo=demo, prometheus=prometheus)
    if file is not None and file != STANDARD_INPUT:
        _show_trace(file, instance, as_json=as_json, on_screen=on_screen)
        return

    is_piped = file == STANDARD_INPUT
    # Without a screen, a stream or a server to keep up to date, one report is enough.
    once = once or not (on_screen or as_json or prometheus)
    exporter = Exporter()
    if prometheus:
        say(f"Serving {exporter.serve(prometheus)}")
    with demo_running() if demo else nullcontext():
        readings = _piped_readings() if is_piped else _live_readings(wait_for_demo=demo and once)
        if prometheus:
            readings = _exported(readings, exporter)
        if on_screen:
            _show_live(readings, period_s, is_piped=is_piped, demo=demo)
        elif is_piped:
            _print_reports(readings, as_json=as_json, once=once)
        else:
            _print_reports(_paced(readings, period_s), as_json=as_json, once=once)


def _choose_period_s(text: str | None, *, as_json: bool) -> float:
    if not text:
        return STREAM_PERIOD_S if as_json else SCREEN_PERIOD_S
    period_s = parse_seconds("--period", text, bare_unit="s")
    if period_s < 0.01:
        raise InputError(f"--period takes a time from 10ms to a day, such as 2s or 500ms; not '{text}'.")
    return period_s


def _check_source(file: str | None, *, demo: bool, prometheus: str | None) -> None:
    is_saved_file = file is not None and file != STANDARD_INPUT
    if (file and demo) or (is_saved_file and prometheus):
        flag = "--demo" if demo else "--prometheus"
        raise InputError(f"{flag} is for live processes. Leave it out, or leave out {file}.")
    if file == STANDARD_INPUT and sys.stdin.isatty():
        raise InputError("Nothing is piped in. Run `neuron-monitor | neuron-top -`.")


def _show_trace(path: str, instance: str | None, *, as_json: bool, on_screen: bool) -> None:
    from neuronscope.profiler.analysis.tables import Analysis
    from neuronscope.profiler.measured.open_file import open_trace
    from neuronscope.viewer.export.formats import print_view
    from neuronscope.viewer.top.explorer import Explorer

    analysis = Analysis(open_trace(path, instance))
    if on_screen:
        Explorer(analysis).run()
    else:
        print_view(analysis, "json" if as_json else "summary-text", sys.stdout)


def _piped_readings() -> Iterator[Reading]:
    # The pipe is read through a copy of its descriptor, since the keyboard may replace standard input.
    return read_stream(os.fdopen(os.dup(0), "rb"))


def _live_readings(*, wait_for_demo: bool) -> Iterator[Reading]:
    """Return an endless iterator, each step of which reads the emulated cores at that moment."""
    from neuronscope.profiler.live.reader import LiveReader
    from neuronscope.traces.live.snapshots import live_folder

    folder = live_folder()
    reader = LiveReader(folder)
    if wait_for_demo:
        _wait_for_demo(folder)
    return iter(reader.read, None)


def _wait_for_demo(folder: Path) -> None:
    """Wait until every workload of the demo has published a snapshot, or the time is up."""
    from neuronscope.traces.live.snapshots import read_snapshots

    deadline_s = time.monotonic() + DEMO_START_TIMEOUT_S
    while time.monotonic() < deadline_s:
        running_tags = {snapshot.tag for snapshot in read_snapshots(folder)}
        if running_tags.issuperset(WORKLOADS):
            return
        time.sleep(0.2)


def _exported(readings: Iterator[Reading], exporter: Exporter) -> Iterator[Reading]:
    for reading in readings:
        exporter.update(reading)
        yield reading


def _paced(readings: Iterator[Reading], period_s: float) -> Iterator[Reading]:
    # The machine's CPU use is a difference between two moments, so some time must pass before the first reading.
    time.sleep(min(period_s, 0.1))
    for reading in readings:
        yield reading
        time.sleep(period_s)


def _show_live(readings: Iterator[Reading], period_s: float, *, is_piped: bool, demo: bool) -> None:
    from neuronscope.viewer.top.live_app import LiveApp

    failures: list[Exception] = []

    def read_or_quit() -> Reading | None:
        try:
            return read()
        except Exception as error:
            failures.append(error)
            screen.exit()
            return None

    read: Callable[[], Reading | None]
    if is_piped:
        _take_keys_from_the_terminal()
        read = _read_in_background(readings)
        screen = LiveApp(read_or_quit, PIPE_POLL_PERIOD_S)
    else:
        read = partial(next, readings)
        screen = LiveApp(read_or_quit, period_s, "Starting the demo's workloads…" if demo else NOTHING_RUNNING)
    screen.run()
    if failures:  # It is reported like any other error, now that the terminal is back to normal.
        raise failures[0]


def _read_in_background(readings: Iterator[Reading]) -> Callable[[], Reading | None]:
    """Start a thread that reads, and return a function that takes the newest reading, if one has arrived.

    If the thread fails, that function raises its error.
    """
    newest: deque[Reading | Exception] = deque(maxlen=1)

    def read_all() -> None:
        try:
            newest.extend(readings)
        except Exception as error:
            newest.append(error)

    def take_newest() -> Reading | None:
        taken = newest.pop() if newest else None
        if isinstance(taken, Exception):
            raise taken
        return taken

    threading.Thread(target=read_all, daemon=True).start()
    return take_newest


def _take_keys_from_the_terminal() -> None:
    """Standard input carries the stream, so the keyboard takes its place."""
    try:
        os.dup2(os.open("/dev/tty", os.O_RDONLY), 0)
    except OSError as error:
        raise InputError(f"Cannot read keys from the terminal: {error.strerror}. Use --once or --json.") from error


def _print_reports(readings: Iterator[Reading], *, as_json: bool, once: bool) -> None:
    if not once:
        # With --prometheus alone nothing is printed, but the readings must still flow to the exporter.
        for reading in readings:
            if as_json:
                _print_json(reading)
            if reader_has_left():
                return
    elif as_json:
        _print_json(_first_whole_reading(readings))
    else:
        reading = _first_whole_reading(readings)
        console = make_console()
        console.print(plain_report(reading, console.width))


def _first_whole_reading(readings: Iterator[Reading]) -> Reading:
    return next(reading for reading in readings if reading.problem != BROKEN_LINE)


def _print_json(reading: Reading) -> None:
    print(json.dumps(monitor_report(reading)), flush=True)


app = make_app()
app.command()(with_flag_groups(top))


def main(arguments: list[str] | None = None) -> None:
    run_command(app, "neuron-top", arguments)
