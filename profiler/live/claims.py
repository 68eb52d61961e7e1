"""Choose a process's cores. Nothing here can fail: a request that cannot be met gives way to any free cores."""

import os
import re
from collections.abc import Iterable, Sequence

from neuronscope.traces.live.snapshots import Claim, Machine


def claim_cores(machine: Machine, needed: int, others: Iterable[Claim]) -> Claim:
    """Claim at least `needed` cores, on the first copy of the machine where the `others` have left enough free."""
    taken = {(claim.copy, core) for claim in others if claim.machine == machine for core in claim.cores}
    choices: Sequence[int] = _visible_cores(machine.cores)
    wanted = len(choices)
    if wanted < needed:
        choices = range(machine.cores)
        wanted = min(max(_asked_count(machine.cores) or 0, needed), machine.cores)
    copy = 0
    while True:
        free = [core for core in choices if (copy, core) not in taken]
        if len(free) >= wanted:
            return Claim(machine, copy, tuple(free[:wanted]))
        copy += 1


def usable_core_count(machine_cores: int) -> int:
    """Count the cores that this process may spread over: all of the machine's, unless a variable says fewer."""
    return len(_visible_cores(machine_cores)) or _asked_count(machine_cores) or machine_cores


def _visible_cores(machine_cores: int) -> list[int]:
    """Return the cores that NEURON_RT_VISIBLE_CORES lists, as in "0-3,6", of those that the machine has."""
    cores: set[int] = set()
    for part in os.environ.get("NEURON_RT_VISIBLE_CORES", "").split(","):
        if found := re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", part):
            first = int(found[1])
            last = int(found[2] or found[1])
            cores.update(range(first, min(last + 1, machine_cores)))
    return sorted(cores)


def _asked_count(machine_cores: int) -> int | None:
    text = os.environ.get("NEURON_RT_NUM_CORES", "").strip()
    if not re.fullmatch(r"\d{1,6}", text):
        return None
    return min(int(text), machine_cores) or machine_cores  # As on the real runtime, 0 asks for all cores.
