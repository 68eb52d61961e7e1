"""Recurrent layers. The input projection is one product; the recurrence is one for each time step."""

from collections.abc import Sequence
from math import prod

from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops.work import ElementPass, Matmul, Step, Work, ceil_div, cost_rule

RECURRENT_OPS = ("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu")

# For each hidden unit: (non-linearities, element-wise products and sums after the gates are added up)
_CELLS = {"aten.lstm": (5, 4), "aten.gru": (3, 4), "aten.rnn_tanh": (1, 0), "aten.rnn_relu": (1, 0)}


def _layer(op: str, matrices: Sequence[View], tokens: int, time_steps: int, has_biases: bool) -> list[Step]:
    """One direction of one layer: the input, hidden and, if it has one, projection matrix."""
    (gates, features), dtype = matrices[0].shape, matrices[0].dtype
    hidden = gates // {"aten.lstm": 4, "aten.gru": 3}.get(op, 1)
    functions, products = _CELLS[op]
    share, fuller = divmod(tokens, time_steps)
    steps: list[Step] = [Matmul(tokens, features, gates, dtype)]
    if has_biases:
        steps.append(ElementPass("bias", tokens * gates, dtype))
    for matrix in matrices[1:]:
        loads = ((share + 1, fuller), (share, time_steps - fuller))
        steps += [Matmul(rows, matrix.shape[1], matrix.shape[0], dtype, count) for rows, count in loads if count]
    return [
        *steps,
        ElementPass("add", tokens * gates, dtype, rounds=time_steps),
        *[ElementPass("function", tokens * hidden, dtype, rounds=time_steps)] * functions,
        *[ElementPass("add", tokens * hidden, dtype, rounds=time_steps)] * products,
    ]


@cost_rule(" ".join(RECURRENT_OPS))
def recurrent_work(node: Node) -> Work:
    source = node.get("input") or node["data"]
    time_steps = node["batch_sizes"].elements if node.get("batch_sizes") else source.shape[int(node["batch_first"])]
    matrices = [view for view in node["params"] if len(view.shape) == 2]
    each = ceil_div(len(matrices), node["num_layers"] * (1 + node["bidirectional"]))
    steps: list[Step] = []
    for first in range(0, len(matrices), each):
        steps += _layer(
            node.op, matrices[first : first + each], prod(source.shape[:-1]), time_steps, node["has_biases"]
        )
    return Work(tuple(steps), "alone", revisits={"params": time_steps})


@cost_rule("mkldnn_rnn_layer")
def lstm_layer_work(node: Node) -> Work:
    """What autograd makes of one direction of one LSTM layer on a CPU."""
    time_steps, batch, _ = node["input"].shape
    steps = _layer("aten.lstm", (node["weight0"], node["weight1"]), time_steps * batch, time_steps, node["has_biases"])
    return Work(tuple(steps), "alone", revisits={"weight1": time_steps})
