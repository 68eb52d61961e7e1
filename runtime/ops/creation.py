"""Operators that make a tensor from nothing, or overwrite one without reading it."""

from neuronscope.runtime.ir.graph import Argument, Node
from neuronscope.runtime.ops.axes import elementwise_axes
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.signature import Signature, rebuild_like_self
from neuronscope.runtime.ops.work import ElementPass, Work

_CREATION = Operator(family="creation")
_MEASURED = {"signature": Signature("self", rebuild_like_self)}
"""A measured trace records no results, so only in the in-place form does it show how many elements are made."""


def fill_work(node: Node) -> Work:
    return Work((ElementPass("fill", node.output.elements, node.output.dtype),), reads={"self": 0})


def _size(node: Node) -> dict[str, Argument]:
    return {"size": node.output.shape}


declare("zeros ones full", _CREATION, work=fill_work, axes=elementwise_axes, restates_shape=_size)
declare("scalar_tensor new_zeros new_ones new_full eye", _CREATION, work=fill_work)
declare("zeros_like ones_like full_like", _CREATION, work=fill_work, axes=elementwise_axes)
declare("fill zero", _CREATION, work=fill_work, in_place=_MEASURED)


def allocation_work(node: Node) -> Work:
    return Work(reads={"self": 0}, written=0)


_ALLOCATION = Operator(family="allocation", work=allocation_work)

declare("empty", _ALLOCATION, axes=elementwise_axes, restates_shape=_size)
declare("empty_like", _ALLOCATION, axes=elementwise_axes)
declare("empty_strided empty_permuted new_empty new_empty_strided", _ALLOCATION)


def generator_work(node: Node) -> Work:
    """Count a sequence or random numbers, which are computed from each element's index."""
    return Work((ElementPass("index", node.output.elements, node.output.dtype),), reads={"self": 0})


declare(
    "arange linspace logspace rand randn randint rand_like randn_like randint_like random exponential "
    "hann_window hamming_window",
    _CREATION,
    work=generator_work,
)
declare("uniform normal", _CREATION, work=generator_work, in_place=_MEASURED)


def indicator_work(node: Node) -> Work:
    """Count generating a number for each element, and comparing it with the operand."""
    elements, dtype = node.output.elements, node.output.dtype
    return Work((ElementPass("index", elements, dtype), ElementPass("scale", elements, dtype)))


declare("bernoulli", _CREATION, work=indicator_work, axes=elementwise_axes, in_place=_MEASURED)
declare("one_hot", _CREATION, work=indicator_work, is_kept_whole=True)
