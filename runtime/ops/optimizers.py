"""The operators that update a weight from its gradient."""

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.work import ElementPass, PassKind, Work


def update_work(node: Node) -> Work:
    """Count a scaled sum for the weight, and another for each state."""
    weight = node["self"]
    scaled_sum = ElementPass("add", weight.elements, weight.dtype, flops_each=2)
    return Work((scaled_sum,) * (1 + len(node.get("state", ()))), "alone")


def adamw_work(node: Node) -> Work:
    """Beyond the scaled sums, AdamW squares the gradient, takes a root, divides, and decays the weight."""
    weight = node["self"]
    kinds: tuple[PassKind, ...] = ("function", "function", "combine", "scale")
    passes = [ElementPass(kind, weight.elements, weight.dtype) for kind in kinds]
    return Work((*update_work(node).steps, *passes), "alone")


_OPTIMIZER = Operator(family="optimizer", work=update_work, is_update=True)

declare("neuronscope.sgd", _OPTIMIZER, optimizer_states=0)
declare("neuronscope.momentum", _OPTIMIZER, optimizer_states=1)
declare("neuronscope.adamw", _OPTIMIZER, optimizer_states=2, work=adamw_work)


def gradient_norm_work(node: Node) -> Work:
    """Count squaring each gradient, and adding the squares up."""
    elements, dtype = sum(view.elements for view in node["tensors"]), node["tensors"][0].dtype
    return Work((ElementPass("function", elements, dtype), ElementPass("reduce", elements, dtype)), "alone")


def clipping_work(node: Node) -> Work:
    elements, dtype = sum(view.elements for view in node["tensors"]), node["tensors"][0].dtype
    return Work((ElementPass("scale", elements, dtype),), "alone")


# The executor leaves gradients unclipped, so that they can be compared with autograd's.
declare("neuronscope.gradient_norm", _OPTIMIZER, work=gradient_norm_work, is_only_timed=True)
declare("neuronscope.clip_gradients", _OPTIMIZER, work=clipping_work, is_only_timed=True)
