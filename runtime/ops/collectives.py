"""The operators that move data between cores, which the sharding, pipelining and training passes insert."""

from msgspec.structs import replace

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
declare("neuronscope.scatter_tokens", _COLLECTIVE, collective="reduce_scatter", mesh_axis="tp", needs_rank=True)
declare("neuronscope.gather_tokens", _COLLECTIVE, collective="all_gather", mesh_axis="tp", gathers_tokens=True)
declare("neuronscope.send", _COLLECTIVE, collective="send", mesh_axis="pp")


def gathered_weights_work(node: Node) -> Work:
    """`elsewhere` stands for the other replicas' shares, which this core neither stores nor reads."""
    return replace(collective_work(node), reads={"elsewhere": 0})


declare("neuronscope.gather_weights", _COLLECTIVE, collective="all_gather", mesh_axis="dp", work=gathered_weights_work)

_OF_THE_UPDATE = replace(_COLLECTIVE, is_update=True, is_only_timed=True)

declare("neuronscope.average_gradients", _OF_THE_UPDATE, collective="all_reduce", mesh_axis="dp")
declare("neuronscope.scatter_gradients", _OF_THE_UPDATE, collective="reduce_scatter", mesh_axis="dp")
declare("neuronscope.share_weights", _OF_THE_UPDATE, collective="all_gather", mesh_axis="dp")
declare("neuronscope.send_gradient", _OF_THE_UPDATE, collective="send", mesh_axis="pp")
for _axis in ("tp", "pp", "dp"):
    declare(f"neuronscope.sum_norms_{_axis}", _OF_THE_UPDATE, collective="all_reduce", mesh_axis=_axis)

# The executor adds up the gradients of a tied weight with this, where the stages send them to each other.
declare("neuronscope.sum_copies", Operator(family="optimizer"))
