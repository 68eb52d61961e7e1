"""Measure this machine's CPU, with the kernels that a PyTorch trace of it would have used."""

import platform
import time
from collections.abc import Callable
from functools import partial

import psutil
import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.traces.units import GIB, MIB, plural

MATMUL_SIDES = (256, 512, 1024, 2048, 4096)
STREAM_BYTES = 512 * MIB
"""Each array has this size, which is more than the caches of most CPUs hold."""
TIME_FOR_EACH_S = 0.3


def _best_s(work: Callable[[], object]) -> float:
    """Repeat the work at least twice, and return its shortest time."""
    times_s: list[float] = []
    while len(times_s) < 2 or sum(times_s) < TIME_FOR_EACH_S:
        started_s = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - started_s)
    return min(times_s)


def _matmul_flops_per_s(dtype: torch.dtype) -> float:
    best_flops_per_s = 0.0
    for side in MATMUL_SIDES:
        left, right, result = (torch.rand(side, side).to(dtype) for _ in range(3))
        time_s = _best_s(partial(torch.mm, left, right.t(), out=result))
        best_flops_per_s = max(best_flops_per_s, 2 * side**3 / time_s)
        if 8 * time_s > TIME_FOR_EACH_S:  # The next size would take eight times as long.
            break
    return best_flops_per_s


def _bandwidth_bytes_per_s() -> float:
    """Return the best rate of reading, copying and updating in place.

    Like `min_bytes`, this counts each read and each write once.
    """
    array_bytes = min(STREAM_BYTES, psutil.virtual_memory().available // 8)
    source = torch.ones(array_bytes // 4)  # An FP32 element has four bytes.
    target = torch.ones_like(source)
    return max(
        source.nbytes / _best_s(source.sum),
        2 * source.nbytes / _best_s(partial(target.copy_, source)),
        3 * source.nbytes / _best_s(partial(target.add_, source)),
    )


def host_device_file() -> str:
    """Measure the CPU, and return the text of a device file for it."""
    peaks = {name: _matmul_flops_per_s(TORCH_DTYPES[name]) for name in ("fp64", "fp32", "bf16", "fp16")}
    lines = [
        f"# Measured by `neuron-profile ls --measure-host`, with PyTorch {torch.__version__}.",
        f'name = "{platform.machine()} CPU, {plural(torch.get_num_threads(), "thread")}"',
        f"bandwidth_gb_per_s = {_bandwidth_bytes_per_s() / 1e9:.4g}",
        f"memory_gib = {psutil.virtual_memory().total / GIB:.4g}",
        "",
        "[peak_tflops]",
        *(f"{name} = {peak / 1e12:.4g}" for name, peak in peaks.items()),
    ]
    return "\n".join(lines) + "\n"
