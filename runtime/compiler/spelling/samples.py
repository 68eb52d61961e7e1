"""Run a region on made-up numbers, to compare what it computes with known functions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from neuronscope.runtime.compiler.spelling.regions import Flow, Region, Value
from neuronscope.runtime.ir.graph import Symbol, View
from neuronscope.runtime.ops.formulas import formula_named


class Slot(NamedTuple):
    """A tensor argument: the sample of a name, or a result of the step with a number."""

    source: str | int
    result: int = 0


Recipe = tuple[tuple[str, tuple[tuple[str, Any], ...]], ...]
"""Each step is an operator and its arguments. Repeated layers have equal recipes, so each is run only once."""


def recipe_of(flow: Flow, region: Region, coefficients: Mapping[Value, Any]) -> Recipe:
    """Write a region down without its buffers. Its source becomes the sample named `x`."""
    slots: dict[Value, Any] = {**coefficients, region.source: Slot("x")}
    steps = []
    for number, position in enumerate(region.positions):
        node = flow.nodes[position]
        values = iter(flow.values[position])
        arguments = []
        for name, argument in node.arguments.items():
            if isinstance(argument, View):
                arguments.append((name, slots.get(next(values), np.nan)))
            elif isinstance(argument, Symbol):
                if argument.kind == "float":
                    arguments.append((name, float(argument.name)))
            elif argument is not None:
                arguments.append((name, argument))
        steps.append((node.op, tuple(arguments)))
        for result, view in enumerate(node.written):
            slots[Value(position, view.buffer)] = Slot(number, result)
    return tuple(steps)


def run_recipe(recipe: Recipe, samples: Mapping[str, Any], length: int = 1) -> Any:
    """Return a recipe's result, for rows of `length` elements. It is NaN if a step has no formula."""
    known = {Slot(name): sample for name, sample in samples.items()}
    for number, (op, arguments) in enumerate(recipe):
        formula = formula_named(op)
        if formula is None:
            return np.nan
        named = {name: known.get(value, np.nan) if isinstance(value, Slot) else value for name, value in arguments}
        with np.errstate(all="ignore"):
            results = formula.compute(named | {"length": length})
        for index, result in enumerate(results if isinstance(results, tuple) else (results,)):
            known[Slot(number, index)] = result
    return known[Slot(len(recipe) - 1)]
