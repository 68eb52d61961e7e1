"""Give each node a module path and a source, from what its exporter left in the file."""

import re

from neuronscope.runtime.frontends.onnx.graph import Graph, Node
from neuronscope.runtime.frontends.pytorch.locations import model_line_in

# TensorFlow wraps a model in calls, whose names are no part of it.
_WRAPPER = re.compile(r"(Stateful)?PartitionedCall(_\d+)?")
_WEIGHT_NAME = re.compile(r"([\w.-]+)\.(weight|bias)")


def locate_nodes(graph: Graph) -> None:
    graphs = list(graph.with_subgraphs())
    modules = {node: _stated_module(node, inner) for inner in graphs for node in inner.nodes}
    has_modules = any(module is not None for module in modules.values())
    for inner in graphs:
        for node in inner.nodes:
            module = modules[node]
            if module is None:
                module = _module_of_operand(node, inner) if has_modules else node.name
            node.module = module
            node.source = model_line_in(_metadata(node, "pkg.torch.onnx.stack_trace")) or f"ONNX {node}"


def _metadata(node: Node, key: str) -> str:
    return next((str(entry.value) for entry in node.proto.metadata_props if entry.key == key), "")


def _stated_module(node: Node, graph: Graph) -> str | None:
    """Return the module that a node's metadata, its name or its weight's name tells of, or None if none does."""
    # torch.onnx.export lists the paths of the modules around a node, and then the node's own name.
    scopes: list[str] = re.findall(r"'([^']*)'", _metadata(node, "pkg.torch.onnx.name_scopes"))
    if len(scopes) > 1:
        return scopes[-2]
    if "/" in node.name:
        return _module_in(node.name)
    for name in node.inputs:
        weight = _WEIGHT_NAME.fullmatch(name) if name in graph.stored else None
        if weight:
            return weight[1]
    return None


def _module_in(name: str) -> str:
    """Return `layer1.0.conv1` for `/layer1/layer1.0/conv1/Conv`."""
    parts: list[str] = []
    # A node that TensorFlow's optimizer fused has the names of all its members.
    for part in name.partition(";")[0].split("/")[:-1]:
        if parts and part.startswith(f"{parts[-1]}."):  # An item of a Sequential repeats that one's name.
            parts[-1] = part
        elif part and not _WRAPPER.fullmatch(part):
            parts.append(part)
    return ".".join(parts)


def _module_of_operand(node: Node, graph: Graph) -> str:
    """A node that an optimizer added belongs with the one whose result it takes."""
    return next((graph.producers[name].module for name in node.inputs if name in graph.producers), "")
