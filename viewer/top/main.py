"""The `neuron-top` command."""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Annotated

import typer

from neuronscope.traces.errors import InputError
from neuronscope.traces.live.monitor_reader import read_stream
from neuronscope.traces.live.monitor_writer import monitor_report
from neuronscope.traces.live.reading import Reading
from neuronscope.traces.units import parse_seconds
from neuronscope.viewer.cli.flags import MeasuredOn, with_flag_groups
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.runner import make_app, run_command
from neuronscope.viewer.terminal.blocks import make_console
from neuronscope.viewer.top.demo import WORKLOADS, demo_running
from neuronscope.viewer.top.panels import NOTHING_RUNNING, plain_report
from neuronscope.viewer.top.prometheus import Exporter

SCREEN_PERIOD_S = 1.0
STREAM_PERIOD_S = 5.0
"""That of neuron-monitor."""
DEMO_START_S = 60


def parse_period(text: str) -> float:
    period_s = parse_seconds("--period", text, bare_unit="s")
    if period_s < 0.01:
        raise InputError(f"--period takes a time from 10ms to a day, such as 2s or 500ms; not '{text}'.")
    return period_s


def _live_readings(*, wait_for_demo: bool) -> Iterator[Reading]:
    from neuronscope.profiler.live.reader import LiveReader
    from neuronscope.traces.live.snapshots import live_folder, read_snapshots

    folder, deadline_s = live_folder(), time.monotonic() + DEMO_START_S * wait_for_demo
    reader = LiveReader(folder)
    while time.monotonic() < deadline_s and not set(WORKLOADS) <= {item.tag for item in read_snapshots(folder)}:
        time.sleep(0.2)
    return iter(reader.read, None)


def _paced(readings: Iterator[Reading], period_s: float) -> Iterator[Reading]:
    time.sleep(min(period_s, 0.1))  # The machine's CPU use is a difference.
    for reading in readings:
        yield reading
        time.sleep(period_s)


def _in_background(readings: Iterator[Reading]) -> Callable[[], Reading | None]:
    """The newest reading that has not been given yet."""
    newest: deque[Reading] = deque(maxlen=1)
    threading.Thread(target=newest.extend, args=(readings,), daemon=True).start()
    return lambda: newest.pop() if newest else None


def _take_keys_from_the_terminal() -> None:
    """Standard input carries the stream, so the keyboard takes its place."""
    try:
        os.dup2(os.open("/dev/tty", os.O_RDONLY), 0)
    except OSError as error:
        raise InputError(f"Cannot read keys from the terminal: {error.strerror}. Use --once or --json.") from error


def _open_trace(path: str, instance: str | None, *, as_json: bool, on_screen: bool) -> None:
    from neuronscope.profiler.analysis.tables import Analysis
    from neuronscope.profiler.measured.open_file import open_trace
    from neuronscope.viewer.export.formats import print_view
    from neuronscope.viewer.top.explorer import Explorer

    analysis = Analysis(open_trace(path, instance))
    if on_screen:
        Explorer(analysis).run()
    else:
        print_view(analysis, "json" if as_json else "summary-text", sys.stdout)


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
    period_s = parse_period(period) if period else STREAM_PERIOD_S if as_json else SCREEN_PERIOD_S
    on_screen = sys.stdout.isatty() and not (as_json or once)
    if on_screen and not sys.stderr.isatty():
        os.dup2(1, 2)  # Textual draws on standard error.
    if (file and demo) or (file not in (None, "-") and prometheus):
        raise InputError(
            f"{'--demo' if demo else '--prometheus'} is for live processes. Leave it out, or leave out {file}."
        )
    if file is not None and file != "-":
        return _open_trace(file, instance, as_json=as_json, on_screen=on_screen)
    if file and sys.stdin.isatty():
        raise InputError("Nothing is piped in. Run `neuron-monitor | neuron-top -`.")
    once = once or not (on_screen or as_json or prometheus)
    exporter = Exporter()
    if prometheus:
        say(f"Serving {exporter.serve(prometheus)}")

    def exported(reading: Reading) -> Reading:
        if prometheus:
            exporter.update(reading)
        return reading

    with ExitStack() as stack:
        if demo:
            stack.enter_context(demo_running())
        source = read_stream(os.fdopen(os.dup(0), "rb")) if file else _live_readings(wait_for_demo=demo and once)
        readings = map(exported, source)
        if on_screen:
            from neuronscope.viewer.top.live_app import LiveApp

            if file:
                _take_keys_from_the_terminal()
                return LiveApp(_in_background(readings), 0.25).run()
            return LiveApp(
                readings.__next__, period_s, "Starting the demo's workloads…" if demo else NOTHING_RUNNING
            ).run()
        return _print_reports(readings if file else _paced(readings, period_s), as_json=as_json, once=once)


def _print_reports(readings: Iterator[Reading], *, as_json: bool, once: bool) -> None:
    if once:
        nothing = Reading(origin="measured", problem="The stream held no whole report.")
        readings = iter([next((reading for reading in readings if not reading.problem), nothing)])
    for reading in readings:
        if as_json:
            print(json.dumps(monitor_report(reading)), flush=True)
        elif once:
            console = make_console()
            console.print(plain_report(reading, console.width))


app = make_app()
app.command()(with_flag_groups(top))


def main(arguments: list[str] | None = None) -> None:
    run_command(app, "neuron-top", arguments)
