"""The `job` of a JSON document. docs/reference.md defines each key."""

from typing import Any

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
        "calls": job.calls,
        "compilations": job.compilations,
        "ttft_s": ttft_s,
        "tpot_s": tpot_s,
        "modules": [_module_entry(module) for module in job.modules],
    }


def job_section(job: Job) -> dict[str, Any]:
    return job_totals(job) | {
        "executions": records_of(job.executions),
    }


def _module_entry(module: ModuleCalls) -> dict[str, Any]:
    programs = [program.record.name for program in module.programs]
    return {"name": module.name, "calls": module.calls, "time_s": module.time_s, "programs": programs}
