"""Find all that a model has and the interpreter lacks, so that one error can list it."""

from collections import Counter
from collections.abc import Iterator

from neuronscope.runtime.frontends.onnx.functions import has_definition
from neuronscope.runtime.frontends.onnx.graph import PACKED_MATMUL, Graph, Model, Node
from neuronscope.runtime.frontends.onnx.operators import OPERATORS, TYPE_ATTRIBUTES, parameters_of
from neuronscope.runtime.frontends.onnx.stored import FOUR_BIT_TYPES, TORCH_TYPES, Stored, type_name
from neuronscope.traces.errors import InputError

CONTROL_FLOW = ("If", "Loop", "Scan")
"""The interpreter runs these itself."""


def check_supported(model: Model) -> None:
    types = [item.element_type for item in model.inputs]
    operators: Counter[str] = Counter()
    for graph in model.graph.with_subgraphs():
        operators.update(problem for node in graph.nodes if (problem := what_is_unsupported(node)))
        types += _types_in(graph)
    problems = [f"{problem} ({count:,} {'node' if count == 1 else 'nodes'})" for problem, count in operators.items()]
    missing_types = {type_name(item) for item in types if not isinstance(item, int) or item not in TORCH_TYPES}
    problems += [f"tensors of type {name}" for name in missing_types]
    if not problems:
        return
    remedy = "Export the model without them, as by leaving out its pre- and post-processing."
    if any(problem.startswith("com.microsoft.") for problem in problems):
        remedy += " Those of com.microsoft come from onnxruntime's optimizer, so use the model as it was before that."
    raise InputError(f"{model.name} uses what is not supported: {', '.join(sorted(problems))}. {remedy}")


def what_is_unsupported(node: Node) -> str | None:
    if node.op in CONTROL_FLOW or has_definition(node):
        return None
    if node.op not in OPERATORS:
        return node.op
    unknown = node.attributes.keys() - parameters_of(node.op)
    return f"{node.op} with {' and '.join(sorted(unknown))}" if unknown else None


def _types_in(graph: Graph) -> Iterator[int]:
    for name, stored in graph.stored.items():
        readers = graph.readers.get(name, [])
        is_dequantized = bool(readers) and all(node.op in ("DequantizeLinear", PACKED_MATMUL) for node in readers)
        if not (is_dequantized and stored.element_type in FOUR_BIT_TYPES):
            yield stored.element_type
    for node in graph.nodes:
        for name, value in node.attributes.items():
            if isinstance(value, Stored):
                yield value.element_type
            elif name in TYPE_ATTRIBUTES and value:
                yield value
