"""The comparison of two whole jobs, with their operators added up over all calls."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from neuronscope.profiler.analysis.comparisons import Comparison, compare
from neuronscope.profiler.analysis.contest import Offer
from neuronscope.profiler.analysis.diff import Diff, offer_of, total_by_module_and_kind
from neuronscope.profiler.analysis.job import Job
from neuronscope.profiler.analysis.like_for_like import counterpart, is_device_profile
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.step_diff import diff_of_programs
from neuronscope.traces.jobs import JobOutcome


def diff_of(before: Job, after: Job) -> Diff:
    """Compare two traces as whole jobs, unless each is one call.

    A measurement of one program repeats it to steady the figures, so it is compared call against call.
    """
    if is_device_profile(before.main) or is_device_profile(after.main):
        return _diff_of_counterparts(before, after)
    sides = before, after
    has_measurement = any(job.manifest.origin == "measured" for job in sides)
    is_job = any((len(job.programs) if has_measurement else job.calls) > 1 for job in sides)
    if is_job:
        return JobDiff(before.main, after.main, sides)
    return diff_of_programs(before.main, after.main)


def _diff_of_counterparts(before: Job, after: Job) -> Diff:
    """AWS's profiles are each of one call on one core, so they are no job, and one is set against its like."""
    if len(after.programs) < len(before.programs):
        return diff_of_programs(counterpart(after.main, before.programs), after.main)
    return diff_of_programs(before.main, counterpart(before.main, after.programs))


def job_outcome(outcome: JobOutcome, job: Job) -> dict[str, Comparison]:
    """Compare a job with what a finding's change gave. Besides its time, only what changes is given."""
    ttft_s, tpot_s = job.token_times_s
    figures = {
        "time_s": compare(job.time_s, outcome.time_s, prefer="lower"),
        "ttft_s": compare(ttft_s, outcome.ttft_s, prefer="lower"),
        "tpot_s": compare(tpot_s, outcome.tpot_s, prefer="lower"),
    }
    if outcome.replicas != job.replicas:
        figures["jobs_per_s"] = compare(job.replicas / job.time_s, outcome.replicas / outcome.time_s, prefer="higher")
    return {name: pair for name, pair in figures.items() if name == "time_s" or pair.ratio not in (None, 1)}


@dataclass(frozen=True)
class JobDiff(Diff):
    """Two jobs side by side. `before` and `after` are their main programs."""

    jobs: tuple[Job, Job]

    @property
    def programs(self) -> tuple[Sequence[ProgramTables], Sequence[ProgramTables]]:
        return self.jobs[0].programs, self.jobs[1].programs

    @property
    def times_ns(self) -> tuple[int, int]:
        before, after = self.jobs
        if self.knows_host:
            return before.time_ns, after.time_ns
        return before.device_ns, after.device_ns

    @property
    def error_bands(self) -> tuple[float | None, float | None]:
        return self.jobs[0].error_band, self.jobs[1].error_band

    @property
    def unit(self) -> str:
        return "jobs"

    @property
    def offers(self) -> list[Offer | None]:
        return [offer_of(job.main, None if job.usd is None else job.usd * 1e6, job.error_band) for job in self.jobs]

    @property
    def new_tokens(self) -> tuple[int, int] | None:
        """Each side made this many tokens, if both come from `generate`."""
        before, after = (job.manifest.generation for job in self.jobs)
        return (before.new_tokens, after.new_tokens) if before and after else None

    @property
    def figures(self) -> dict[str, Comparison]:
        """These are the figures of the two jobs. One that neither side has is left out."""
        before, after = self.jobs
        before_ttft_s, before_tpot_s = before.token_times_s
        after_ttft_s, after_tpot_s = after.token_times_s
        is_one_program = len(before.programs) == len(after.programs) == 1
        latencies_s = [job.main.summary.latency_s if is_one_program else None for job in self.jobs]
        figures = {
            "time_s": compare(*(job.time_s if job.knows_host else None for job in self.jobs), prefer="lower"),
            "device_time_s": compare(before.device_time_s, after.device_time_s, prefer="lower"),
            "latency_s": compare(*latencies_s, prefer="lower"),
            "ttft_s": compare(before_ttft_s, after_ttft_s, prefer="lower"),
            "tpot_s": compare(before_tpot_s, after_tpot_s, prefer="lower"),
            "calls": compare(before.calls, after.calls, prefer=None),
            "compilations": compare(before.compilations, after.compilations, prefer="lower"),
            "usd_per_thousand": compare(before.usd_per_thousand, after.usd_per_thousand, prefer="lower"),
            "peak_memory_bytes": compare(before.peak_memory_bytes, after.peak_memory_bytes, prefer="lower"),
        }
        return {name: pair for name, pair in figures.items() if pair.before is not None or pair.after is not None}

    @property
    def busy_times_s(self) -> dict[str, Comparison]:
        return {}

    @property
    def modules(self) -> dict[str, Comparison]:
        """These are the times of the modules that were called, with the largest change first."""
        if not self._tells_modules_apart:
            return {}
        before_s, after_s = ({module.name: module.time_s for module in job.modules} for job in self.jobs)
        names = sorted(before_s | after_s, key=lambda name: -abs(after_s.get(name, 0) - before_s.get(name, 0)))
        return {name: compare(before_s.get(name), after_s.get(name), prefer="lower") for name in names}

    @property
    def _tells_modules_apart(self) -> bool:
        """Where each side calls one module, the two are matched whatever their names."""
        return not self.is_by_type and any(len(job.modules) > 1 for job in self.jobs)

    def calls_of(self, program: ProgramTables) -> int:
        return program.calls

    @property
    def totals(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return self._totals_of_job(self.jobs[0]), self._totals_of_job(self.jobs[1])

    def _totals_of_job(self, job: Job) -> pd.DataFrame:
        parts = []
        for name, program in zip(job.module_names, job.programs, strict=True):
            totals = self.totals_of_call(program).reset_index()
            if self._tells_modules_apart:
                totals["module"] = [f"{name}.{path}" if path else name for path in totals["module"]]
            totals["time_s"] *= program.calls
            totals["model_flops"] *= float(program.calls)
            parts.append(totals)
        return total_by_module_and_kind(pd.concat(parts))
