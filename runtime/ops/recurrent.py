"""Recurrent layers. The input projection is one matmul, and the recurrence is one matmul for each time step."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops.entry import Operator, StepsAndSamples
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.signature import Arguments, Signature, node_with_result
from neuronscope.runtime.ops.work import ElementPass, Matmul, Step, Work, ceil_div, even_matmuls


class _Cell(NamedTuple):
    """What a kind of cell computes for each hidden unit."""

    gates: int
    nonlinearities: int
    combinations: int
    """These are the element-wise multiplications and additions that follow the sum of the gates."""


_LSTM = _Cell(gates=4, nonlinearities=5, combinations=4)
_GRU = _Cell(gates=3, nonlinearities=3, combinations=4)
_PLAIN = _Cell(gates=1, nonlinearities=1, combinations=0)


def _layer_steps(cell: _Cell, matrices: Sequence[View], tokens: int, time_steps: int, has_biases: bool) -> list[Step]:
    """Count one direction of one layer. `matrices` are its input, hidden and, if it has one, projection matrix."""
    gate_units, features = matrices[0].shape
    hidden_units = gate_units // cell.gates
    dtype = matrices[0].dtype
    steps: list[Step] = [Matmul(tokens, features, gate_units, dtype)]
    if has_biases:
        steps.append(ElementPass("bias", tokens * gate_units, dtype))
    for matrix in matrices[1:]:
        columns, inner = matrix.shape
        steps += even_matmuls(tokens, time_steps, inner, columns, dtype)
    steps.append(ElementPass("add", tokens * gate_units, dtype, rounds=time_steps))
    steps += [ElementPass("function", tokens * hidden_units, dtype, rounds=time_steps)] * cell.nonlinearities
    steps += [ElementPass("add", tokens * hidden_units, dtype, rounds=time_steps)] * cell.combinations
    return steps


def recurrent_work(node: Node, cell: _Cell) -> Work:
    source = node.get("input") or node["data"]  # A packed sequence arrives as `data`, with its `batch_sizes`.
    if node.get("batch_sizes"):
        time_steps = node["batch_sizes"].elements
    else:
        time_steps = source.shape[1] if node["batch_first"] else source.shape[0]
    tokens = prod(source.shape[:-1])
    matrices = [view for view in node["params"] if len(view.shape) == 2]
    directions = 2 if node["bidirectional"] else 1
    matrices_each = ceil_div(len(matrices), node["num_layers"] * directions)
    steps: list[Step] = []
    for first in range(0, len(matrices), matrices_each):
        steps += _layer_steps(cell, matrices[first : first + matrices_each], tokens, time_steps, node["has_biases"])
    return Work(tuple(steps), "alone", revisits={"params": time_steps})


def _steps_and_samples(node: Node) -> StepsAndSamples | None:
    if not node.get("input"):
        return None
    first, second = node["input"].shape[:2]
    return StepsAndSamples(second, first) if node["batch_first"] else StepsAndSamples(first, second)


_RECURRENT = Operator(
    family="recurrent",
    multiplied=("input", "data", "params"),
    is_kept_whole=True,
    steps_and_samples=_steps_and_samples,
)

declare("lstm", _RECURRENT, work=partial(recurrent_work, cell=_LSTM))
declare("gru", _RECURRENT, work=partial(recurrent_work, cell=_GRU))
declare("rnn_tanh rnn_relu", _RECURRENT, work=partial(recurrent_work, cell=_PLAIN))


def lstm_layer_work(node: Node) -> Work:
    """Count the operator that autograd makes of one direction of one LSTM layer on a CPU."""
    time_steps, batch, _ = node["input"].shape
    matrices = node["weight0"], node["weight1"]
    steps = _layer_steps(_LSTM, matrices, time_steps * batch, time_steps, node["has_biases"])
    return Work(tuple(steps), "alone", revisits={"weight1": time_steps})


def _lstm_layer_steps_and_samples(node: Node) -> StepsAndSamples:
    """PyTorch has already put time first, whatever `batch_first` says."""
    return StepsAndSamples(*node["input"].shape[:2])


def _rebuild_lstm_layer(op: str, named: Arguments) -> Node:
    shape = (*named["input"].shape[:2], named["weight1"].shape[1])
    return node_with_result(op, named | {"has_biases": True}, shape)


declare(
    "mkldnn_rnn_layer",
    Operator(family="recurrent"),
    work=lstm_layer_work,
    multiplied=("input", "weight0", "weight1"),
    steps_and_samples=_lstm_layer_steps_and_samples,
    signature=Signature("input weight0 weight1 weight2 weight3", _rebuild_lstm_layer),
)
