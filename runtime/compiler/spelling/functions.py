"""Recognise element-wise functions of one tensor.

The Scalar engine computes `f(x * scale + bias)` in one instruction, whichever function it is, and each row may have
its own scale and bias (AWS's NKI reference, `nki.isa.activation`).
"""

from functools import lru_cache

import numpy as np

from neuronscope.runtime.compiler.spelling.regions import Flow, Region, Value, is_plain
from neuronscope.runtime.compiler.spelling.samples import Recipe, recipe_of, run_recipe
from neuronscope.runtime.ir.graph import Node, View, dense_strides
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.runtime.ops.formulas import formula_named, relu, sigmoid
from neuronscope.runtime.ops.pointwise import varies_along_rows
from neuronscope.runtime.ops.work import ElementPass
from neuronscope.traces.settings.dtypes import FLOATS

_FAMILIES = ("elementwise", "movement", "creation")
_SAMPLE = np.concatenate((np.linspace(-40, 40, 24), np.linspace(-2, 2, 16)))
_SAVING_THEIR_RESULT = {
    "aten.relu": relu(_SAMPLE),
    "aten.sigmoid": sigmoid(_SAMPLE),
    "aten.tanh": np.tanh(_SAMPLE),
    "aten.exp": np.exp(_SAMPLE),
}
"""Only these need be told from other functions: their gradients need their result, and not their operand."""


def possible_function_ends(flow: Flow) -> list[int]:
    """Return the positions of the operators that could give a function's result."""
    return [position for position, node in enumerate(flow.nodes) if operator_of(node).family in _FAMILIES]


def function_ending_at(flow: Flow, last: int, taken: set[int]) -> tuple[Region, Node] | None:
    """Return the largest function whose result the node at `last` gives, and the operator that stands for it."""
    final = flow.nodes[last]
    if not _is_elementwise(final) or final.output.dtype not in FLOATS:
        return None
    elements = final.output.elements

    def is_coefficient(value: Value, view: View) -> bool:
        return flow.is_fixed(value) if elements == 1 else not varies_along_rows(view, final.output)

    def may_join(position: int) -> bool:
        node = flow.nodes[position]
        return position not in taken and _is_elementwise(node) and node.output.shape == final.output.shape

    for region in reversed(list(flow.regions_ending_at(last, may_join, is_coefficient))):
        if len(region.positions) == 1 and is_affine(final):
            return None
        views: dict[Value, View] = {}
        coefficients: dict[View, int] = {}
        is_aligned = True
        for position in region.positions:
            for value, view in flow.reads(position):
                if is_coefficient(value, view):
                    coefficients[view] = position
                elif views.setdefault(value, view) != view or view.distinct_elements != elements:
                    is_aligned = False  # Two slices or two orders of one buffer are two tensors.
            output = flow.nodes[position].output
            views[Value(position, output.buffer)] = output
        source = views[region.source]
        row_readers = [position for view, position in coefficients.items() if view.distinct_elements > 1]
        if not is_aligned or source.dtype not in FLOATS or not flow.can_run_at_once(region):
            continue
        if row_readers and not _scales_rows_first(flow, region, row_readers):
            continue
        op = _stand_in_name(flow, region)
        if op is None:
            return None
        return region, Node(op, {"self": source, "scalars": tuple(coefficients)}, traits=("pointwise",))
    return None


def _scales_rows_first(flow: Flow, region: Region, row_readers: list[int]) -> bool:
    """Whether numbers that differ from row to row are only the scale and the bias of the function's argument."""
    argument = max(row_readers)
    before = [position for position in region.positions if position <= argument]
    after = region.positions[len(before) :]
    if len(row_readers) > 2 or not all(is_affine(flow.nodes[position]) for position in before):
        return False
    if all(is_affine(flow.nodes[position]) for position in after):
        return False
    read_after = {value for position in after for value in flow.values[position]}
    return not any(value == region.source or value.writer in before[:-1] for value in read_after)


def _is_elementwise(node: Node) -> bool:
    entry = operator_of(node)
    if entry.family not in _FAMILIES or not is_plain(node) or len(node.written) > 1:
        return False
    if entry.family == "elementwise":
        return entry.has_elementwise_gradient
    if formula_named(node.op) is None:
        return False
    # A cast or a copy counts, unless it transposes.
    source = node["self"]
    return dense_strides(source.shape, like=source.strides) == node.output.strides


def _stand_in_name(flow: Flow, region: Region) -> str | None:
    """Name the operator that a region costs as much as. Return None if its own operators cost that already."""
    nodes = [flow.nodes[position] for position in region.positions]
    if all(operator_of(node).family != "elementwise" for node in nodes):
        return None
    if all(map(is_affine, nodes)):
        return "neuronscope.scale_and_shift"
    if len(nodes) == 1:
        step = work_of(nodes[0]).steps[0]
        if isinstance(step, ElementPass) and step.kind == "function":
            return None
    return _known_function(recipe_of(flow, region, {})) or "neuronscope.activation"


def is_affine(node: Node) -> bool:
    """Whether a node only copies or adds its tensors, or multiplies one of them by scalars."""
    formula = formula_named(node.op)
    if formula is None or formula.is_bounding or node.get("rounding_mode"):
        return False
    names = [
        name
        for name, view in zip(node.operand_names, node.operands, strict=True)
        if view.distinct_elements == node.output.elements and name not in formula.addends
    ]
    return formula.is_copy or not names or (len(names) == 1 and names[0] in formula.factors)


@lru_cache(maxsize=1024)
def _known_function(recipe: Recipe) -> str | None:
    result = run_recipe(recipe, {"x": _SAMPLE})
    return next((op for op, expected in _SAVING_THEIR_RESULT.items() if np.allclose(result, expected)), None)
