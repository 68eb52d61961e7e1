"""Put back the kernels of the layers that a short graph leaves out."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from neuronscope.runtime.compiler.fuse import CountedNode, Kernel
from neuronscope.runtime.compiler.repeats.finding import TEMPLATE, Repeats
from neuronscope.runtime.compiler.repeats.forms import Form, buffers_of, form_of
from neuronscope.runtime.compiler.weights import StoredParameters
from neuronscope.runtime.ir.graph import Buffer, Graph, Node, View
from neuronscope.runtime.ops import Access


def with_all_turns(repeats: Repeats, graph: Graph, kernels: list[Kernel]) -> tuple[Graph, list[Kernel]] | None:
    """Lengthen a compiled short graph and its kernels. Return None unless the kernels repeat as the nodes did.

    The graph that is returned has the nodes of the kernels, and Python's reads. It cannot be executed.
    """
    # A kernel may span two turns, so the template's kernels start with the first that has any of its nodes.
    previous_start, start = (_first_kernel_in(repeats.modules[turn], kernels) for turn in (TEMPLATE - 1, TEMPLATE))
    end = 2 * start - previous_start
    if not previous_start < start < end <= len(kernels):
        return None
    head, previous, template, tail = (
        kernels[:previous_start],
        kernels[previous_start:start],
        kernels[start:end],
        kernels[end:],
    )
    previous_form, form = (form_of(_nodes(part), graph.buffers) for part in (previous, template))
    links = form.links_to(previous_form)
    reads = [node for node in graph.nodes if "output" in node.traits]
    head_buffers, tail_buffers = buffers_of(_nodes(head)), buffers_of(_nodes(tail))
    if not (
        _work_of(previous) == _work_of(template)
        and _is_one_turn_later(repeats, previous_form, form, graph.buffers)
        and _stays_in_place(repeats, previous_form, form, head_buffers, tail_buffers | buffers_of(reads))
        and _count_in(repeats.modules[TEMPLATE], tail) == _count_in(repeats.modules[TEMPLATE - 1], template)
        and not _count_in(repeats.modules[TEMPLATE - 1], tail)
        and not any(node.module in repeats.modules[TEMPLATE] for node in reads)
    ):
        return None

    buffers = list(graph.buffers)
    all_kernels = kernels[:end]
    used = form.buffers
    for shift in repeats.shifts:
        earlier, used = used, []
        for buffer, link in zip(form.buffers, links, strict=True):
            if link is None:
                used.append(shift.buffers.get(buffer, len(buffers)))
                # The slice lengthens the list for a buffer that a pass made, which the whole graph does not have.
                buffers[used[-1] : used[-1] + 1] = [shift.of(graph.buffers[buffer])]
            else:
                used.append(earlier[link])
        all_kernels += _copies(template, dict(zip(form.buffers, used, strict=True)), shift.names, is_repeat=True)

    shift = repeats.shifts[-1]
    moved = dict(zip(form.buffers, used, strict=True))
    for buffer in tail_buffers - moved.keys() - head_buffers:
        moved[buffer] = shift.buffers.get(buffer, buffer)
        buffers[moved[buffer]] = shift.of(graph.buffers[buffer])
    all_kernels += _copies(tail, moved, shift.names, is_repeat=False)
    nodes = (*_nodes(all_kernels), *(node.with_buffers(moved) for node in reads))
    return replace(graph, buffers=tuple(buffers), nodes=nodes, prelude=()), all_kernels


def parameters_of_all_turns(repeats: Repeats, parameters: StoredParameters) -> StoredParameters:
    """Store the parameters of each turn that was left out as the template's are."""
    size_bytes, idle = dict(parameters.size_bytes), set(parameters.idle)
    for turn in repeats.turns[TEMPLATE + 1 :]:
        for buffer, later in zip(repeats.turns[TEMPLATE].buffers, turn.buffers, strict=True):
            if buffer in size_bytes:
                size_bytes[later] = size_bytes[buffer]
                if buffer not in idle:
                    idle.discard(later)
    return StoredParameters(size_bytes, idle)


def _nodes(kernels: Iterable[Kernel]) -> list[Node]:
    return [counted.node for kernel in kernels for counted in kernel]


def _first_kernel_in(modules: set[str], kernels: list[Kernel]) -> int:
    return next((index for index, kernel in enumerate(kernels) if _count_in(modules, [kernel])), len(kernels))


def _count_in(modules: set[str], kernels: list[Kernel]) -> int:
    return sum(node.module in modules for node in _nodes(kernels))


def _work_of(kernels: list[Kernel]) -> list[object]:
    return [
        [(counted.work, [access.size_bytes for access in (*counted.reads, *counted.writes)]) for counted in kernel]
        for kernel in kernels
    ]


def _is_one_turn_later(repeats: Repeats, earlier: Form, later: Form, buffers: Sequence[Buffer]) -> bool:
    """Whether two runs of kernels are alike, and differ in their buffers and names just as two turns do."""
    shift = repeats.renaming(first=TEMPLATE - 2, by=1)
    if not later.is_like(earlier) or later.modules != [shift.names.get(name, name) for name in earlier.modules]:
        return False
    first_made = len(repeats.short.buffers)
    for before, after in zip(earlier.buffers, later.buffers, strict=True):
        if min(before, after) < first_made and shift.buffers.get(before, before) != after:
            return False
        if before != after and shift.of(buffers[before]) != buffers[after]:
            return False
    return True


def _stays_in_place(repeats: Repeats, earlier: Form, later: Form, head: set[int], tail: set[int]) -> bool:
    """Whether the buffers that the head and the tail use would be the same with more turns between them."""
    only_earlier, only_later = set(earlier.buffers) - set(later.buffers), set(later.buffers) - set(earlier.buffers)
    moving = {buffer for buffer, next_buffer in repeats.shifts[0].buffers.items() if next_buffer != buffer}
    moving.update(after for before, after in zip(earlier.buffers, later.buffers, strict=True) if before != after)
    return head.isdisjoint(only_later) and tail.isdisjoint(only_earlier) and moving.isdisjoint(head & tail)


def _copies(
    kernels: list[Kernel], buffers: Mapping[int, int], names: Mapping[str, str], *, is_repeat: bool
) -> list[Kernel]:
    def moved(view: View) -> View:
        return View(buffers.get(view.buffer, view.buffer), view.shape, view.strides, view.dtype, view.offset)

    return [
        [
            CountedNode(
                counted.node.with_views(moved, module=names.get(counted.node.module, counted.node.module)),
                counted.work,
                [Access(read.argument, moved(read.view), read.size_bytes) for read in counted.reads],
                [Access(write.argument, moved(write.view), write.size_bytes) for write in counted.writes],
                counted if is_repeat else None,
            )
            for counted in kernel
        ]
        for kernel in kernels
    ]
