"""`--pp`: divide the kernels into stages of equal time, each of which sends what later ones need to the next."""

from collections.abc import Sequence

import numpy as np

from neuronscope.runtime.compiler.fuse import CountedNode, Kernel
from neuronscope.runtime.compiler.program import Stage
from neuronscope.runtime.compiler.target import Target
from neuronscope.runtime.ir.graph import Graph, Node, flat_view
from neuronscope.runtime.ops import Access, work_of
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import Options


def partition(graph: Graph, whole: Stage, options: Options, core: Target) -> list[list[Kernel]]:
    """Divide `whole`, which is the program as a single stage, by the times that `core` gives."""
    kernels, stages = whole.kernels, options.pp
    if stages > len(kernels):
        raise InputError(f"{graph.name} has only {len(kernels)} kernels, too few for --pp {stages}. Use fewer stages.")
    lives = _lives(graph, kernels)
    sending_ns = np.zeros(len(kernels) + 1)  # For a boundary just before each kernel.
    for buffer, (first, last) in lives.items():
        sending_ns[first + 1 : last + 1] += core.send_ns(graph.buffers[buffer].size_bytes, options.tp)
    before_ns = np.concatenate(([0], np.cumsum(core.kernel_costs_ns(whole, graph, options))))
    parts, start = [], 0
    for remaining in reversed(range(1, stages)):
        ends = np.arange(start + 1, len(kernels) - remaining + 1)
        own_ns, others_ns = before_ns[ends] - before_ns[start], (before_ns[-1] - before_ns[ends]) / remaining
        end = int(ends[np.argmin(np.maximum(own_ns, others_ns) + sending_ns[ends])])
        sends = [
            _send(graph, buffer, kernels[end - 1][-1].node)
            for buffer, (first, last) in lives.items()
            if first < end <= last
        ]
        parts.append([*kernels[start:end], *sends])
        start = end
    return [*parts, list(kernels[start:])]


def _lives(graph: Graph, kernels: Sequence[Kernel]) -> dict[int, tuple[int, int]]:
    """For each activation, the first kernel that writes it and the last that reads it."""
    first: dict[int, int] = {}
    lives: dict[int, tuple[int, int]] = {}
    for index, kernel in enumerate(kernels):
        for operator in kernel:
            lives |= {
                read.view.buffer: (first[read.view.buffer], index)
                for read in operator.reads
                if read.view.buffer in first
            }
            for write in operator.writes:
                if graph.buffers[write.view.buffer].kind == "activation":
                    first.setdefault(write.view.buffer, index)
    return lives


def _send(graph: Graph, buffer: int, place: Node) -> Kernel:
    entry = graph.buffers[buffer]
    view = flat_view(graph.buffers, buffer)
    node = Node("neuronscope.send", {"self": view}, (view,), module=place.module, source=place.source)
    return [CountedNode(node, work_of(node), [Access("self", view, entry.size_bytes)], [])]
