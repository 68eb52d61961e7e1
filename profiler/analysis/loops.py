"""The time to the first token and for each token, of the loops in which plain code generated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neuronscope.traces.jobs import Loop
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.units import NS_PER_S


@dataclass(frozen=True, slots=True, kw_only=True)
class LoopFigures:
    """The loops of one module, taken together. docs/jobs.md defines each figure."""

    module: str
    loops: int
    prefill_tokens: float
    calls_before_prefill: int
    steps: int
    calls_between_steps: int
    ttft_s: float
    step_s: float
    tpot_s: float | None
    tokens_per_s: float | None
    """The time for each token is unknown where steps check guesses, since the host decides how many it keeps."""


def loop_figures(
    loops: Sequence[Loop],
    records: Sequence[ProgramRecord],
    modules: Sequence[str],
    latencies_ns: np.ndarray,
    call_order: np.ndarray,
) -> list[LoopFigures]:
    """Sum up each module's loops, with the most steps first.

    `modules` and `latencies_ns` have an entry for each record, and `call_order` gives each call's record.
    """
    loops_by_module: dict[str, list[Loop]] = {}
    for loop in loops:
        loops_by_module.setdefault(modules[call_order[loop.to_first_token[-1]]], []).append(loop)

    figures = []
    for module, own_loops in loops_by_module.items():
        prefills = [records[call_order[loop.to_first_token[-1]]] for loop in own_loops]
        leading = [call_order[call] for loop in own_loops for call in loop.to_first_token]
        later = [call_order[call] for loop in own_loops for call in loop.later]
        steps = [records[number] for number in later if modules[number] == module and _is_step(records[number])]
        if not steps:
            continue
        later_s = float(latencies_ns[later].sum()) / NS_PER_S
        checks_guesses = any(step.workload and step.workload.seq for step in steps)
        tokens = sum((step.items or 0) * step.replicas for step in steps)
        figures.append(
            LoopFigures(
                module=module,
                loops=len(own_loops),
                prefill_tokens=sum(map(_width, prefills)) / len(own_loops),
                calls_before_prefill=len(leading) - len(own_loops),
                steps=len(steps),
                calls_between_steps=len(later) - len(steps),
                ttft_s=float(latencies_ns[leading].sum()) / len(own_loops) / NS_PER_S,
                step_s=later_s / len(steps),
                tpot_s=None if checks_guesses else later_s / len(steps),
                tokens_per_s=None if checks_guesses or not later_s else tokens / later_s,
            )
        )
    return sorted(figures, key=lambda loops: -loops.steps)


def _is_step(record: ProgramRecord) -> bool:
    return record.workload is not None and record.workload.phase == "decode"


def _width(record: ProgramRecord) -> int:
    assert record.workload is not None
    return record.workload.seq or 1
