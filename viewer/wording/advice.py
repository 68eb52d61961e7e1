"""What a finding's change would give, in words."""

from collections.abc import Sequence

from neuronscope.profiler.analysis.comparisons import finding_outcome
from neuronscope.profiler.analysis.job import Job
from neuronscope.profiler.analysis.job_diff import job_outcome
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.training import is_training
from neuronscope.traces.schema import Finding
from neuronscope.traces.units import format_number, format_seconds
from neuronscope.viewer.wording.figures import ComparedFigure, compared_figure
from neuronscope.viewer.wording.job import listed

_JOB_FIGURES = {
    "time_s": ("Whole job", "for the job"),
    "ttft_s": ("First token", "to the first token"),
    "tpot_s": ("Each token", "a token"),
    "jobs_per_s": ("Jobs a second", "jobs a second"),
}
"""Each figure has a name, and the words that follow it in a sentence."""
_INTERPOLATED = "Some shapes of each module were compiled again, and those between are taken to change alike."


def describe_target(program: ProgramTables) -> str | None:
    """Say whether the run meets the user's latency target, if there is one."""
    record = program.record
    if record.max_latency_s is None:
        return None
    outcome = "meets" if record.meets_target else "misses"
    return f"It {outcome} the target of {format_seconds(record.max_latency_s)}."


def explain_trials(findings: Sequence[Finding]) -> str:
    sentence = "Each change was compiled and emulated on its own."
    if any(finding.job and not finding.job.is_exact for finding in findings):
        return f"{sentence} {_INTERPOLATED}"
    return f"{sentence} Add it to the command, and you get exactly these figures."


def describe_outcome(finding: Finding, program: ProgramTables, job: Job) -> str:
    """Return the words that follow "gives", such as "1.2 ms (-30%) and 830 samples/s (+43%)"."""
    rows = figure_rows(finding, program, job)
    if finding.job is None:
        return listed([f"{row.after} ({row.change})" for row in rows])
    words = dict(_JOB_FIGURES.values())
    figures = listed([f"{row.after} {words[row.name]} ({row.change})" for row in rows])
    return figures if finding.job.is_exact else f"about {figures}"


def figure_rows(finding: Finding, program: ProgramTables, job: Job) -> list[ComparedFigure]:
    """Return the job's figures, or the latency and the throughput, without and with a finding's change."""
    if finding.job:
        return [
            compared_figure(_JOB_FIGURES[key][0], comparison, format_number if key == "jobs_per_s" else format_seconds)
            for key, comparison in job_outcome(finding.job, job).items()
        ]

    trains = is_training(program.record)
    workload = program.record.workload

    def format_throughput(per_s: float | None) -> str:
        if trains and workload and workload.seq and per_s:
            return f"{format_number(per_s * workload.seq)} tokens/s"
        return f"{format_number(per_s)} {program.summary.throughput_unit}/s"

    outcome = finding_outcome(finding, program)
    return [
        compared_figure("Step time" if trains else "Latency", outcome.latency_s, format_seconds),
        compared_figure("Throughput", outcome.throughput_per_s, format_throughput),
    ]
