"""Explain why an operator's result holds NaN or Inf, while its operands are still in memory."""

import math
from collections.abc import Iterator

import torch
from msgspec.structs import replace

from neuronscope.profiler.debugging.execution import DebugExecution, is_rounding
from neuronscope.runtime.executor.arguments import TORCH_DTYPES, decode_scalar
from neuronscope.runtime.executor.calls import Load, arguments_of, call_operator, function_for
from neuronscope.runtime.executor.kernels import widen
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.executor.tensors import is_finite
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Node, Symbol, View, views_in
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.debugging import Operand, Site
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.dtypes import FLOATS
from neuronscope.traces.units import format_value


def describe_tensor(name: str, dtype: str, tensor: torch.Tensor) -> Operand:
    """Return the range of a tensor's finite values, and its counts of NaN and Inf."""
    if tensor.is_complex():
        values = tensor.abs()
    elif tensor.is_floating_point():
        values = widen(tensor)
    else:
        values = tensor.double()
    finite = values if is_finite(values) else values[values.isfinite()]
    low = high = None
    if finite.numel():
        low, high = map(float, finite.aminmax())
    return Operand(
        name=name,
        dtype=dtype,
        shape=tuple(tensor.shape),
        low=low,
        high=high,
        nan_count=int(values.isnan().sum()),
        inf_count=int(values.isinf().sum()),
    )


class Explainer:
    """Makes the `Site` of an operator that the execution has reached, but whose results it has not yet stored."""

    def __init__(self, execution: DebugExecution, values: dict[int, torch.Tensor], device: Device) -> None:
        self._execution = execution
        self._buffers = execution.graph.buffers
        self._values = values
        self._device = device

    def victim(self, position: int, results: Tensors) -> Site:
        """Describe an operator that only passes on the fault of an earlier one."""
        node = self._execution.nodes[position]
        owner = self._owner(position)
        written = zip(node.written, results, strict=True)
        view, result = next((view, result) for view, result in written if not is_finite(result))
        output = describe_tensor("result", view.dtype, result)
        inputs = tuple(operand for _, operand in self._operands(node))
        spoiled = [operand for operand in inputs if operand.faults]
        explanation = f"It turns the {_faults(spoiled[0])} in its operand into {_faults(output)}." if spoiled else ""
        return Site(
            op=owner.op,
            module=owner.module,
            source=owner.source or None,
            position=position,
            inputs=inputs,
            output=output,
            limit=self._limit(view.dtype),
            kind="inherited",
            explanation=explanation,
        )

    def suspect(self, position: int, results: Tensors, load_mended: Load) -> Site:
        """Describe an operator that fails even on the operands of `load_mended`, which lack earlier faults."""
        node = self._execution.nodes[position]
        site = self.victim(position, results)
        for view, operand in self._operands(node):
            if operand.faults and not is_finite(load_mended(view)):
                return self._bad_operand(site, view, operand)
        if _is_folding(node):
            return _bad_folding(site, node)
        if not site.output.nan_count and _has_infinite_argument(node):
            return replace(site, kind="mask", explanation="It writes Inf on purpose, as a mask does.")
        return _bad_arithmetic(site, node, load_mended)

    def passed_through(self) -> Site:
        """Describe a bad weight or input that the program returns as it is."""
        execution = self._execution
        view = next(view for view in execution.graph.outputs if not is_finite(execution.load(view)))
        operand = describe_tensor(self._buffers[view.buffer].name, view.dtype, execution.load(view))
        site = Site(
            op="(output)",
            module="",
            source=None,
            position=len(execution.nodes),
            inputs=(operand,),
            output=operand,
            limit=self._limit(view.dtype),
            kind="inherited",
            explanation="",
        )
        return self._bad_operand(site, view, operand)

    def _limit(self, dtype: str) -> float:
        """Return the largest value of a type on this device."""
        if dtype == "fp8_e4m3" and self._device.fp8_e4m3_largest:
            return self._device.fp8_e4m3_largest
        return torch.finfo(TORCH_DTYPES[dtype]).max

    def _operands(self, node: Node) -> Iterator[tuple[View, Operand]]:
        for name, argument in node.arguments.items():
            if name == "out":
                continue
            for view in views_in(argument):
                label = self._buffers[view.buffer].name or name
                yield view, describe_tensor(label, view.dtype, self._execution.load(view))

    def _owner(self, position: int) -> Node:
        """A cast, or a weight that was folded, belongs to the operator that it was made for."""
        nodes = self._execution.nodes
        owner = nodes[position]
        for later in nodes[position + 1 :]:
            if not is_rounding(owner) and not _is_folding(owner):
                break
            if any(view.buffer == owner.output.buffer for view in later.operands):
                owner = later
        return owner

    def _bad_operand(self, site: Site, view: View, operand: Operand) -> Site:
        """Blame a weight or an input that held NaN or Inf from the start."""
        original = self._values.get(view.buffer)
        if original is not None and is_finite(original):
            reach = format_value(_largest(describe_tensor("", "", original)))
            limit = self._limit(view.dtype)
            explanation = (
                f"The weight {operand.name} reaches {reach}, and loading it takes that past {view.dtype}'s limit of "
                f"{format_value(limit)}."
            )
            return replace(site, kind="weight", explanation=explanation, limit=limit)

        buffer = self._buffers[view.buffer]
        is_input = buffer.kind in ("input", "cache")
        may_be_mask = "mask" in buffer.name if is_input else buffer.kind != "parameter"
        has_nan = operand.nan_count or site.output.nan_count
        if may_be_mask and not has_nan and not widen(self._execution.load(view)).isposinf().any():
            return replace(site, kind="mask", explanation=f"The mask {operand.name} holds -Inf.")
        kind = "input" if is_input else "weight"
        explanation = f"The {kind} {operand.name} holds {_faults(operand)} before any operator has run."
        return replace(site, kind=kind, explanation=explanation)


