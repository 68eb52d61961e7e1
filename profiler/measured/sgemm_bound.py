"""Infer the bound of one of cuBLAS's FP32 matmuls from its tile, its grid and its duration."""

import re
from functools import lru_cache

import msgspec
from msgspec import Struct

from neuronscope.profiler.measured.kineto import Event, Size
from neuronscope.traces.schema import Hardware
from neuronscope.traces.settings.dtypes import SIZE_BYTES

_SGEMM = re.compile(r"(?:maxwell|volta|turing|ampere)_sgemm_([1-9]\d{0,2})x([1-9]\d{0,2})_")
_LEAST_EFFICIENCY = 0.25
"""A matmul at the ridge is assumed to reach at least this share of the peak."""
_START_US = 10
"""A kernel may take this long whatever its size."""


class _Launch(Struct, gc=False):
    grid: list[Size] | None = None


_launch_of = msgspec.json.Decoder(_Launch, strict=False).decode


@lru_cache(maxsize=2**14)
def _tile_of(name: str) -> tuple[int, int] | None:
    match = _SGEMM.match(name)
    return (int(match[1]), int(match[2])) if match else None


class SgemmBound:
    """A judge of these kernels on one GPU.

    The grid's first two axes count the result's tiles, which gives M and N to within a tile. The intensity is
    2 / (1/M + 1/N + 1/K) for each element, so it rises with K, and the duration shows whether K is long.
    """

    def __init__(self, hardware: Hardware, multiprocessors: int) -> None:
        self._peak_flops_per_s = hardware.peak_flops_per_s.get("tensor", {}).get("fp32")
        self._bandwidth_bytes_per_s = hardware.bandwidth_bytes_per_s
        self._multiprocessors = multiprocessors

    def of(self, kernel: Event) -> str | None:
        """Return the kernel's bound, or None if its shapes could lie on either side of the ridge."""
        tile = _tile_of(kernel.name)
        if tile is None or not self._peak_flops_per_s or not self._bandwidth_bytes_per_s:
            return None
        grid = _launch_of(kernel.args).grid
        if not grid or len(grid) != 3 or not all(grid):
            return None
        # A matmul is on the ridge where 1/M + 1/N + 1/K has this value.
        on_ridge = 2 * self._bandwidth_bytes_per_s / (SIZE_BYTES["fp32"] * self._peak_flops_per_s)
        axes = list(zip(grid, tile, strict=False))
        if sum(1 / (tiles * length) for tiles, length in axes) > on_ridge:
            return "memory"
        left_for_depth = on_ridge - sum(1 / ((tiles - 1) * length + 1) for tiles, length in axes)
        if left_for_depth <= 0:
            return None
        # The third axis is a batch, or it splits K. A batch takes the longer.
        blocks = max(grid[0] * grid[1] * grid[2], self._multiprocessors)
        on_ridge_us = 1e6 * blocks * 2 * tile[0] * tile[1] / left_for_depth / self._peak_flops_per_s
        return "compute" if kernel.dur > _START_US + on_ridge_us / _LEAST_EFFICIENCY else None
