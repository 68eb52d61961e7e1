"""Recognise norms and softmax, by running their spelling on a sample of rows and comparing the results."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from neuronscope.runtime.compiler.spelling.regions import Flow, Region, Value, is_plain
from neuronscope.runtime.compiler.spelling.samples import Recipe, Slot, recipe_of, run_recipe
from neuronscope.runtime.ir.graph import Argument, Node, View, dense_strides
from neuronscope.runtime.ops.formulas import Formula, formula_named, log_sum_exp, root_mean_square_norm, standard_score

_TOLERANCE = 3e-3
"""A spelling may differ from the function by this share of its spread, which leaves room for any usual epsilon."""


def _make_samples() -> dict[str, Any]:
    """Each row has its own mean and spread, so that only the right statistics make the rows alike."""
    generator = np.random.default_rng(0)
    spreads = np.array([[1.0], [1.5], [2.2], [3.0]])
    means = np.array([[-2.0], [3.0], [0.5], [-1.0]])
    return {
        "x": generator.normal(size=(4, 16)) * spreads + means,
        "weight": generator.uniform(0.5, 2, size=16),
        "bias": generator.normal(size=16),
    }


_SAMPLES = _make_samples()


class _Rows(NamedTuple):
    """How a region's rows lie in its source."""

    source: View
    axes: tuple[int, ...]

    @property
    def length(self) -> int:
        return prod(self.source.shape[axis] for axis in self.axes)


def possible_norm_ends(flow: Flow) -> list[int]:
    """Return the positions that a statistic of rows reaches through operators with formulas alone."""
    reached: set[int] = set()
    for position, node in enumerate(flow.nodes):
        formula = formula_named(node.op)
        if formula and (formula.row_axes or any(value.writer in reached for value in flow.values[position])):
            reached.add(position)
    return sorted(reached)


def norm_ending_at(flow: Flow, last: int, taken: set[int]) -> tuple[Region, Node] | None:
    """Return the norm or softmax whose result the node at `last` gives, and the built-in operator that does it."""

    def may_join(position: int) -> bool:
        node = flow.nodes[position]
        return formula_named(node.op) is not None and position not in taken and is_plain(node)

    if len(flow.nodes[last].written) != 1:
        return None
    candidates: list[Region] = []
    for region in flow.regions_ending_at(last, may_join, lambda value, _: flow.is_fixed(value)):
        # Regions grow at their start. What comes before a norm belongs to it only if it is a cast, or if it takes a
        # statistic, as centring does.
        known = len(candidates[-1].positions) if candidates else 0
        added = [_formula(flow, position) for position in region.positions[: len(region.positions) - known]]
        is_cast = bool(candidates) and all(formula.is_copy for formula in added)
        if is_cast or any(formula.row_axes for formula in added):
            candidates.append(region)
    for region in reversed(candidates):
        built_in = _built_in(flow, region) if len(region.positions) > 1 else None
        if built_in is not None:
            return region, built_in
    return None


def _formula(flow: Flow, position: int) -> Formula:
    formula = formula_named(flow.nodes[position].op)
    assert formula is not None
    return formula


