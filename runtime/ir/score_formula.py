"""The functions that flexible attention applies to each score, as text that a node can hold.

`div.Tensor score v0; tanh.default r0; r1` divides the score by the first of the formula's values, takes the tanh of the
first result, and returns the second. Each step gives every argument of one of ATen's element-wise operators, in the
order of its schema. The step `lookup` takes a table, and then an index for each of its axes.
"""

from typing import NamedTuple

POSITIONS = ("sample", "head", "query", "key")
"""These name a score's index along each of its four axes."""
SCORE = "score"
LOOKUP = "lookup"


class FormulaStep(NamedTuple):
    function: str
    operands: tuple[str, ...]
    result: str


def value_name(index: int) -> str:
    return f"v{index}"


def result_name(index: int) -> str:
    return f"r{index}"


def write_formula(steps: list[FormulaStep], returned: str) -> str:
    return "; ".join([*(" ".join((step.function, *step.operands)) for step in steps), returned])


def read_formula(text: str) -> tuple[list[FormulaStep], str]:
    """Return a formula's steps, and the name of what it returns."""
    *lines, returned = text.split("; ")
    steps = []
    for index, line in enumerate(lines):
        function, *operands = line.split(" ")
        steps.append(FormulaStep(function, tuple(operands), result_name(index)))
    return steps, returned
