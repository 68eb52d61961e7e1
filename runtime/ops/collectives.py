"""The operators that move data between cores, which the sharding, pipelining and training passes insert."""

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.work import Work


def collective_work(node: Node) -> Work:
    """The collective cores add as they move, so the compute engines do nothing."""
    return Work(role="collective", in_hbm=True)


_COLLECTIVE = Operator(family="collective", work=collective_work)

declare("neuronscope.all_reduce", _COLLECTIVE, collective="all_reduce", mesh_axis="tp", passes_gradient_on=True)
declare("neuronscope.all_gather", _COLLECTIVE, collective="all_gather", mesh_axis="tp")
declare("neuronscope.send", _COLLECTIVE, collective="send", mesh_axis="pp")
declare("neuronscope.average_gradients", _COLLECTIVE, collective="all_reduce", mesh_axis="dp", is_update=True)
