"""`--pp`: divide the kernels into stages of equal time, each of which sends what later ones need to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuronscope.runtime.compiler.fuse import CountedNode, Kernel
from neuronscope.runtime.compiler.program import Stage
from neuronscope.runtime.compiler.target import Target
from neuronscope.runtime.ir.graph import Graph, Node, flat_view
from neuronscope.runtime.ops import Access, work_of
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import Options


class _Lifetime(NamedTuple):
    """The indices of the first kernel that writes an activation, and of the last that reads it."""

    first: int
    last: int


def partition(graph: Graph, whole: Stage, options: Options, core: Target) -> list[list[Kernel]]:
    """Divide `whole`, which is the program as a single stage, by the times that `core` gives."""
    kernels = whole.kernels
    stages = options.pp
    if stages > len(kernels):
        raise InputError(f"{graph.name} has only {len(kernels)} kernels, too few for --pp {stages}. Use fewer stages.")
    lifetimes = _lifetimes(graph, kernels)

    # Index i of these two arrays describes a boundary just before kernel i.
    sending_ns = np.zeros(len(kernels) + 1)
    for buffer, (first, last) in lifetimes.items():
        sending_ns[first + 1 : last + 1] += core.send_ns(graph.buffers[buffer].size_bytes, options)
    before_ns = np.concatenate(([0], np.cumsum(core.kernel_costs_ns(whole, graph, options))))

    parts = []
    start = 0
    for later_stages in reversed(range(1, stages)):
        # Each stage ends where it best balances the mean of the later ones, each of which needs a kernel at least.
        ends = np.arange(start + 1, len(kernels) - later_stages + 1)
        own_ns = before_ns[ends] - before_ns[start]
        later_mean_ns = (before_ns[-1] - before_ns[ends]) / later_stages
        end = int(ends[np.argmin(np.maximum(own_ns, later_mean_ns) + sending_ns[ends])])
        last_node = kernels[end - 1][-1].node
        crossing = [buffer for buffer, (first, last) in lifetimes.items() if first < end <= last]
        parts.append(kernels[start:end] + [send_kernel(graph, buffer, last_node) for buffer in crossing])
        start = end
    parts.append(kernels[start:])
    return parts


def _lifetimes(graph: Graph, kernels: Sequence[Kernel]) -> dict[int, _Lifetime]:
    """Return the lifetime of each activation that is both written and read."""
    first_writers: dict[int, int] = {}
    lifetimes: dict[int, _Lifetime] = {}
    for index, kernel in enumerate(kernels):
        for counted in kernel:
            for read in counted.reads:
                buffer = read.view.buffer
                if buffer in first_writers:
                    lifetimes[buffer] = _Lifetime(first_writers[buffer], index)
            for write in counted.writes:
                if graph.buffers[write.view.buffer].kind == "activation":
                    first_writers.setdefault(write.view.buffer, index)
    return lifetimes


def send_kernel(graph: Graph, buffer: int, owner: Node) -> Kernel:
    """Build the kernel that sends a buffer to a neighbouring stage. It is reported under the place of `owner`."""
    view = flat_view(graph.buffers, buffer)
    node = Node("neuronscope.send", {"self": view}, (view,), module=owner.module, source=owner.source)
    read = Access("self", view, graph.buffers[buffer].size_bytes)
    return [CountedNode(node, work_of(node), reads=[read], writes=[])]
