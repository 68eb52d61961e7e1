"""ONNX defines many of its operators in terms of others. Such a definition is run where `operators` has none."""

from pathlib import Path
from typing import Any

import onnx
import torch

from neuronscope.runtime.frontends.onnx.graph import Graph, Node
from neuronscope.runtime.frontends.onnx.reading import Parser
from neuronscope.runtime.frontends.onnx.stored import TORCH_TYPES

_ELEMENT_TYPES = {dtype: element_type for element_type, dtype in TORCH_TYPES.items()}


def has_definition(node: Node) -> bool:
    schema = node.schema
    if schema is None or not node.attributes.keys() <= schema.attributes.keys():
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition_of(node: Node, operands: list[Any]) -> Graph:
    """Return a graph that computes a node's results from its operands. It may depend on their types and shapes."""
    schema = node.schema
    if schema.has_function:
        data = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    else:
        types = [_type_of(operand).SerializeToString() for operand in operands]
        version = max(schema.context_dependent_function_opset_versions)
        data = schema.get_context_dependent_function_with_opset_version(version, node.proto.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise NotImplementedError("with these operands")
    arguments = {name: item.default_value for name, item in schema.attributes.items() if item.default_value.type}
    arguments |= {attribute.name: attribute for attribute in node.proto.attribute}
    wanted = [inner for inner, outer in zip(function.output, node.outputs, strict=False) if outer]
    graph = Parser(function.opset_import, Path(node.op), arguments).body(function.node, function.input, wanted, {})
    for inner in graph.with_subgraphs():
        for member in inner.nodes:
            member.module, member.source = node.module, node.source
    return graph


def _type_of(operand: Any) -> onnx.TypeProto:
    if isinstance(operand, torch.Tensor):
        return onnx.helper.make_tensor_type_proto(_ELEMENT_TYPES[operand.dtype], tuple(operand.shape))
    if operand:
        return onnx.helper.make_sequence_type_proto(_type_of(operand[0]))
    return onnx.TypeProto()