def _faults(operand: Operand) -> str:
    return " and ".join(operand.faults)


def _largest(operand: Operand) -> float:
    return max(abs(operand.low or 0), abs(operand.high or 0))


def _is_folding(node: Node) -> bool:
    return operator_of(node).family == "norm folding"


def _has_infinite_argument(node: Node) -> bool:
    scalars = [decode_scalar(value) for value in node.arguments.values() if isinstance(value, Symbol)]
    return any(isinstance(value, float) and math.isinf(value) for value in scalars)


def _bad_folding(site: Site, node: Node) -> Site:
    """Blame a batch norm that cannot be folded into the layer before it."""
    layer = site.module or "the layer before it"
    explanation = (
        f"Folding it into the weights of {layer} gives {_faults(site.output)}: its variance is negative, or so small "
        f"that they pass {site.output.dtype}'s limit."
    )
    return replace(
        site,
        op="aten.batch_norm",
        module=node.module,
        source=node.source or None,
        kind="invalid" if site.output.nan_count else "overflow",
        explanation=explanation,
    )


def _bad_arithmetic(site: Site, node: Node, load: Load) -> Site:
    """Tell an overflow from an undefined result, by whether the operator also fails in FP64."""
    past_limit = f"past {site.output.dtype}'s limit of {format_value(site.limit)}"
    if is_rounding(node):
        operand = site.inputs[0]
        reach = format_value(_largest(operand))
        explanation = f"Its operand {operand.name} reaches {reach}, and the cast takes that {past_limit}."
        return replace(site, kind="overflow", explanation=explanation)

    exact = _result_in_fp64(node, load)
    if exact is None or exact.faults:
        explanation = (
            "It is undefined for some of its operands, as in a division by 0, or the log or root of a negative."
        )
        return replace(site, kind="invalid", explanation=explanation)
    reach = format_value(_largest(exact))
    if _largest(exact) > site.limit:
        explanation = f"Its result reaches {reach}, {past_limit}."
    else:
        explanation = f"Its result would reach only {reach}, but a step inside it goes {past_limit}."
    return replace(site, kind="overflow", explanation=explanation)


def _result_in_fp64(node: Node, load: Load) -> Operand | None:
    def load_wide_copy(view: View) -> torch.Tensor:
        return load(view).to(torch.float64, copy=True) if view.dtype in FLOATS else load(view).clone()

    arguments = arguments_of(node, load_wide_copy)
    if node.get("dtype"):
        arguments["dtype"] = torch.float64
    try:
        result = call_operator(function_for(node), node, arguments)[0]
    except InputError:  # Not every operator has an FP64 kernel.
        return None
    return None if result is None else describe_tensor("result", "fp64", result)
