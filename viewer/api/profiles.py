"""`Run`: a recorded or loaded profile, as the Python API gives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from neuronscope.profiler.analysis.summary import Summary
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.measured.open_file import open_trace
from neuronscope.runtime.options import parse_options
from neuronscope.traces.files import PathLike, write_text
from neuronscope.traces.schema import Finding, Trace
from neuronscope.viewer.api.notebooks import framed
from neuronscope.viewer.export.chrome import export_chrome_trace
from neuronscope.viewer.wording import job as job_wording
from neuronscope.viewer.wording import summary as summary_wording

if TYPE_CHECKING:
    from neuronscope.profiler.recording.session import Session


@dataclass(frozen=True, slots=True)
class ProgramSummary:
    """One program of a run: how often it was called, and the figures of one call."""

    name: str
    calls: int
    summary: Summary


class Run:
    """A recorded or loaded profile. `profile` yields one, and `load` returns one."""

    def __init__(self, source: "Trace | Session") -> None:
        self._source = source
        self._latest: Analysis | None = None
        self._changes = 0

    @property
    def _analysis(self) -> Analysis:
        """A session can be read while it records, so it is analysed again whenever it has changed."""
        source = self._source
        if isinstance(source, Trace):
            if self._latest is None:
                self._latest = Analysis(source)
        elif self._latest is None or self._changes != source.changes:
            # The count is read first, so that a call that another thread adds meanwhile is picked up next time.
            changes = source.changes
            self._latest = Analysis(source.trace())
            self._changes = changes
        return self._latest

    @property
    def summary(self) -> Summary:
        """The summary describes the program with the most time over all its calls."""
        return self._analysis.main.summary

    @property
    def ops(self) -> pd.DataFrame:
        """The table has a row for each operator of each program."""
        return self._analysis.ops.copy()

    @property
    def programs(self) -> list[ProgramSummary]:
        return [ProgramSummary(item.record.name, item.calls, item.summary) for item in self._analysis.programs]

    @property
    def executions(self) -> pd.DataFrame:
        """The table has a row for each call."""
        return self._analysis.job.executions.copy()

    @property
    def findings(self) -> list[Finding]:
        """The findings say what to change, largest gain first. With several programs, the gain is the whole job's."""
        return list(self._analysis.main.record.findings or ())

    def save(self, path: PathLike) -> None:
        """Write the run as a `.nstrace` file, which `load` opens."""
        from neuronscope.traces.store import save_trace

        save_trace(self._analysis.trace, path)

    def export_html(self, path: PathLike) -> None:
        """Write the report, as one file that opens offline."""
        write_text(path, self._report())

    def export_chrome_trace(self, path: PathLike) -> None:
        """Write the timeline in the Chrome trace format, which Perfetto opens."""
        export_chrome_trace(self._analysis, path)

    def _report(self) -> str:
        # Reading a run's figures needs no templates.
        from neuronscope.viewer.report.page import render_report

        return render_report(self._analysis)

    def _repr_html_(self) -> str | None:
        return framed(self._report()) if self._analysis.programs else None

    def __repr__(self) -> str:
        analysis = self._analysis
        if not analysis.programs:
            return "<Run: nothing recorded>"
        main, job = analysis.main, analysis.job
        if analysis.leads_with_job:
            return f"<Run of {job_wording.name_modules(job)} ({main.origin}): {job_wording.verdict(job)}>"
        return f"<Run of {main.record.name} ({main.origin}): {summary_wording.verdict(main)}>"


@contextmanager
def profile(*, advice: bool = True, **options: Any) -> Iterator[Run]:
    """Record each call of a compiled model, and each top-level call of a plain module, on any thread.

    `options` are those of `trace`, and apply to the plain code. A compiled model keeps its own.
    `advice=False` leaves out the findings.
    """
    # These modules import PyTorch and the compiler, which `load` does without.
    from neuronscope.profiler.recording.eager_code import recording
    from neuronscope.profiler.recording.session import Session

    session = Session(advice=advice)
    with recording(session, parse_options(options)):
        yield Run(session)


def load(path: PathLike, *, instance: PathLike | None = None) -> Run:
    """Open a `.nstrace`, or a measurement. `instance` gives a measurement its roofline."""
    return Run(open_trace(path, instance))
