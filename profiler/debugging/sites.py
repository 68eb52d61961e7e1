"""Describe an operator whose result holds NaN or Inf, while its operands are still there."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace

from neuronscope.profiler.debugging.walk import ROUNDING_OPS, Load, Walk
from neuronscope.runtime.executor.arguments import TORCH_DTYPES, decode_scalar
from neuronscope.runtime.executor.interpreter import arguments_of, call_operator, resolve
from neuronscope.runtime.executor.kernels import run_as_eager, widen
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.executor.tensors import is_finite
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Node, Symbol, View, views_in
from neuronscope.traces.debugging import Operand, Site
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.dtypes import FLOATS
from neuronscope.traces.units import format_value


def describe_tensor(name: str, dtype: str, tensor: torch.Tensor) -> Operand:
    values = tensor.abs() if tensor.is_complex() else widen(tensor) if tensor.is_floating_point() else tensor.double()
    finite = values if is_finite(values) else values[values.isfinite()]
    low, high = map(float, finite.aminmax()) if finite.numel() else (None, None)
    nan_count, inf_count = int(values.isnan().sum()), int(values.isinf().sum())
    return Operand(
        name=name, dtype=dtype, shape=tuple(tensor.shape), low=low, high=high, nan_count=nan_count, inf_count=inf_count
    )


def _faults(operand: Operand) -> str:
    return " and ".join(operand.faults)


def _largest(operand: Operand) -> float:
    return max(abs(operand.low or 0), abs(operand.high or 0))


class Describer:
    def __init__(self, walk: Walk, values: dict[int, torch.Tensor], device: Device) -> None:
        self._walk, self._values, self._device = walk, values, device

    def _limit(self, dtype: str) -> float:
        own = self._device.fp8_e4m3_largest if dtype == "fp8_e4m3" else None
        return own or torch.finfo(TORCH_DTYPES[dtype]).max

    def _operands(self, node: Node) -> Iterator[tuple[View, Operand]]:
        for name, argument in node.arguments.items():
            for view in views_in(argument) if name != "out" else ():
                label = self._walk.graph.buffers[view.buffer].name or name
                yield view, describe_tensor(label, view.dtype, self._walk.load(view))

    def _owner(self, position: int) -> Node:
        """A cast, or a weight that was folded, belongs to the operator that it was made for."""
        nodes = self._walk.nodes
        owner = nodes[position]
        for later in nodes[position + 1 :]:
            if owner.op not in ROUNDING_OPS and not owner.op.startswith("neuronscope.fold"):
                break
            owner = later if any(view.buffer == owner.output.buffer for view in later.operands) else owner
        return owner

    def victim(self, position: int, results: Tensors) -> Site:
        """One that passes on the fault of an earlier one."""
        node, owner = self._walk.nodes[position], self._owner(position)
        view, result = next(pair for pair in zip(node.written, results, strict=True) if not is_finite(pair[1]))
        inputs = tuple(operand for _, operand in self._operands(node))
        output, spoiled = describe_tensor("result", view.dtype, result), [*filter(_faults, inputs)]
        return Site(
            op=owner.op,
            module=owner.module,
            source=owner.source or None,
            position=position,
            inputs=inputs,
            output=output,
            limit=self._limit(view.dtype),
            kind="inherited",
            explanation=f"It turns the {_faults(spoiled[0])} in its operand into {_faults(output)}." if spoiled else "",
        )

    def suspect(self, position: int, results: Tensors, mended: Load) -> Site:
        site, node = self.victim(position, results), self._walk.nodes[position]
        for view, operand in self._operands(node):
            if _faults(operand) and not is_finite(mended(view)):
                return self._bad_operand(site, view, operand)
        if node.op.startswith("neuronscope.fold"):
            folding = (
                f"Folding it into the weights of {site.module or 'the layer before it'} gives {_faults(site.output)}"
            )
            explanation = (
                f"{folding}: its variance is negative, or so small that they pass {site.output.dtype}'s limit."
            )
            kind: Any = "invalid" if site.output.nan_count else "overflow"
            return replace(
                site,
                op="aten.batch_norm",
                module=node.module,
                source=node.source or None,
                kind=kind,
                explanation=explanation,
            )
        scalars = [decode_scalar(value) for value in node.arguments.values() if isinstance(value, Symbol)]
        if not site.output.nan_count and any(isinstance(value, float) and math.isinf(value) for value in scalars):
            return replace(site, kind="mask", explanation="It writes Inf on purpose, as a mask does.")
        past = f"past {site.output.dtype}'s limit of {format_value(site.limit)}"
        if node.op in ROUNDING_OPS:
            reach = f"Its operand {site.inputs[0].name} reaches {format_value(_largest(site.inputs[0]))}"
            return replace(site, kind="overflow", explanation=f"{reach}, and the cast takes that {past}.")
        exact = self._in_fp64(node, mended)
        if exact is None or _faults(exact):
            cause = "It is undefined for some of its operands, as in a division by 0, or the log or root of a negative"
            return replace(site, kind="invalid", explanation=f"{cause}.")
        if _largest(exact) > site.limit:
            reach = f"Its result reaches {format_value(_largest(exact))}, {past}."
        else:
            reach = f"Its result would reach only {format_value(_largest(exact))}, but a step inside it goes {past}."
        return replace(site, kind="overflow", explanation=reach)

    def _in_fp64(self, node: Node, load: Load) -> Operand | None:
        def wide(view: View) -> torch.Tensor:
            return load(view).to(torch.float64, copy=True) if view.dtype in FLOATS else load(view).clone()

        named = arguments_of(node, wide) | ({"dtype": torch.float64} if node.get("dtype") else {})
        with suppress(InputError):  # Not every operator has an FP64 kernel.
            result = call_operator(run_as_eager, resolve(node), node, named)[0]
            return None if result is None else describe_tensor("result", "fp64", result)
        return None

    def _bad_operand(self, site: Site, view: View, operand: Operand) -> Site:
        buffer, tensor = self._walk.graph.buffers[view.buffer], widen(self._walk.load(view))
        what = "input" if buffer.kind in ("input", "cache") else "weight"
        original = self._values.get(view.buffer)
        if original is not None and is_finite(original):
            reach = format_value(_largest(describe_tensor("", "", original)))
            limit = self._limit(view.dtype)
            explanation = (
                f"The weight {operand.name} reaches {reach}, and loading it takes that past {view.dtype}'s limit of "
                f"{format_value(limit)}."
            )
            return replace(site, kind="weight", explanation=explanation, limit=limit)
        is_mask = buffer.kind != "parameter" and not (
            operand.nan_count or site.output.nan_count or tensor.isposinf().any()
        )
        if is_mask and (what == "weight" or "mask" in buffer.name):
            return replace(site, kind="mask", explanation=f"The mask {operand.name} holds -Inf.")
        explanation = f"The {what} {operand.name} holds {_faults(operand)} before any operator has run."
        return replace(site, kind="input" if what == "input" else "weight", explanation=explanation)

    def passed_through(self) -> Site:
        """For a weight or an input that is returned as it is."""
        view = next(view for view in self._walk.graph.outputs if not is_finite(self._walk.load(view)))
        operand = describe_tensor(self._walk.graph.buffers[view.buffer].name, view.dtype, self._walk.load(view))
        site = Site(
            op="(output)",
            module="",
            source=None,
            position=len(self._walk.nodes),
            inputs=(operand,),
            output=operand,
            limit=self._limit(view.dtype),
            kind="inherited",
            explanation="",
        )
        return self._bad_operand(site, view, operand)
