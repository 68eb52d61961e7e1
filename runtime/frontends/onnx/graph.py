"""An ONNX graph as plain records, checked and in an order in which it can run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx

from neuronscope.runtime.frontends.onnx.stored import Stored

SHAPE_READERS = ("Shape", "Size")
"""These operators need only the shape of their input."""
PACKED_MATMUL = "com.microsoft.MatMulNBits"
"""Its weight is stored as bytes, each of which may hold two values."""


@dataclass(eq=False, kw_only=True)
class Node:
    op: str
    """An operator outside ONNX's own domain has that domain before its name, as in `com.microsoft.Gelu`."""
    opset: int
    name: str
    inputs: tuple[str, ...]
    """An optional input or output that is left out has an empty name."""
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    proto: onnx.NodeProto
    module: str = ""
    source: str = ""

    @property
    def subgraphs(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def schema(self) -> Any:
        """Return ONNX's description of the operator, or None if the operator is not one of its own."""
        if "." in self.op or not onnx.defs.has(self.op, self.opset):
            return None
        return onnx.defs.get_schema(self.op, self.opset)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Return the names of all that the node reads, whether as an input or from inside a branch or a loop."""
        captured = [name for graph in self.subgraphs for name in graph.captured]
        return tuple(name for name in (*self.inputs, *captured) if name)

    def __str__(self) -> str:
        return f"{self.op} node '{self.name}'"


@dataclass(eq=False, kw_only=True)
class Graph:
    nodes: list[Node]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stored: dict[str, Stored]
    """These are the initializers, and the values of the Constant nodes."""

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        return dict(readers)

    @cached_property
    def captured(self) -> list[str]:
        """Return the names that the graph takes from the graphs around it."""
        own = {*self.inputs, *self.stored, *self.producers}
        return [name for name in dict.fromkeys((*self.readers, *self.outputs)) if name not in own]

    def with_subgraphs(self) -> Iterator["Graph"]:
        yield self
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.with_subgraphs()


@dataclass(frozen=True, kw_only=True)
class Input:
    name: str
    element_type: int
    dimensions: tuple[int | str, ...]
    """A dimension that the file leaves open is given by its name, which may be empty."""


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    graph: Graph
    inputs: tuple[Input, ...]
