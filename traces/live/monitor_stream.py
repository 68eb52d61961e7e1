"""Split the output of AWS's `neuron-monitor` into reports, and add up their counts over time."""

import codecs
import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

from msgspec.structs import replace

from neuronscope.traces.errors import FileError
from neuronscope.traces.live.monitor_reader import is_report, parse_report
from neuronscope.traces.live.reading import Process, Reading, added
from neuronscope.traces.units import MIB

MAX_REPORT_BYTES = 16 * MIB
MAX_LINES_BEFORE_A_REPORT = 1000
BROKEN_LINE = "The last line was not a whole report."
_REMEDY = "Run `neuron-monitor | neuron-top -`, or give it that command's saved output, in UTF-8."


def read_stream(stream: BinaryIO) -> Iterator[Reading]:
    """Yield a reading for each report of a stream, with its counts added up since each first appeared."""
    latest = Reading(origin="measured")
    earlier: dict[int | None, Process] = {}
    ecc_totals: dict[int, dict[str, int]] = {}
    for report in _from_first_report(_reports(stream)):
        if report is None:
            yield Reading(origin=latest.origin, instances=latest.instances, problem=BROKEN_LINE)
            continue
        latest = parse_report(report)
        processes = [_with_totals(process, earlier.get(process.pid, Process())) for process in latest.processes]
        if not latest.problem:
            earlier = {process.pid: process for process in processes}
        for chip, events in latest.ecc_events.items():
            ecc_totals[chip] = added([ecc_totals.get(chip), events]) or {}
        yield replace(latest, processes=processes, ecc_totals=dict(ecc_totals))


def _with_totals(process: Process, earlier: Process) -> Process:
    return replace(
        process,
        totals=added([earlier.totals, process.outcomes]),
        error_totals=added([earlier.error_totals, process.errors]),
    )


def _from_first_report(reports: Iterator[dict[str, Any] | None]) -> Iterator[dict[str, Any] | None]:
    """Wait for the first report, so that another command's output is an error. One None stands for all before it."""
    unread = 0
    for report in islice(reports, MAX_LINES_BEFORE_A_REPORT):
        if report is not None:
            return chain([None] if unread else [], [report], reports)
        unread += 1
    if not unread:
        raise FileError(f"The stream is empty. {_REMEDY}")
    lines = "first lines" if unread == MAX_LINES_BEFORE_A_REPORT else "lines"
    raise FileError(f"None of the stream's {lines} is a whole JSON report of neuron-monitor. {_REMEDY}")


def _reports(stream: BinaryIO) -> Iterator[dict[str, Any] | None]:
    """Yield each report of a stream, or None for anything else.

    A report is either one line, as `neuron-monitor` writes it, or indented over many, as `jq` does.
    """
    pending = bytearray()
    while line := stream.readline(MAX_REPORT_BYTES).removeprefix(codecs.BOM_UTF8):
        if line.startswith(b"{") and pending:
            # A new document starts before the last one has ended.
            pending.clear()
            yield None
        is_indented = bool(pending) or line.strip() == b"{"
        pending += line
        if is_indented and not line.startswith(b"}") and len(pending) < MAX_REPORT_BYTES:
            continue
        if pending.strip():
            yield _parse_json(pending)
        pending.clear()
    if pending:
        yield None


def _parse_json(text: bytearray) -> dict[str, Any] | None:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return document if is_report(document) else None
