"""The one loop that executes a graph: compute a node, store its results, and free the buffers that are dead.

The caller says how a node is computed. The `Interpreter` computes it once and checks its guards. `debug` may try it on
several sets of operands first, and hands back the results that are to be kept.
"""

from collections.abc import Callable, Iterable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any

from neuronscope.runtime.executor.calls import function_for
from neuronscope.runtime.executor.memory import Memory, Tensors
from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops import operator_of


@dataclass(slots=True, kw_only=True)
class Instruction:
    """A node, with all that can be worked out about it before any value is known."""

    position: int
    node: Node
    function: Callable[..., Any]
    new_views: list[View]
    """These views receive the node's results. Operands that it updates in place are not among them."""
    ranks: int
    """The node is computed for this many ranks. One is enough if all ranks would get the same result."""
    dead_buffers: list[int]
    """Nothing needs these buffers after the node."""


Compute = Callable[[Instruction, int], Tensors]
"""A function that computes an instruction for one rank.

It makes the node's in-place updates itself, and returns a tensor for each of the instruction's `new_views`.
"""


def instructions_for(
    nodes: Sequence[Node], kept: AbstractSet[int], varying: AbstractSet[int] = frozenset(), ranks: int = 1
) -> list[Instruction]:
    """Prepare nodes for the loop. The `kept` buffers are never freed, and the `varying` ones differ between ranks."""
    instructions = []
    last_uses: dict[int, Instruction] = {}
    for position, node in enumerate(nodes):
        if operator_of(node).is_only_timed:
            continue
        varies = bool(varying) and any(view.buffer in varying for view in node.written)
        instruction = Instruction(
            position=position,
            node=node,
            function=function_for(node),
            new_views=[view for view in node.outputs if view is not None],
            ranks=ranks if varies else 1,
            dead_buffers=[],
        )
        instructions.append(instruction)
        for view in (*node.operands, *node.written):
            last_uses[view.buffer] = instruction
    for buffer, instruction in last_uses.items():
        if buffer not in kept:
            instruction.dead_buffers.append(buffer)
    return instructions


def execute(instructions: Iterable[Instruction], memory: Memory, compute: Compute) -> None:
    """Execute the instructions in order, with all ranks in step."""
    for instruction in instructions:
        for rank in range(instruction.ranks):
            _store(memory, instruction.new_views, compute(instruction, rank), rank)
        memory.free(instruction.dead_buffers)


def _store(memory: Memory, views: list[View], results: Tensors, rank: int) -> None:
    for view, tensor in zip(views, results, strict=False):
        memory.store(view, tensor, rank)
