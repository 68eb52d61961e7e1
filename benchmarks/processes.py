"""Time whole processes, each in an empty folder, and with an empty cache of graphs unless it is given one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MODELS = Path(__file__).parents[1] / "profiler/validation/reference/models"
PROFILE = Path(sys.executable).with_name("neuron-profile")


class Cost(NamedTuple):
    wall_s: float
    peak_mb: float
    cpu_s: float
    """This includes the workers that the process started."""


def cost_of(*command: object, cache: str | None = None) -> Cost:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as printed:
        environment = os.environ | {"NEURONSCOPE_CACHE_DIR": cache or f"{folder}/graphs", "NEURONSCOPE_CACHE_MIB": ""}
        started_s = time.perf_counter()
        process = subprocess.Popen([*map(str, command)], cwd=folder, env=environment, stdout=printed, stderr=printed)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s, process.returncode = time.perf_counter() - started_s, status
        if status:
            printed.seek(0)
            sys.exit(f"{command} failed:\n{printed.read().decode()}")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Cost(wall_s, peak_mb, usage.ru_utime + usage.ru_stime)


def in_turn(*commands: list[object], rounds: int = 3) -> list[Cost]:
    """For each command, its median run. They alternate, so that a busy spell slows all alike."""
    runs = [[cost_of(*command) for command in commands] for _ in range(rounds)]
    return medians(runs)


def medians(runs: list[list[Cost]]) -> list[Cost]:
    """Each run has a cost for each command. Return each command's median one."""
    return [sorted(costs)[len(runs) // 2] for costs in zip(*runs, strict=True)]


def compared(cost: Cost, other: Cost, times: int = 1) -> str:
    """Give a cost as a ratio to so many times another."""
    wall, cpu = cost.wall_s / (other.wall_s * times), cost.cpu_s / (other.cpu_s * times)
    return f"{cost.wall_s:.1f} s, {wall:.3g}x ({cpu:.3g}x the CPU time)"
