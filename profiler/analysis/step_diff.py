"""The comparison of a recording of several steps with an estimate, or with a recording of another length."""

import dataclasses
from functools import cached_property

import pandas as pd

from neuronscope.profiler.analysis.diff import Diff, steps_in
from neuronscope.profiler.analysis.like_for_like import Figures, figures_beside
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.recorded import steps_with_work


def diff_of_programs(before: ProgramTables, after: ProgramTables) -> Diff:
    """Compare the mean steps, if the sides are known to hold different numbers of them."""
    if _knows_steps(before) and _knows_steps(after) and steps_in(before) != steps_in(after):
        return StepDiff(before, after)
    return Diff(before, after)


def _knows_steps(program: ProgramTables) -> bool:
    """A trace from PyTorch's profiler that marks no steps may hold any number."""
    return not program.record.is_from_pytorch or bool(steps_with_work(program.record))


class StepDiff(Diff):
    """Two programs side by side, each divided by its number of steps. Unlike medians, the rows' means add up."""

    def calls_of(self, program: ProgramTables) -> float:
        return 1 / steps_in(program)

    @property
    def times_ns(self) -> tuple[int, int]:
        before_ns, after_ns = super().times_ns
        return round(before_ns / steps_in(self.before)), round(after_ns / steps_in(self.after))

    @cached_property
    def like_for_like(self) -> tuple[Figures, Figures]:
        return _mean_step(self.before, self.after), _mean_step(self.after, self.before)

    def totals_of_call(self, program: ProgramTables) -> pd.DataFrame:
        totals = super().totals_of_call(program)
        return totals.assign(time_s=totals["time_s"] / steps_in(program))


def _mean_step(program: ProgramTables, other: ProgramTables) -> Figures:
    summary, busy_shares = figures_beside(program, other)
    steps = steps_in(program)

    def divided_s(times_s: dict[str, float | None]) -> dict[str, float | None]:
        return {name: time_s and time_s / steps for name, time_s in times_s.items()}

    summary = dataclasses.replace(
        summary,
        latency_s=summary.latency_s and summary.latency_s / steps,
        device_time_s=summary.device_time_s / steps,
        model_flops=summary.model_flops and summary.model_flops // steps,
        time_by_cause_s=divided_s(summary.time_by_cause_s),
        time_by_bound_s=divided_s(summary.time_by_bound_s),
    )
    return Figures(summary, busy_shares)
