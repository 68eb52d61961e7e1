"""Operators that the sharding and pipelining passes put in."""

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.work import Work, cost_rule


@cost_rule("neuronscope.all_reduce neuronscope.all_gather neuronscope.send neuronscope.average_gradients")
def collective_work(node: Node) -> Work:
    """The collective cores add as they move, so the compute engines do nothing."""
    return Work(role="collective", in_hbm=True)