def _built_in(flow: Flow, region: Region) -> Node | None:
    rows = _rows_of(flow, region)
    if rows is None or not flow.can_run_at_once(region):
        return None
    coefficients: dict[Value, Any] = {}
    vectors: dict[str, View] = {}
    scalars: dict[View, None] = {}
    for position in region.positions:
        formula = _formula(flow, position)
        for name, (value, view) in zip(flow.nodes[position].operand_names, flow.reads(position), strict=True):
            if not flow.is_fixed(value):
                continue
            if view.distinct_elements == 1:
                # Its value is not known here. An epsilon is as good as zero, and a factor is as good as one.
                coefficients[value] = 0.0 if name in formula.addends else 1.0
                scalars[view] = None
                continue
            role = "bias" if name in formula.addends else "weight"
            if vectors.setdefault(role, view) != view:
                return None
            coefficients[value] = Slot(role)

    op = _identify(recipe_of(flow, region, coefficients), rows.length, "weight" in vectors, "bias" in vectors)
    if op is None:
        return None
    arguments: dict[str, Argument]
    if op not in ("aten.rms_norm", "aten.layer_norm"):
        if len(rows.axes) > 1:
            return None
        arguments = {"self": rows.source, "dim": rows.axes[0]}
    elif op == "aten.layer_norm" and _is_over_groups(flow, region, rows, vectors.values()):
        op = "aten.group_norm"
        arguments = {"input": rows.source, "num_groups": prod(rows.source.shape[1:]) // rows.length}
    else:
        arguments = {"input": rows.source, "normalized_shape": (rows.length,)}
    return Node(op, {**arguments, **vectors, "scalars": tuple(scalars)})


def _is_over_groups(flow: Flow, region: Region, rows: _Rows, vectors: Iterable[View]) -> bool:
    """Whether each row is several of an image's axes, and any weight and bias are one number for each channel."""
    image = flow.first_view(region.source) or rows.source
    if len(image.shape) < 3 or 0 in rows.axes or len(rows.source.shape) - 1 not in rows.axes:
        return False
    vectors = list(vectors)
    if vectors:
        return all(view.strides[-1] == 0 for view in vectors)
    return rows.length > image.shape[-1]


def _rows_of(flow: Flow, region: Region) -> _Rows | None:
    """Return the region's rows, if every statistic is taken along them and then applied to the row that it is of."""
    sources = [view for position in region.positions for value, view in flow.reads(position) if value == region.source]
    if len({(view.offset, view.span, view.distinct_elements) for view in sources}) > 1:
        return None
    elements = sources[0].distinct_elements
    if elements < 2 or flow.nodes[region.positions[-1]].output.elements != elements:
        return None
    rows = None
    runs = set()
    for position in region.positions:
        node, formula = flow.nodes[position], _formula(flow, position)
        output = node.output
        operands = [view for value, view in flow.reads(position) if not flow.is_fixed(value)]
        if formula.row_axes:
            if operands != [node.operands[0]] or operands[0].elements != elements:
                return None
            axes = formula.row_axes(node)
            rows = rows or _Rows(_in_shape_of(sources[0], operands[0]), axes)
            runs.add(_runs(operands[0], axes))
        elif output.elements != elements:  # It is arithmetic on statistics.
            if any(view.elements != output.elements for view in operands):
                return None
        elif formula.is_bounding:
            return None
        else:
            for view in operands:
                strides = (0,) * (len(output.shape) - len(view.shape)) + view.strides
                if view.distinct_elements != elements:
                    runs.add(_runs(output, [axis for axis, stride in enumerate(strides) if not stride]))
                elif dense_strides(output.shape, like=strides) != dense_strides(output.shape, like=output.strides):
                    return None
    return rows if len(runs) == 1 and rows and rows.length > 1 else None


def _in_shape_of(source: View, reshaped: View) -> View:
    """Return the source in the shape that a statistic is taken in. A slice with gaps is taken to have none."""
    if source.shape == reshaped.shape:
        return source
    strides = dense_strides(reshaped.shape, like=reshaped.strides)
    return View(source.buffer, reshaped.shape, strides, source.dtype, source.offset)


def _runs(view: View, axes: Iterable[int]) -> frozenset[int]:
    """Describe some axes in a way that no reshape changes: by the strides at which each run of them starts and ends."""
    strides = dense_strides(view.shape, like=view.strides)
    edges: set[int] = set()
    for axis in axes:
        if view.shape[axis] > 1:
            edges ^= {strides[axis], strides[axis] * view.shape[axis]}
    return frozenset(edges)


@lru_cache(maxsize=1024)
def _identify(recipe: Recipe, length: int, has_weight: bool, has_bias: bool) -> str | None:
    """Name the operator that a recipe computes, but for a scale and a shift, which its last pass applies for free."""
    rows = _SAMPLES["x"]
    result = run_recipe(recipe, _SAMPLES, length)
    if np.shape(result) != rows.shape or not np.isfinite(result).all():
        return None
    known = {"aten.rms_norm": root_mean_square_norm(rows), "aten.layer_norm": standard_score(rows)}
    if not has_weight and not has_bias:
        log_probabilities = rows - log_sum_exp(rows, length)
        known |= {"aten._softmax": np.exp(log_probabilities), "aten._log_softmax": log_probabilities}
    weight = _SAMPLES["weight"] if has_weight else 1.0
    for op, expected in known.items():
        terms = np.broadcast_arrays(expected * weight, _SAMPLES["bias"] if has_bias else 1.0, 1.0)
        basis = np.stack([term.ravel() for term in terms], axis=1)
        fitted = basis @ np.linalg.lstsq(basis, result.ravel(), rcond=None)[0]
        if np.abs(fitted - result.ravel()).max() < _TOLERANCE * result.std(0).mean():
            return op
    return None
