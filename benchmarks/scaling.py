"""Compiling and emulating grow with the operators, and not with the FLOPs."""

import time
import tracemalloc

import torch
from torch import nn

from neuronscope.profiler.running.estimate import estimate
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.traces.settings.options import Options

OPTIONS = Options(instance="trn1.32xlarge", tp=2, auto_cast="matmult")


def graph_of(layers, size):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(size, 8, 4 * size, batch_first=True) for _ in range(layers)))
        return capture(model.eval(), (torch.empty(1, size, size),), {}).graph


def time_s(graph):
    started_s = time.perf_counter()
    estimate(graph, OPTIONS)
    return time.perf_counter() - started_s


def peak_bytes(graph):
    tracemalloc.start()
    estimate(graph, OPTIONS)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


if __name__ == "__main__":
    small, deep, wide = graphs = graph_of(50, 512), graph_of(500, 512), graph_of(50, 5120)
    small_s, deep_s, wide_s = map(min, zip(*([*map(time_s, graphs)] for _ in range(5)), strict=True))
    memory = peak_bytes(deep) / peak_bytes(small)
    print(
        f"{len(deep.nodes):,} operators against {len(small.nodes):,}: {deep_s / small_s:.1f}x time, {memory:.1f}x "
        f"memory"
    )
    print(f"1,000x the FLOPs: {wide_s / small_s:.2f}x time")
