"""Which cores a process takes. Nothing here can fail: a wish that cannot be met gives way to free cores."""

import os
import re
from collections.abc import Iterable
from itertools import count

from neuronscope.traces.live.snapshots import Claim, Machine


def _visible_cores(machine: Machine) -> list[int]:
    cores: set[int] = set()
    for part in os.environ.get("NEURON_RT_VISIBLE_CORES", "").split(","):
        if found := re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", part):
            cores.update(range(int(found[1]), min(int(found[2] or found[1]) + 1, machine.cores)))
    return sorted(cores)


def _wanted_count(machine: Machine, needed: int) -> int:
    asked = os.environ.get("NEURON_RT_NUM_CORES", "").strip()
    # As on the real runtime, 0 is all.
    return min(max(int(asked) or machine.cores, needed), machine.cores) if re.fullmatch(r"\d{1,6}", asked) else needed


def claim_cores(machine: Machine, needed: int, others: Iterable[Claim]) -> Claim:
    taken = {(claim.copy, core) for claim in others if claim.machine == machine for core in claim.cores}
    visible = _visible_cores(machine)
    choices, wanted = (
        (visible, len(visible)) if len(visible) >= needed else (range(machine.cores), _wanted_count(machine, needed))
    )
    free_in_each = ([core for core in choices if (copy, core) not in taken] for copy in count())
    return next(
        Claim(machine, copy, tuple(free[:wanted])) for copy, free in enumerate(free_in_each) if len(free) >= wanted
    )
