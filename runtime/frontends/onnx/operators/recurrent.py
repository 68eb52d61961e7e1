"""LSTM, GRU and RNN, as PyTorch's layers. Reordering their gates depends on weights alone, so it is done on loading."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from neuronscope.runtime.frontends.onnx.known import numbers


class _Cell(NamedTuple):
    gate_order: tuple[int, ...]
    """PyTorch's gates are ONNX's at these positions."""
    layers: dict[tuple[str, ...], Callable[..., Any]]
    """PyTorch has a layer for each of these lists of activations. The first is ONNX's default."""
    states: int = 1


_LSTM = _Cell((0, 2, 3, 1), {("sigmoid", "tanh", "tanh"): torch.lstm}, states=2)
_GRU = _Cell((1, 0, 2), {("sigmoid", "tanh"): torch.gru})
_PLAIN = _Cell((0,), {("tanh",): torch.rnn_tanh, ("relu",): torch.rnn_relu})


def _recurrent(
    cell: _Cell,
    x: Tensor,
    input_weights: Tensor,
    hidden_weights: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    initial_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    activation_alpha: Any = None,
    activation_beta: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    directions = len(input_weights)
    layer = _layer_for(cell, activations, directions)
    if peepholes is not None or input_forget:
        raise NotImplementedError("with peepholes or coupled gates")
    if layout:
        x = x.transpose(0, 1)
    if lengths is not None and set(numbers(lengths)) != {len(x)}:
        raise NotImplementedError("with sequences of different lengths")
    zeros = torch.zeros(directions, x.shape[1], hidden_weights.shape[-1], dtype=x.dtype)
    states = [
        zeros if state is None else state.transpose(0, 1) if layout else state
        for state in (initial_hidden, initial_cell)[: cell.states]
    ]
    weights = []
    for side in range(directions):
        tensors = [input_weights[side], hidden_weights[side], *(() if biases is None else biases[side].chunk(2))]
        weights += [_in_pytorch_order(tensor, cell) for tensor in tensors]

    if direction == "reverse":
        x = x.flip(0)
    if cell is _GRU and not linear_before_reset:
        steps, *last_states = _unrolled_gru(x, states[0], weights)
    else:
        first = states if cell.states > 1 else states[0]
        steps, *last_states = layer(x, first, weights, biases is not None, 1, 0.0, False, directions == 2, False)
    steps = (steps.flip(0) if direction == "reverse" else steps).unflatten(2, (directions, -1))
    if layout:
        return steps.transpose(0, 1), *(state.transpose(0, 1) for state in last_states)
    return steps.transpose(1, 2), *last_states


def _layer_for(cell: _Cell, activations: list[str] | None, directions: int) -> Callable[..., Any]:
    given = tuple(name.lower() for name in activations or ())
    for names, layer in cell.layers.items():
        if not given or given[: len(names) * directions] == names * directions:
            return layer
    raise NotImplementedError(f"with the activations {', '.join(given)}")


def _in_pytorch_order(tensor: Tensor, cell: _Cell) -> Tensor:
    gates = tensor.chunk(len(cell.gate_order))
    return torch.cat([gates[position] for position in cell.gate_order])


def _unrolled_gru(x: Tensor, initial: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    """ONNX's default GRU resets its state before multiplying it, which PyTorch's layer cannot do."""
    each = len(weights) // len(initial)
    sequences, last_states = [], []
    for side, state in enumerate(initial):
        input_weight, hidden_weight, *biases = weights[side * each : (side + 1) * each]
        projected = functional.linear(x, input_weight, biases[0] + biases[1] if biases else None)
        gates = 2 * state.shape[-1]
        states = []
        for step in projected.unbind()[:: -1 if side else 1]:
            reset, update = torch.sigmoid(step[:, :gates] + state @ hidden_weight[:gates].T).chunk(2, 1)
            candidate = torch.tanh(step[:, gates:] + (reset * state) @ hidden_weight[gates:].T)
            state = torch.lerp(candidate, state, update)
            states.append(state)
        sequences.append(torch.stack(states[::-1] if side else states))
        last_states.append(state)
    return torch.cat(sequences, 2), torch.stack(last_states)


OPERATORS: dict[str, Callable[..., Any]] = {
    "LSTM": partial(_recurrent, _LSTM),
    "GRU": partial(_recurrent, _GRU),
    "RNN": partial(_recurrent, _PLAIN),
}
