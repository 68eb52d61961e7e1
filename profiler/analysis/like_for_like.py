"""Restate an estimate as AWS's profiler would give it, so that the two can be compared.

A device profile is one execution of one graph on one core. Its MFU is against the BF16 peak whatever the type, and its
MBU against a whole HBM stack. An estimate's own summary covers all its cores, at their own peaks.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from neuronscope.profiler.analysis.aws_summary import METRIC_PREFIX_BY_LANE, emulated_metrics, stack_bytes_per_s
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.summary import Summary, stated_mbu

_MOST_LIKE_FLOPS_RATIO = 3
"""Two counts of one graph can differ by a factor of two, as over the masked half of causal attention."""


class Figures(NamedTuple):
    summary: Summary
    busy_shares: dict[str, float]


def is_device_profile(program: ProgramTables) -> bool:
    return program.record.measured is not None and program.record.measured.tool == "aws"


def origin_of(program: ProgramTables) -> str:
    """The summary that was exported from an estimate has the form of a device profile, but is still emulated."""
    measured = program.record.measured
    return "emulated" if measured and measured.metrics.get("origin") == "emulated" else program.origin


def figures_beside(program: ProgramTables, other: ProgramTables) -> Figures:
    """Return a program's figures on the terms that it shares with the other."""
    summary = program.summary
    if is_device_profile(program):
        stack_bytes = stack_bytes_per_s(program.record.hardware) * summary.device_time_s
        if not stated_mbu(program.record) and stack_bytes and summary.hbm_bytes is not None:
            summary = dataclasses.replace(summary, mbu=summary.hbm_bytes / stack_bytes)
    elif is_device_profile(other) and program.record.measured is None:
        return _as_device_profile(program, has_model_flops=other.summary.model_flops is not None)
    return Figures(summary, program.busy_shares)


def _as_device_profile(program: ProgramTables, *, has_model_flops: bool) -> Figures:
    """A profile without model FLOPs takes its MFU from the Tensor engine's instructions."""
    metrics = emulated_metrics(program)
    summary = dataclasses.replace(
        program.summary,
        model_flops=metrics["model_flops"],
        hbm_bytes=metrics["hbm_read_bytes"] + metrics["hbm_write_bytes"],
        weight_bytes=metrics["weight_size_bytes"],
        mfu=metrics.get("mfu_estimated_percent" if has_model_flops else "mfu_inst_estimated_percent"),
        mbu=metrics.get("mbu_estimated_percent"),
    )
    shares = {lane: metrics.get(f"{prefix}_active_time_percent") for lane, prefix in METRIC_PREFIX_BY_LANE.items()}
    return Figures(summary, {lane: share for lane, share in shares.items() if share is not None})


def flops_ratio(first: ProgramTables, second: ProgramTables) -> float | None:
    """Return the FLOPs on one core of the second program over those of the first, if both are known.

    A profile of hand-written kernels has no model FLOPs, and then the Tensor engine's are compared.
    """
    pair = [figures_beside(first, second).summary.model_flops, figures_beside(second, first).summary.model_flops]
    if not all(pair):
        pair = [_tensor_flops(first), _tensor_flops(second)]
    first_flops, second_flops = pair
    return second_flops / first_flops if first_flops and second_flops else None


def unlike_flops_ratio(first: ProgramTables, second: ProgramTables) -> float | None:
    """Return that ratio for an estimate and a device profile, if it is too far from 1 for them to be one graph."""
    sides = first, second
    if not any(map(is_device_profile, sides)) or all(side.record.measured for side in sides):
        return None
    ratio = flops_ratio(first, second)
    return ratio if ratio and max(ratio, 1 / ratio) > _MOST_LIKE_FLOPS_RATIO else None


def _tensor_flops(program: ProgramTables) -> int:
    """Return the Tensor engine's FLOPs on one core, or 0 if they are unknown."""
    if program.record.measured:
        return int(program.ops["tensor_flops"].sum())
    metrics = emulated_metrics(program)
    return int(metrics.get("mm_arithmetic_intensity", 0) * (metrics["hbm_read_bytes"] + metrics["hbm_write_bytes"]))


def counterpart(target: ProgramTables, programs: Sequence[ProgramTables]) -> ProgramTables:
    """Choose the program whose core does the FLOPs nearest the target's. Of equals, it takes the most time."""

    def distance(program: ProgramTables) -> tuple[float, int]:
        ratio = flops_ratio(target, program)
        return max(ratio, 1 / ratio) if ratio else math.inf, -program.total_ns

    return programs[0] if len(programs) == 1 else min(programs, key=distance)
