"""Find the operator that caused a NaN or Inf in the outputs.

An operator is a suspect if its result is not finite even when the faults of earlier operators are taken out of its
operands. A fault travels with the data, and ends where a result is finite again. If several reach the outputs, the
program is run again with all but one mended, until one is found that spoils the outputs alone.
"""

from collections.abc import Collection, Iterable
from itertools import chain
from typing import NamedTuple

import torch
from msgspec.structs import replace

from neuronscope.profiler.debugging.sites import Describer
from neuronscope.profiler.debugging.walk import Walk
from neuronscope.runtime.executor.kernels import widen
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.executor.tensors import is_finite
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph, View
from neuronscope.traces.debugging import Site

HARMLESS_VALUE = 0.5
"""Stands in for NaN and Inf. Logarithms, roots, quotients and inverse functions are all finite there."""
MAX_REPLAYS = 8


class Faults(NamedTuple):
    cause: Site | None
    symptom: Site | None
    first_inf: Site | None
    first_nan: Site | None
    is_first_inf_harmless: bool


def _mended(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_finite(tensor) else widen(tensor).nan_to_num(*[HARMLESS_VALUE] * 3).to(tensor.dtype)


class _Tracer:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.suspects_in: dict[int, frozenset[int]] = {}
        """For each buffer that holds NaN or Inf, the operators whose faults may have led to it."""

    def inherited(self, views: Iterable[View]) -> frozenset[int]:
        spoiled = (view for view in views if view.buffer in self.suspects_in and not is_finite(self.walk.load(view)))
        return frozenset(chain.from_iterable(self.suspects_in[view.buffer] for view in spoiled))

    def mended_operand(self, view: View) -> torch.Tensor:
        tensor = self.walk.load(view)
        return _mended(tensor) if view.buffer in self.suspects_in else tensor

    def own_results(self, position: int, results: Tensors) -> tuple[frozenset[int], Tensors]:
        """The faults that reach the operator, and what it would give without them."""
        earlier = self.inherited(self.walk.nodes[position].operands)
        return earlier, self.walk.attempt(position, self.mended_operand) if earlier else results

    def commit(self, position: int, results: Tensors, suspects: frozenset[int]) -> None:
        for view, tensor in zip(self.walk.nodes[position].written, results, strict=True):
            if not is_finite(tensor):
                is_whole = view.elements == self.walk.graph.buffers[view.buffer].elements
                self.suspects_in[view.buffer] = suspects.union(
                    () if is_whole else self.suspects_in.get(view.buffer, ())
                )
        self.walk.commit(position, results)


def _spoils_alone(walk: Walk, suspect: int, others: Collection[int]) -> bool:
    tracer = _Tracer(walk)
    for position in range(len(walk.nodes)):
        results = walk.attempt(position)
        if position in others and position != suspect:
            pairs = zip(results, tracer.own_results(position, results)[1], strict=True)
            results = [torch.where(widen(own).isfinite(), result, _mended(result)) for result, own in pairs]
        tracer.commit(position, results, frozenset([position]))
    return not all(map(is_finite, walk.outputs()))


def find_faults(graph: Graph, values: dict[int, torch.Tensor], inputs: Tensors, device: Device) -> Faults:
    tracer = _Tracer(Walk(graph, values, inputs))
    describer = Describer(tracer.walk, values, device)
    suspects: dict[int, Site] = {}
    first_nans: dict[int, Site] = {}  # By suspect.
    first_inf, inf_suspects = None, frozenset[int]()
    for position in range(len(tracer.walk.nodes)):
        results, reached = tracer.walk.attempt(position), frozenset[int]()
        if not all(map(is_finite, results)):
            reached, own = tracer.own_results(position, results)
            if not all(map(is_finite, own)):
                suspects[position] = describer.suspect(position, results, tracer.mended_operand)
                reached |= {position}
            site = suspects.get(position)
            if not reached <= first_nans.keys() and any(widen(item).isnan().any() for item in results):
                site = site or describer.victim(position, results)
                first_nans = dict.fromkeys(reached, site) | first_nans
            if first_inf is None and any(widen(item).isinf().any() for item in results):
                first_inf, inf_suspects = site or describer.victim(position, results), reached
        tracer.commit(position, results, reached)
    first_nan = min(first_nans.values(), key=lambda site: site.position, default=None)
    outputs = tracer.walk.outputs()
    if all(map(is_finite, outputs)):
        return Faults(None, None, first_inf, first_nan, True)
    arrived = sorted(
        tracer.inherited(graph.outputs), key=lambda position: (suspects[position].kind == "mask", position)
    )
    if not arrived:
        return Faults(describer.passed_through(), None, first_inf, first_nan, True)
    tried = arrived[:MAX_REPLAYS] if len(arrived) > 1 else []
    culprit = next((at for at in tried if _spoils_alone(Walk(graph, values, inputs), at, arrived)), arrived[0])
    cause, symptom = suspects[culprit], first_nans.get(culprit)
    if cause.kind == "mask" and symptom and symptom != cause:  # A mask is meant; what fails on it is at fault.
        place = cause.source or cause.module or cause.op
        remedy = f"The -Inf is a mask from {place}. Check that it hides no whole row, and is not multiplied by 0."
        cause = symptom = replace(symptom, kind="invalid", explanation=f"{symptom.explanation} {remedy}")
    return Faults(cause, symptom, first_inf, first_nan, culprit not in inf_suspects)
