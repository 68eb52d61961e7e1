"""Execute a compiled program on its example, and compare its outputs with eager PyTorch's."""

from typing import NamedTuple

import torch

from neuronscope.profiler.recording.compiled_model import CompiledPath
from neuronscope.profiler.running.output_error import output_error
from neuronscope.runtime.compiler.sampling import logits_position
from neuronscope.runtime.executor.tensors import all_finite
from neuronscope.runtime.frontends.pytorch.call import Captured
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.debugging import OutputError
from neuronscope.traces.errors import GuardError
from neuronscope.traces.notes import Note


class CheckedCall(NamedTuple):
    outputs: list[torch.Tensor]
    error: OutputError | None
    note: Note


def check_call(path: CompiledPath, captured: Captured) -> CheckedCall:
    outputs: list[torch.Tensor] = []
    error = None
    try:
        outputs = path.run([tensor.clone() for tensor in captured.example])
        eager_outputs = captured.eager_outputs
        if eager_outputs and path.chooses_tokens:
            note = _describe_tokens(path, outputs, eager_outputs)
        else:
            if eager_outputs:
                error = output_error(path.graph, outputs, eager_outputs)
            note = _describe_outputs(path.program.graph, outputs, error)
    except GuardError as failure:
        if captured.eager_outputs is None:
            raise GuardError(f"{failure} Compile the model again with inputs like these.") from None
        cause = (
            "Each microbatch has its own." if path.graph.microbatches > 1 else "Rounding or randomness has changed it."
        )
        note = Note(f"The outputs were not checked. {failure} {cause}")
    return CheckedCall(outputs, error, note)


def _describe_tokens(path: CompiledPath, outputs: list[torch.Tensor], eager_outputs: list[torch.Tensor]) -> Note:
    """Ids have no relative error, so they are counted."""
    position = logits_position(path.graph)
    is_same = outputs[position] == path.with_tokens_chosen(eager_outputs)[position]
    return Note(f"Executed: the chosen token is eager PyTorch's in {int(is_same.sum()):,} of {is_same.numel():,}.")


def _describe_outputs(graph: Graph, outputs: list[torch.Tensor], error: OutputError | None) -> Note:
    if not any(tensor.numel() for tensor in outputs):
        if any("output" in node.traits and node.result is not None for node in graph.nodes):
            return Note("Executed: the model returns no tensor, but the values that it reads equal eager PyTorch's.")
        return Note("Executed, but the model returns no tensor, so there was nothing to compare.")
    if not graph.nodes and not graph.prelude:
        return Note("The program is empty, so there was nothing to compare.")
    if not all_finite(outputs):
        return Note.warning("the outputs hold NaN or Inf. `neuron-profile debug` finds the operator that caused it.")
    if error is None or error.relative_error is None:
        return Note("Executed with real weights.")
    if error.relative_error == 0:
        return Note("Executed: the outputs equal eager PyTorch's.")
    return Note(f"Executed: the outputs differ from eager PyTorch's by a relative {error.relative_error:.1e}.")
