"""The operators that round values to a narrow type, which the casting and quantizing passes insert."""

from math import prod

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ir.storage import FORMATS
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.movement import copy_work
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.work import ElementPass, Work


def quantize_work(node: Node) -> Work:
    """Count finding each group's largest magnitude, and then scaling by it. A format without scales is a copy."""
    source = node["self"]
    storage = FORMATS[node["to"]]
    if not storage.scale_bits:
        return Work((ElementPass("copy", source.elements, source.dtype),))
    steps = ElementPass("reduce", source.elements, source.dtype), ElementPass("scale", source.elements, source.dtype)
    return Work(steps, reduced=storage.group or prod(source.shape[axis] for axis in node["axes"]))


_ROUNDING = Operator(family="rounding")

declare("neuronscope.cast", _ROUNDING, work=copy_work, saves="indices", keeps_values=True)
declare("neuronscope.quantize", _ROUNDING, work=quantize_work)
