"""The operators that move data between cores, which the sharding, pipelining and training passes insert."""

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.work import Work


def collective_work(node: Node) -> Work:
    """The collective cores add as they move, so the compute engines do nothing."""
    return Work(role="collective", in_hbm=True)


_COLLECTIVE = Operator(family="collective", work=collective_work)

declare("neuronscope.all_reduce", _COLLECTIVE, collective="all_reduce", among="ranks", passes_gradient_on=True)
declare("neuronscope.all_gather", _COLLECTIVE, collective="all_gather", among="ranks")
declare("neuronscope.send", _COLLECTIVE, collective="send", among="stages")
declare("neuronscope.average_gradients", _COLLECTIVE, collective="all_reduce", among="replicas", is_update=True)
