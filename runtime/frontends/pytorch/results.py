"""Find the results of a call that the model does not return as tensors, so that their work is not taken for dead."""

from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.recording import Recording, unchecked_read
from neuronscope.runtime.frontends.pytorch.shape_only import UnknownValueError
from neuronscope.runtime.ir.graph import Graph, Node, Tree, View


def finish_call(
    recording: Recording,
    name: str,
    inputs: tuple[View, ...],
    result: Any,
    owner: torch.nn.Module | None,
    live: trees.Live,
) -> tuple[Graph, list[torch.Tensor], list[str]]:
    """Return the graph of a call, its output tensors, and the attributes in which the model left other results."""
    builder = recording.builder
    outputs, output_tree = trees.flatten(result, live, arrays_as_tensors=True)
    if recording.has_stand_ins:
        if trees.flatten(result, {})[0]:
            raise UnknownValueError("returns tensors after reading the value of one")
        outputs, output_tree = [], Tree("value")  # What was made from the zeros must not pass for a result.
    recording.record_numpy_writes(outputs)
    if not _holds_text(output_tree):  # What a model only prints cannot change its result.
        for position in recording.text_reads:
            builder.nodes[position] = unchecked_read(builder.nodes[position])
    graph = builder.finish(name, inputs, outputs, output_tree)

    unused = _unused_results(graph)
    kept: dict[int, str] = {}
    if unused and owner is not None:
        for attribute, tensor in _attribute_tensors(owner):
            view = builder.find(tensor) if builder.knows_storage(tensor) else None
            if view is not None and view.buffer in unused:
                kept[view.buffer] = attribute
    if kept:
        unused = {buffer: unused[buffer] for buffer in kept}
    elif outputs or not unused or graph.nodes[-1].is_executor_only:
        return graph, outputs, []
    # Otherwise the model shows no result at all, and so must have put it somewhere that capture cannot see.
    reads = [unchecked_read(replace(node, arguments={"self": view})) for view, node in unused.values()]
    return replace(graph, nodes=(*graph.nodes, *reads)), outputs, sorted(set(kept.values()))


def _holds_text(tree: Tree) -> bool:
    return isinstance(tree.value, str) or any(map(_holds_text, tree.children))


def _unused_results(graph: Graph) -> dict[int, tuple[View, Node]]:
    """Return, by buffer, the results of the operators of which nothing is used or returned."""
    used = {view.buffer for view in graph.outputs}
    unused: dict[int, tuple[View, Node]] = {}
    for node in reversed(graph.nodes):
        if node.operands and used.isdisjoint(view.buffer for view in node.written):
            for view in node.written:
                if graph.buffers[view.buffer].kind == "activation":
                    unused[view.buffer] = (view, node)
        used.update(view.buffer for view in node.operands)
    return unused


def _attribute_tensors(owner: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors that modules hold, directly or in a list, a tuple or a dictionary."""
    for module in owner.modules():
        for name, value in vars(module).items():
            items = list(value.values()) if isinstance(value, dict) else value
            for item in items if isinstance(items, list | tuple) else [items]:
                if (
                    isinstance(item, torch.Tensor)
                    and not torch.nn.parameter.is_lazy(item)
                    and item.layout == torch.strided
                ):
                    yield name, item
