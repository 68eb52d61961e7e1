"""A whole job in words."""

from neuronscope.profiler.analysis.job import Job
from neuronscope.traces.units import plural
from neuronscope.viewer.wording.settings import describe_workload

_NAMED_MODULES = 2


def name_modules(job: Job) -> str:
    """Name the modules with the most time."""
    names = [module.name for module in job.modules]
    if len(names) > _NAMED_MODULES + 1:
        names[_NAMED_MODULES:] = [f"{len(names) - _NAMED_MODULES:,} more modules"]
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def describe_calls(job: Job) -> str:
    if len(job.programs) == 1:
        return f"{plural(job.calls, 'call')} · {describe_workload(job.main)}"
    return f"{plural(job.calls, 'call')} of {plural(len(job.programs), 'program')}"
