"""The diagnosis of a run that misses the user's latency target."""

from collections.abc import Iterator
from math import floor

from neuronscope.profiler.advice.subject import Diagnosis, Subject
from neuronscope.traces.units import format_seconds


def missed_target(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest a batch that is smaller in proportion to the time by which the target is missed."""
    tables = subject.tables
    target_s = tables.record.max_latency_s
    microbatches = subject.options.microbatches
    if target_s is None or tables.record.meets_target or subject.batch <= microbatches:
        return
    samples = floor(subject.batch / microbatches * target_s / tables.whole_s)
    yield Diagnosis(
        "Use a smaller batch, to meet the target",
        f"A batch of {subject.batch} takes {format_seconds(tables.whole_s)}, and the target is "
        f"{format_seconds(target_s)}.",
        change={"batch": max(samples, 1) * microbatches},
    )
