"""Present a model of any framework as a PyTorch model."""

from typing import Any

from neuronscope.runtime.frontends.jax import is_jax_call
from neuronscope.runtime.frontends.pytorch.call import split_example
from neuronscope.runtime.frontends.pytorch.recorder import not_recording
from neuronscope.traces.notes import Note


def as_pytorch(model: Any, example: Any) -> tuple[Any, Any, tuple[Note, ...]]:
    """Return a PyTorch callable for the model, its example inputs, and notes on what was assumed."""
    if not is_jax_call(model, example):
        return model, example, ()
    from neuronscope.runtime.frontends.jax.function import JaxFunction

    with not_recording():
        function = JaxFunction(model, *split_example(example))
    return function, function.example, function.notes
