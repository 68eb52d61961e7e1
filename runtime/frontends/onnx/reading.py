"""Read a `.onnx` file into a graph, or say what is wrong with it."""

import graphlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import AttributeProto

from neuronscope.runtime.frontends.onnx.graph import PACKED_MATMUL, Graph, Input, Model, Node
from neuronscope.runtime.frontends.onnx.names import locate_nodes
from neuronscope.runtime.frontends.onnx.selections import restore_selections
from neuronscope.runtime.frontends.onnx.stored import Stored
from neuronscope.traces.errors import DamageError, FileError, InputError, describe
from neuronscope.traces.units import GIB

MAX_FILE_BYTES = 2 * GIB
"""Protobuf can hold no more. A larger model keeps its tensors in other files."""
OLDEST_OPSET = 7
"""Before this version, operators broadcast by other rules than NumPy's."""
_OWN_DOMAINS = ("", "ai.onnx")
_GIT_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path) -> Model:
    try:
        if not path.is_file():
            raise FileError(f"There is no file {path}. Check the path.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FileError(f"{path} is past ONNX's limit of 2 GiB. Export it again with external data.")
        data = path.read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read {path} ({describe(error)}). Check the path and its permissions.") from error
    if data.startswith(_GIT_LFS_POINTER):
        raise FileError(f"{path} is only Git LFS's pointer to a model. Fetch the model with `git lfs pull`.")
    return parse_onnx(data, path)


def parse_onnx(data: bytes, path: Path) -> Model:
    """Return the model in `data`. Messages call it `path`, and its external data lies beside that."""
    try:
        return _model(onnx.ModelProto.FromString(data), path)
    except (DecodeError, DamageError, UnicodeDecodeError) as error:
        cause = "it cannot be parsed" if isinstance(error, DecodeError) else error
        raise FileError(f"{path} is damaged, or is no ONNX model: {cause}. Download or export it again.") from error


def _model(proto: onnx.ModelProto, path: Path) -> Model:
    if not proto.graph.output or not proto.opset_import:
        raise DamageError("it lacks a graph with outputs, or the version of its operators")
    if proto.functions:
        try:
            proto = onnx.inliner.inline_local_functions(proto)
        except Exception as error:
            raise DamageError(f"its functions cannot be inlined ({describe(error)})") from error
    parser = Parser(proto.opset_import, path)
    graph = parser.graph(proto.graph)
    if graph.captured:
        raise DamageError(f"nothing in it computes '{graph.captured[0]}'")
    for inner in graph.with_subgraphs():
        for node in inner.nodes:
            _check_complete(node)
    locate_nodes(graph)
    inputs = tuple(_input(value, path) for value in proto.graph.input if value.name in graph.inputs)
    return Model(name=path.name, graph=graph, inputs=inputs)


def _check_complete(node: Node) -> None:
    """Raise if a node lacks an input or an attribute that its operator requires."""
    schema = node.schema
    if schema is None:
        return
    for position, parameter in enumerate(schema.inputs):
        if parameter.option == schema.FormalParameterOption.Single and not any(node.inputs[position : position + 1]):
            raise DamageError(f"the {node} lacks its input '{parameter.name}'")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in node.attributes:
            raise DamageError(f"the {node} lacks its attribute '{name}'")


def _input(value: onnx.ValueInfoProto, path: Path) -> Input:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        raise InputError(
            f"The input '{value.name}' of {path} is not a tensor with a stated number of axes, so no example can be "
            "made for it. Export the model again with tensors of known shapes."
        )
    dimensions = []
    for dimension in tensor.shape.dim:
        # Some exporters write -1 for a length that is left open.
        is_fixed = dimension.HasField("dim_value") and dimension.dim_value >= 0
        dimensions.append(dimension.dim_value if is_fixed else _text(dimension.dim_param))
    return Input(name=value.name, element_type=tensor.elem_type, dimensions=tuple(dimensions))


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    if isinstance(value, bytes):
        raise DamageError(f"the name {value[:40]!r} is not text")
    return value


class Parser:
    """Parses the graphs of one model, or the body of one function."""

    def __init__(
        self,
        opsets: Iterable[onnx.OperatorSetIdProto],
        path: Path,
        arguments: Mapping[str, AttributeProto] | None = None,
    ) -> None:
        """The nodes of a function may refer to the attributes of its call, which are in `arguments`."""
        self._opsets = {"" if item.domain in _OWN_DOMAINS else item.domain: item.version for item in opsets}
        self._path = path
        self._arguments = arguments or {}
        version = self._opsets.get("", OLDEST_OPSET)
        if not OLDEST_OPSET <= version <= onnx.defs.onnx_opset_version():
            raise InputError(
                f"{path} uses version {version} of ONNX's operators, and those from {OLDEST_OPSET} to "
                f"{onnx.defs.onnx_opset_version()} can be read. Export it again with one of them, or convert it with "
                "onnx.version_converter."
            )

    def graph(self, proto: onnx.GraphProto) -> Graph:
        if proto.sparse_initializer:
            raise InputError(f"{self._path} has sparse tensors, which are not supported. Export it with dense ones.")
        stored = {tensor.name: Stored(tensor, _text(tensor.name), self._path) for tensor in proto.initializer}
        # Older files list their initializers among the inputs too.
        inputs = [value.name for value in proto.input if value.name not in stored]
        return self.body(proto.node, inputs, [value.name for value in proto.output], stored)

    def body(
        self, protos: Iterable[onnx.NodeProto], inputs: Iterable[str], outputs: Iterable[str], stored: dict[str, Stored]
    ) -> Graph:
        inputs, outputs = tuple(map(_text, inputs)), tuple(map(_text, outputs))
        nodes = []
        for node in map(self._node, protos):
            value = self._stored_value(node, stored)
            if value is None:
                nodes.append(node)
            else:
                stored[node.outputs[0]] = value
        defined = [*inputs, *stored, *(name for node in nodes for name in node.outputs if name)]
        if len(set(defined)) < len(defined):
            raise DamageError("two of its values have the same name")
        restore_selections(nodes)
        nodes = _needed(_in_running_order(nodes), outputs)
        read = {*outputs, *(name for node in nodes for name in node.reads)}
        stored = {name: value for name, value in stored.items() if name in read}
        for node in nodes:
            if node.op == PACKED_MATMUL and node.attributes.get("bits", 4) == 4:
                for name in stored.keys() & node.inputs[1:2]:
                    stored[name].split_bytes()
        return Graph(nodes=nodes, inputs=inputs, outputs=outputs, stored=stored)

    def _node(self, proto: onnx.NodeProto) -> Node:
        domain = "" if proto.domain in _OWN_DOMAINS else _text(proto.domain)
        op = f"{domain}.{_text(proto.op_type)}".removeprefix(".")
        outputs = tuple(map(_text, proto.output))
        name = _text(proto.name) or next(filter(None, outputs), "")
        if not proto.op_type:
            raise DamageError(f"the node '{name}' has no operator")
        if not domain and domain not in self._opsets:
            raise DamageError("it does not say which version of ONNX's operators it uses")
        attributes = {}
        for attribute in proto.attribute:
            given = self._arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if given is not None:
                attributes[_text(attribute.name)] = self._attribute(given, name)
        if self._arguments:
            proto = _with_arguments(proto, self._arguments)
        return Node(
            op=op,
            opset=self._opsets.get(domain, 1),
            name=name,
            inputs=tuple(map(_text, proto.input)),
            outputs=outputs,
            attributes=attributes,
            proto=proto,
        )

    def _attribute(self, attribute: AttributeProto, node_name: str) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.graph(attribute.g)
            case AttributeProto.TENSOR:
                return Stored(attribute.t, node_name, self._path)
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return [item.decode() for item in attribute.strings]
            case AttributeProto.UNDEFINED:
                raise DamageError(f"the attribute '{attribute.name}' of '{node_name}' has no type")
        return onnx.helper.get_attribute_value(attribute)

    def _stored_value(self, node: Node, stored: dict[str, Stored]) -> Stored | None:
        """Return the tensor of a Constant node, or the one to which an Identity node gives a second name."""
        if len(node.outputs) != 1:
            return None
        if node.op == "Identity" and len(node.inputs) == 1:
            return stored.get(node.inputs[0])
        if node.op != "Constant" or len(node.attributes) != 1:
            return None
        (value,) = node.attributes.values()
        if isinstance(value, Stored):
            return value
        numbers = np.array(value if isinstance(value, int | float | list) else None)
        if numbers.dtype.kind not in "if":
            return None
        dtype = np.int64 if node.attributes.keys() & {"value_int", "value_ints"} else np.float32
        return Stored(onnx.numpy_helper.from_array(numbers.astype(dtype)), node.name, self._path)


def _with_arguments(proto: onnx.NodeProto, arguments: Mapping[str, AttributeProto]) -> onnx.NodeProto:
    """Return a node of a function's body, with its references to the call's attributes filled in."""
    bound = onnx.NodeProto(op_type=proto.op_type, domain=proto.domain, input=proto.input, output=proto.output)
    for attribute in proto.attribute:
        given = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if given is not None:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound


def _in_running_order(nodes: list[Node]) -> list[Node]:
    """Keep the file's order if it can run. ONNX asks for such an order, but onnxruntime does not, so some lack it."""
    positions = {name: position for position, node in enumerate(nodes) for name in node.outputs}
    before = {
        position: [positions[name] for name in node.reads if name in positions] for position, node in enumerate(nodes)
    }
    if all(earlier < position for position, needed in before.items() for earlier in needed):
        return nodes
    try:
        return [nodes[position] for position in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        raise DamageError(f"the {nodes[error.args[1][0]]} depends on its own result") from error


def _needed(nodes: list[Node], outputs: Iterable[str]) -> list[Node]:
    """Drop the nodes that no output depends on, and leave out the optional results that nothing reads."""
    wanted = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            node.outputs = tuple(name if name in wanted else "" for name in node.outputs)
            wanted.update(node.reads)
    return kept[::-1]
