"""All that the project knows about each operator: its work, its axes, its gradient and its measured signature.

Each operator has one `Operator` entry, which its family's module declares. Other code calls `operator_of(node)` and
reads the entry, and never tests an operator's name. Rules read shapes and types, never values.
"""

from neuronscope.runtime.ops import (  # noqa: F401  (importing a family declares its operators)
    attention,
    collectives,
    convolution,
    creation,
    elementwise,
    flex_attention,
    formulas,
    matmul,
    movement,
    normalization,
    optimizers,
    pooling,
    recurrent,
    reduction,
    rounding,
)
from neuronscope.runtime.ops.accesses import Access, BytesRead, accesses_of, min_bytes, reads_of
from neuronscope.runtime.ops.costing import model_flops, work_of
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.registry import forward_operator_of, names_where, operator_named, operator_of

__all__ = [
    "Access",
    "BytesRead",
    "Operator",
    "accesses_of",
    "forward_operator_of",
    "min_bytes",
    "model_flops",
    "names_where",
    "operator_named",
    "operator_of",
    "reads_of",
    "work_of",
]
