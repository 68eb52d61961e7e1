"""Find the longest run of like layers in a graph, and leave most of it out.

A turn is one repetition: a layer, or several where layers of different kinds alternate.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.remembered import remembered
from neuronscope.runtime.compiler.repeats.forms import Form, buffers_of, form_of
from neuronscope.runtime.ir.graph import Buffer, Graph, Node
from neuronscope.runtime.ops import work_of

KEPT_TURNS = 3
"""The short graph has the first turn, which follows other nodes, and two to compare. The last layer also stays."""
TEMPLATE = KEPT_TURNS - 1
"""This turn stands for those that are left out."""
MIN_LEFT_OUT_TURNS = 2
"""With fewer, finding and copying them takes as long as compiling them."""
MAX_LAYERS_IN_A_TURN = 8


class Turn(NamedTuple):
    """What one turn uses. All turns list theirs in the same order."""

    buffers: list[int]
    names: list[str]


class Renaming(NamedTuple):
    """What is absent from these stays as it is."""

    buffers: dict[int, int]
    names: dict[str, str]

    def of(self, record: Buffer) -> Buffer:
        if not record.name and record.origin is None:
            return record
        origin = None if record.origin is None else self.buffers.get(record.origin, record.origin)
        return replace(record, name=self.names.get(record.name, record.name), origin=origin)


@dataclass(frozen=True)
class Repeats:
    """A graph without most of its repeated layers, and what it takes to put them back."""

    short: Graph
    """It has all the buffers, inputs and outputs of the whole graph."""
    turns: list[Turn]
    modules: list[set[str]]
    """Each turn has these modules to itself."""

    @property
    def left_out(self) -> int:
        return len(self.turns) - KEPT_TURNS

    def copies(self, node: Node) -> int:
        """Count the nodes of the whole graph that one with matmuls stands for."""
        return 1 + self.left_out if node.module in self.modules[TEMPLATE] else 1

    def has_module(self, matches: Callable[[str], bool]) -> bool:
        return any(matches(module) for modules in self.modules for module in modules)

    @cached_property
    def shifts(self) -> list[Renaming]:
        """These move the template, and the end of the turn before it, one turn later, two turns later, and so on."""
        return [self.renaming(first=TEMPLATE - 1, by=shift) for shift in range(1, self.left_out + 1)]

    def renaming(self, *, first: int, by: int) -> Renaming:
        """Map the buffers and the names of two turns in a row to those of later turns."""
        renaming = Renaming({}, {})
        for turn, later in zip(self.turns[first : first + 2], self.turns[first + by :], strict=False):
            renaming.buffers.update(zip(turn.buffers, later.buffers, strict=True))
            renaming.names.update(zip(turn.names, later.names, strict=True))
        return renaming


@remembered
def find_repeats(graph: Graph) -> Repeats | None:
    runs = [run for edges in _layer_edges(graph.nodes) for run in _similar_runs(graph.nodes, edges)]
    if not runs:
        return None
    edges = max(runs, key=lambda edges: edges[-1] - edges[KEPT_TURNS])
    forms = [form_of(graph.nodes[start:end], graph.buffers) for start, end in pairwise(edges)]
    # The first turn is often handed its input in another way than the rest.
    for first in (0, 1):
        has_enough = len(forms) - first >= KEPT_TURNS + MIN_LEFT_OUT_TURNS
        if has_enough and _are_alike(forms[first:]):
            return _shortened(graph, edges[first:], forms[first:])
    return None


def _layer_edges(nodes: Sequence[Node]) -> Iterator[list[int]]:
    """Yield, for each list of modules such as `model.layers`, the position at which each of its members begins."""
    first_positions: dict[str, int] = {}
    for position, node in enumerate(nodes):
        first_positions.setdefault(node.module, position)
    lists: dict[tuple[str, ...], dict[str, int]] = {}
    for module, position in first_positions.items():
        parts = module.split(".")
        for depth, part in enumerate(parts):
            if part.isdigit():
                lists.setdefault(tuple(parts[:depth]), {}).setdefault(part, position)
    for members in lists.values():
        if len(members) > KEPT_TURNS + MIN_LEFT_OUT_TURNS:
            yield list(members.values())


def _similar_runs(nodes: Sequence[Node], edges: list[int]) -> Iterator[list[int]]:
    """Yield the edges of runs of turns that call the same operators from the same lines, on the same shapes."""
    numbers: dict[object, int] = {}
    kinds = []
    for start, end in pairwise(edges):
        calls = [(node.op, node.source, [view.shape for view in node.outputs if view]) for node in nodes[start:end]]
        kinds.append(numbers.setdefault(tuple([(op, source, *shapes) for op, source, shapes in calls]), len(numbers)))
    for layers in range(1, MAX_LAYERS_IN_A_TURN + 1):
        first = 0
        for repeats, group in groupby(kind == later for kind, later in zip(kinds, kinds[layers:], strict=False)):
            count = len(list(group))
            run = edges[first : first + count + layers + 1 : layers]
            if repeats and len(run) > KEPT_TURNS + MIN_LEFT_OUT_TURNS:
                yield run
            first += count


def _are_alike(forms: list[Form]) -> bool:
    """Whether the turns compute the same, and each buffer is shared by all or belongs to one and the next."""
    links = forms[1].links_to(forms[0])
    next_names: dict[str, str] = {}
    for earlier, later in pairwise(forms):
        if not later.is_like(earlier) or later.links_to(earlier) != links:
            return False
        for name, next_name in zip(earlier.names, later.names, strict=True):
            if next_names.setdefault(name, next_name) != next_name:
                return False
    if any(link not in (None, position) and links[link] is not None for position, link in enumerate(links)):
        return False
    distinct = {buffer for form in forms for buffer in form.buffers}
    return len(distinct) == len(links) + links.count(None) * (len(forms) - 1)


def _shortened(graph: Graph, edges: list[int], forms: list[Form]) -> Repeats | None:
    """Leave out the later turns, unless anything but the last one's successors can tell that they are missing."""
    before, after = graph.nodes[: edges[0]], graph.nodes[edges[-1] :]
    own_buffers = {buffer for form in forms for buffer in form.buffers}.difference(forms[0].buffers)
    handed_on = dict(zip(forms[-1].buffers, forms[TEMPLATE].buffers, strict=True))
    returned = {view.buffer for view in graph.outputs if graph.buffers[view.buffer].kind != "cache"}
    needed_elsewhere = buffers_of((*graph.prelude, *before)) | returned | (buffers_of(after) - handed_on.keys())
    if not own_buffers.isdisjoint(needed_elsewhere):
        return None

    turns = [graph.nodes[start:end] for start, end in pairwise(edges)]
    shared_modules = {node.module for node in turns[0]} & {node.module for node in turns[1]}
    modules = [{node.module for node in turn} - shared_modules for turn in turns]
    own_modules = set().union(*modules)
    if len(own_modules) < sum(map(len, modules)) or any(node.module in own_modules for node in (*before, *after)):
        return None
    # A node's module is all that tells how many it stands for.
    if any(node.module in shared_modules and work_of(node).model_flops for node in turns[0]):
        return None

    nodes = (*graph.nodes[: edges[KEPT_TURNS]], *(node.with_buffers(handed_on) for node in after))
    return Repeats(replace(graph, nodes=nodes), [Turn(form.buffers, form.names) for form in forms], modules)
