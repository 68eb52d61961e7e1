"""Find the operator that caused a NaN or Inf in the outputs.

An operator is a suspect if its result is not finite even when the faults of earlier operators are taken out of its
operands. A fault travels with the data, and ends where a result is finite again. If several reach the outputs, the
program is run again with all but one mended, until one is found that spoils the outputs alone.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from msgspec.structs import replace

from neuronscope.profiler.debugging.execution import DebugExecution
from neuronscope.profiler.debugging.explanations import Explainer
from neuronscope.runtime.executor.kernels import widen
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.executor.tensors import all_finite, is_finite
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph, View
from neuronscope.traces.debugging import Site

HARMLESS_VALUE = 0.5
"""This stands in for NaN and Inf. Logarithms, roots, quotients and inverse functions are all finite there."""
MAX_REPLAYS = 8


class Faults(NamedTuple):
    """The fields of `Debugging` that tell of NaN and Inf."""

    first_inf: Site | None
    first_nan: Site | None
    cause: Site | None = None
    symptom: Site | None = None
    is_first_inf_harmless: bool = True


def find_faults(graph: Graph, values: dict[int, torch.Tensor], inputs: Tensors, device: Device) -> Faults:
    """Execute a program, and return its first NaN and Inf, and the cause of any that reach its outputs."""
    execution = DebugExecution(graph, values, inputs)
    explainer = Explainer(execution, values, device)
    search = _Search(execution, explainer)
    outputs = execution.run(search.results_at)
    first_nan = min(search.first_nans.values(), key=lambda site: site.position, default=None)
    faults = Faults(first_inf=search.first_inf, first_nan=first_nan)
    if all_finite(outputs):
        return faults

    suspects = search.suspects_in_outputs()
    if not suspects:
        return faults._replace(cause=explainer.passed_through())
    culprit = _culprit_among(suspects, graph, values, inputs)
    cause = search.suspects[culprit]
    symptom = search.first_nans.get(culprit)
    # The -Inf values in a mask are intentional, so the operator that fails on them is at fault.
    if cause.kind == "mask" and symptom and symptom != cause:
        place = cause.source or cause.module or cause.op
        remedy = f"The -Inf is a mask from {place}. Check that it hides no whole row, and is not multiplied by 0."
        cause = symptom = replace(symptom, kind="invalid", explanation=f"{symptom.explanation} {remedy}")
    return faults._replace(cause=cause, symptom=symptom, is_first_inf_harmless=culprit not in search.first_inf_suspects)


def _mended(tensor: torch.Tensor) -> torch.Tensor:
    if is_finite(tensor):
        return tensor
    return widen(tensor).nan_to_num(nan=HARMLESS_VALUE, posinf=HARMLESS_VALUE, neginf=HARMLESS_VALUE).to(tensor.dtype)


class _Tracker:
    """Follows faults through the buffers of one execution. A suspect is named by its position."""

    def __init__(self, execution: DebugExecution) -> None:
        self._execution = execution
        self._suspects_by_buffer: dict[int, set[int]] = {}
        """For each buffer that holds NaN or Inf, these are the operators whose faults may have led to it."""

    def suspects_in(self, views: Iterable[View]) -> set[int]:
        """Return the suspects whose faults may be in any of the views."""
        suspects: set[int] = set()
        for view in views:
            if view.buffer in self._suspects_by_buffer and not is_finite(self._execution.load(view)):
                suspects |= self._suspects_by_buffer[view.buffer]
        return suspects

    def mended_operand(self, view: View) -> torch.Tensor:
        """Load an operand without the faults of earlier operators. A bad weight or input stays as it is."""
        tensor = self._execution.load(view)
        return _mended(tensor) if view.buffer in self._suspects_by_buffer else tensor

    def without_earlier_faults(self, position: int, results: Tensors) -> tuple[set[int], Tensors]:
        """Return the suspects whose faults reach an operator, and the results that it would give without those."""
        earlier = self.suspects_in(self._execution.nodes[position].operands)
        if earlier:
            results = self._execution.attempt(position, self.mended_operand)
        return earlier, results

    def blame(self, position: int, results: Tensors, suspects: set[int]) -> None:
        """Note that any NaN or Inf in an operator's results comes from `suspects`."""
        for view, tensor in zip(self._execution.nodes[position].written, results, strict=True):
            if is_finite(tensor):
                continue
            blamed = set(suspects)
            if view.elements != self._execution.graph.buffers[view.buffer].elements:
                # The rest of the buffer keeps the faults that it had.
                blamed |= self._suspects_by_buffer.get(view.buffer, set())
            self._suspects_by_buffer[view.buffer] = blamed


class _Search:
    """Collects the suspects of one execution, and the places where NaN and Inf first appear."""

    def __init__(self, execution: DebugExecution, explainer: Explainer) -> None:
        self._execution = execution
        self._explainer = explainer
        self._tracker = _Tracker(execution)
        self.suspects: dict[int, Site] = {}
        self.first_nans: dict[int, Site] = {}
        """For each suspect, this is the first NaN that follows from it."""
        self.first_inf: Site | None = None
        self.first_inf_suspects: set[int] = set()

    def results_at(self, position: int) -> Tensors:
        results = self._execution.attempt(position)
        if not all_finite(results):
            suspects, own_results = self._tracker.without_earlier_faults(position, results)
            if not all_finite(own_results):
                self.suspects[position] = self._explainer.suspect(position, results, self._tracker.mended_operand)
                suspects.add(position)
            self._note_firsts(position, results, suspects)
            self._tracker.blame(position, results, suspects)
        return results

    def suspects_in_outputs(self) -> list[int]:
        """Return the suspects whose faults reach the outputs, earliest first, but with masks after all others."""
        suspects = self._tracker.suspects_in(self._execution.graph.outputs)
        return sorted(suspects, key=lambda position: (self.suspects[position].kind == "mask", position))

    def _note_firsts(self, position: int, results: Tensors, suspects: set[int]) -> None:
        without_nan = suspects.difference(self.first_nans)
        if without_nan and any(widen(result).isnan().any() for result in results):
            self.first_nans |= dict.fromkeys(without_nan, self._site(position, results))
        if self.first_inf is None and any(widen(result).isinf().any() for result in results):
            self.first_inf = self._site(position, results)
            self.first_inf_suspects = suspects

    def _site(self, position: int, results: Tensors) -> Site:
        return self.suspects.get(position) or self._explainer.victim(position, results)


def _culprit_among(suspects: list[int], graph: Graph, values: dict[int, torch.Tensor], inputs: Tensors) -> int:
    """Return the first suspect that spoils the outputs alone, or simply the first if none does."""
    if len(suspects) > 1:
        for suspect in suspects[:MAX_REPLAYS]:
            others = set(suspects) - {suspect}
            if not all_finite(_outputs_with_mended(DebugExecution(graph, values, inputs), others)):
                return suspect
    return suspects[0]


def _outputs_with_mended(execution: DebugExecution, suspects: Collection[int]) -> Tensors:
    """Execute the program with the faults of `suspects` mended. Faults that only pass through them are kept."""
    tracker = _Tracker(execution)

    def results_at(position: int) -> Tensors:
        results = execution.attempt(position)
        if position in suspects:
            _, own_results = tracker.without_earlier_faults(position, results)
            results = [
                torch.where(widen(own).isfinite(), result, _mended(result))
                for result, own in zip(results, own_results, strict=True)
            ]
        tracker.blame(position, results, {position})
        return results

    return execution.run(results_at)
