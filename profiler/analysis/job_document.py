"""The `job` of a JSON document. docs/jobs.md defines each key."""

from dataclasses import asdict
from typing import Any

from neuronscope.profiler.analysis.buckets import Bucketing, Trial
from neuronscope.profiler.analysis.job import Job, ModuleCalls
from neuronscope.profiler.analysis.records import records_of


def job_totals(job: Job) -> dict[str, Any]:
    """Return the figures of a job, and of each module in it."""
    ttft_s, tpot_s = job.token_times_s
    return {
        "time_s": job.time_s,
        "device_time_s": job.device_time_s,
        "error_band": job.error_band,
        "usd": job.usd,
        "peak_memory_bytes": job.peak_memory_bytes,
        "calls": job.calls,
        "compilations": job.compilations,
        "ttft_s": ttft_s,
        "tpot_s": tpot_s,
        "modules": [_module_entry(module) for module in job.modules],
    }


def job_section(job: Job) -> dict[str, Any]:
    return job_totals(job) | {
        "loops": [asdict(loops) for loops in job.loops],
        "buckets": [_bucketing_entry(bucketing) for bucketing in job.bucketings],
        "executions": records_of(job.executions),
    }


def _module_entry(module: ModuleCalls) -> dict[str, Any]:
    programs = [program.record.name for program in module.programs]
    return {"name": module.name, "calls": module.calls, "time_s": module.time_s, "programs": programs}


def _bucketing_entry(bucketing: Bucketing) -> dict[str, Any]:
    def trial_entry(trial: Trial) -> dict[str, Any]:
        buckets = [{"program": item.record.name, "lengths": bucketing.lengths_of(item)} for item in trial.buckets]
        return {"buckets": buckets, "padding_s": trial.padding_s}

    return {
        "module": bucketing.module,
        "phase": bucketing.phase,
        "shapes": len(bucketing.programs),
        "time_s": bucketing.time_s,
        **trial_entry(bucketing.recommended),
        "fewer": [trial_entry(trial) for trial in bucketing.trials[:-1]],
    }
