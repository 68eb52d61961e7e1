"""What follows the backward pass: accumulating gradients, averaging them over the replicas, and the optimizer."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Buffer, Graph, Node, View, flat_view
from neuronscope.runtime.ops import names_where, operator_named
from neuronscope.traces.settings.options import Options

STATES = {name: operator_named(f"neuronscope.{name}").optimizer_states or 0 for name in ("adamw", "sgd", "momentum")}
"""This gives the number of tensors that each value of `--optimizer` keeps for each weight."""
UPDATE_OPS = names_where(lambda entry: entry.is_update)


def with_update(graph: Graph, gradients: dict[int, int], options: Options) -> Graph:
    buffers, prelude, nodes = list(graph.buffers), list(graph.prelude), list(graph.nodes)
    modules = {view.buffer: node for node in reversed(graph.nodes) for view in node.operands}
    updates, resets, grads = [], [], []
    last_write = {view.buffer: index for index, node in enumerate(nodes) for view in node.written}
    accumulations: dict[int, list[Node]] = defaultdict(list)

    def zeros(weight: View, purpose: Any) -> View:
        buffers.append(Buffer("state", weight.elements, weight.dtype, buffers[weight.buffer].name, purpose=purpose))
        view = replace(weight, buffer=len(buffers) - 1)
        prelude.append(Node("aten.zeros", {"size": view.shape}, (view,)))
        return view

    for buffer, total in gradients.items():
        entry = buffers[buffer]
        optimizer = entry.optimizer or options.optimizer or "adamw"
        weight = flat_view(buffers, buffer)
        grad, module = replace(weight, buffer=total), modules[buffer].module if buffer in modules else ""
        if options.grad_accum > 1:
            part, grad = grad, zeros(weight, "gradients")
            adding = Node(
                "aten.add_", {"self": grad, "other": part}, (), "Tensor", ("self",), module, traits=("pointwise",)
            )
            accumulations[last_write[total]].append(adding)
            resets.append(Node("aten.zero_", {"self": grad}, mutates=("self",), module=module))
        else:  # PyTorch keeps it until the next step.
            buffers[total] = replace(buffers[total], kind="state", purpose="gradients", name=entry.name)
        if entry.kind in FIXED_KINDS and optimizer != "none":
            state = tuple(zeros(weight, "optimizer state") for _ in range(STATES[optimizer]))
            arguments: dict[str, Argument] = {"self": weight, "grad": grad, **({"state": state} if state else {})}
            updates.append(
                Node(f"neuronscope.{optimizer}", arguments, mutates=("self", *["state"] * bool(state)), module=module)
            )
        grads += [grad] * (entry.kind in FIXED_KINDS)
    nodes = [item for index, node in enumerate(nodes) for item in (node, *accumulations[index])]
    if options.dp > 1 and grads:
        nodes.append(Node("neuronscope.average_gradients", {"tensors": tuple(grads)}, mutates=("tensors",)))
    nodes += [*updates, *resets] if updates else []
    return replace(graph, buffers=tuple(buffers), prelude=tuple(prelude), nodes=tuple(nodes))
