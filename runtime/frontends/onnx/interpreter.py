"""Run an ONNX graph's nodes with PyTorch, telling the recording each one's module and source.

Loops are unrolled, and only the branch that is taken is run. Reading a condition makes it a guard, as in PyTorch.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.frontends.onnx.attention import AttentionFinder
from neuronscope.runtime.frontends.onnx.functions import definition_of, has_definition
from neuronscope.runtime.frontends.onnx.graph import SHAPE_READERS, Graph, Node
from neuronscope.runtime.frontends.onnx.known import (
    MAX_KNOWN_ELEMENTS,
    SHAPE_ARITHMETIC,
    is_known,
    mark_known,
    narrowed,
    number,
)
from neuronscope.runtime.frontends.onnx.operators import OPERATORS, TYPE_ATTRIBUTES, parameters_of
from neuronscope.runtime.frontends.onnx.stored import TORCH_TYPES, Stored
from neuronscope.runtime.frontends.pytorch.recorder import current_recording, not_recording
from neuronscope.traces.errors import CaptureError, NeuronscopeError, describe

MAX_UNROLLED_STEPS = 10_000
_REPLACED_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

Values = Mapping[str, Any]
"""A value is a tensor, a list of them, or None for an optional one that is absent."""


class Interpreter:
    """One run of a model. With a `float_type`, all its floats of up to 32 bits are computed in that type."""

    def __init__(self, tensor_of: Callable[[Stored], torch.Tensor], float_type: torch.dtype | None) -> None:
        self._tensor_of = tensor_of
        self._float_type = float_type
        self._unrolled_steps = 0

    def run(self, graph: Graph, arguments: list[Any], outer: Values | None = None) -> list[Any]:
        """Return the graph's outputs. A branch or a loop's body may read the values of the `outer` graphs."""
        own = {name: self._tensor_of(stored) for name, stored in graph.stored.items()}
        own.update(zip(graph.inputs, arguments, strict=True))
        values = ChainMap(own, outer or {})  # type: ignore[arg-type]
        attention = AttentionFinder(graph, partial(self._fixed_value, graph, values))
        for node in graph.nodes:
            operands = [values[name] if name else None for name in node.inputs]
            results = self._run_located(node, operands, values, attention)
            own.update((name, result) for name, result in zip(node.outputs, results, strict=False) if name)
            for name in node.reads:
                is_spent = graph.readers[name][-1] is node and name not in graph.outputs
                if is_spent and name in own and not is_known(own[name]):
                    del own[name]
        return [values[name] for name in graph.outputs]

    def _run_located(self, node: Node, operands: list[Any], values: Values, attention: AttentionFinder) -> list[Any]:
        """Run a node at its place in the model, and name it in any error."""
        recording = current_recording()
        if recording is not None:
            recording.locations.fixed = (node.module, node.source)
        try:
            results = self._run_node(node, operands, values)
            if any(node.outputs[len(results) :]):
                raise NotImplementedError(f"with {len(node.outputs)} results")
            if not is_known(results[0]):
                results[0] = attention.after(node, self._narrowed(operands), results[0])
        except NeuronscopeError:
            raise
        except NotImplementedError as error:
            # PyTorch raises this too, for a type that it has no kernel for.
            case = str(error) if str(error).startswith("with") else f"here ({describe(error)})"
            raise CaptureError(f"The {node} is not supported {case}. Export the model without that.") from error
        except Exception as error:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(operands))
            raise CaptureError(
                f"The {node} failed on operands of shapes {shapes or '(none)'}: {describe(error)}. Check that the "
                "model runs at these sizes in onnxruntime; --batch, --seq and --image-size set others."
            ) from error
        return results

    def _run_node(self, node: Node, operands: list[Any], values: Values) -> list[Any]:
        match node.op:
            case "If":
                return self.run(node.attributes["then_branch" if number(operands[0]) else "else_branch"], [], values)
            case "Loop":
                return self._run_loop(node.attributes["body"], operands, values)
            case "Scan":
                return self._run_scan(node, operands, values)
        is_known_already = node.op in SHAPE_ARITHMETIC and all(item is None or is_known(item) for item in operands)
        if is_known_already or node.op in SHAPE_READERS:
            with not_recording():
                results = self._call(node, operands, float_type=None)
                if all(result.numel() <= MAX_KNOWN_ELEMENTS for result in results):
                    return [mark_known(result) for result in results]
        return self._call(node, self._narrowed(operands), self._float_type)

    def _narrowed(self, operands: list[Any]) -> list[Any]:
        """Known floats keep their own type for arithmetic on shapes, and are cast only where they meet the model."""
        if self._float_type is None:
            return operands
        return [
            narrowed(item, self._float_type) if is_known(item) and item.dtype in _REPLACED_FLOATS else item
            for item in operands
        ]

    def _call(self, node: Node, operands: list[Any], float_type: torch.dtype | None) -> list[Any]:
        """Run a node by its own translation or, in a case that this lacks, by ONNX's definition of it."""
        if node.op in OPERATORS and node.attributes.keys() <= parameters_of(node.op):
            try:
                returned = OPERATORS[node.op](*operands, **self._keywords(node, float_type))
                return list(returned) if isinstance(returned, tuple) else [returned]
            except NotImplementedError:
                if not has_definition(node):
                    raise
        elif not has_definition(node):
            raise NotImplementedError("with any operands")
        graph = definition_of(node, operands)
        absent = [None] * (len(graph.inputs) - len(operands))
        results = iter(self.run(graph, operands + absent))
        return [next(results) if name else None for name in node.outputs]

    def _keywords(self, node: Node, float_type: torch.dtype | None) -> dict[str, Any]:
        def replaced(dtype: torch.dtype) -> torch.dtype:
            return float_type if float_type and dtype in _REPLACED_FLOATS else dtype

        keywords = dict(node.attributes)
        for name, value in node.attributes.items():
            if name in TYPE_ATTRIBUTES:
                keywords[name] = replaced(TORCH_TYPES[value]) if value else None
            elif isinstance(value, Stored):
                tensor = self._tensor_of(value)
                keywords[name] = tensor if replaced(tensor.dtype) == tensor.dtype else self._narrowed([tensor])[0]
        context = {"opset": node.opset, "outputs": node.outputs, "float_type": replaced(torch.float32)}
        return keywords | {name: value for name, value in context.items() if name in parameters_of(node.op)}

    def _run_loop(self, body: Graph, operands: list[Any], values: Values) -> list[Any]:
        most_steps, goes_on, *carried = operands
        limit = None if most_steps is None else number(most_steps)
        heeds_condition = goes_on is not None
        if not heeds_condition:
            self._check_steps_left(MAX_UNROLLED_STEPS + 1 if limit is None else limit)
            goes_on = _known(True)
        rows: list[list[Any]] = []
        while (limit is None or len(rows) < limit) and (not heeds_condition or number(goes_on)):
            self._count_step()
            goes_on, *results = self.run(body, [_known(len(rows)), goes_on, *carried], values)
            rows.append(results[len(carried) :])
            carried = results[: len(carried)]
        return [*carried, *(torch.stack(column) for column in zip(*rows, strict=True))]

    def _run_scan(self, node: Node, operands: list[Any], values: Values) -> list[Any]:
        if node.opset < 9:
            raise NotImplementedError("with an opset before 9")

        def setting(name: str, index: int) -> int:
            return int(node.attributes[name][index]) if name in node.attributes else 0

        count = len(operands) - node.attributes["num_scan_inputs"]
        carried = operands[:count]
        scanned = []
        for index, tensor in enumerate(operands[count:]):
            steps = tensor.unbind(setting("scan_input_axes", index))
            scanned.append(steps[::-1] if setting("scan_input_directions", index) else steps)
        rows = []
        for slices in zip(*scanned, strict=True):
            self._count_step()
            results = self.run(node.attributes["body"], [*carried, *slices], values)
            carried = results[:count]
            rows.append(results[count:])
        for index, column in enumerate(zip(*rows, strict=True)):
            ordered = column[::-1] if setting("scan_output_directions", index) else column
            carried.append(torch.stack(ordered, setting("scan_output_axes", index)))
        return carried

    def _count_step(self) -> None:
        self._check_steps_left(1)
        self._unrolled_steps += 1

    def _check_steps_left(self, steps: int) -> None:
        if self._unrolled_steps + steps > MAX_UNROLLED_STEPS:
            raise CaptureError(f"Loops are unrolled, to at most {MAX_UNROLLED_STEPS:,} steps. Export shorter ones.")

    def _fixed_value(self, graph: Graph, values: Values, name: str) -> torch.Tensor | None:
        """Compute a value again, for real, if it is the same in every call. A shape-only run may not have done so."""
        real: dict[str, Any] = {}
        nodes: set[Node] = set()
        stored: dict[str, Stored] = {}
        waiting = [name]
        for needed in waiting:
            node = graph.producers.get(needed)
            if is_known(values.get(needed)):
                real[needed] = values[needed]
            elif needed in graph.stored and graph.stored[needed].has_values:
                stored[needed] = graph.stored[needed]
            elif node is None or node.subgraphs or node.op.startswith(("Random", "Bernoulli")):
                return None
            elif node not in nodes:
                nodes.add(node)
                waiting += node.reads
        with not_recording():
            real |= {needed: tensor.load() for needed, tensor in stored.items()}
            for node in filter(nodes.__contains__, graph.nodes):
                results = self._call(node, [real.get(operand) for operand in node.inputs], float_type=None)
                real.update((output, result) for output, result in zip(node.outputs, results, strict=False) if output)
        result: torch.Tensor = real[name]
        return result


def _known(value: bool | int) -> torch.Tensor:
    with not_recording():
        return mark_known(torch.tensor(value))
