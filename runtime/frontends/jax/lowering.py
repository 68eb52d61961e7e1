"""Run a jaxpr's equations with PyTorch, telling the recording each one's scope and source line.

Calls are inlined, loops are unrolled, and only the branch that is taken is run.
"""

import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from neuronscope.runtime.fences.jax import (
    Call,
    Cond,
    Scan,
    While,
    calling_line,
    control_flow_of,
    is_library_function,
    is_literal,
    is_sampler,
    jaxpr_and_constants,
    random_body_of,
    scope_names,
)
from neuronscope.runtime.frontends.jax.arrays import is_key, to_torch, torch_dtype
from neuronscope.runtime.frontends.jax.bits import BLIND_TO_SIGN, SIGNED, reinterpret, unsigned_value
from neuronscope.runtime.frontends.jax.modules import Scope, modules_by_weights
from neuronscope.runtime.frontends.jax.primitives import PRIMITIVES
from neuronscope.runtime.frontends.pytorch.locations import short_path
from neuronscope.runtime.frontends.pytorch.recorder import current_recording
from neuronscope.traces.errors import CaptureError

MAX_UNROLLED_STEPS = 100_000
_THIS_FOLDER = f"{Path(__file__).parent}{os.sep}"

Tensors = list[torch.Tensor]


class Weight(NamedTuple):
    tensor: torch.Tensor
    holder: Scope | None
    """The equations that read the weight belong to this module. It is None where the function's scopes name them."""


def _find_source(equation: Any) -> str:
    """Return the user's line for an equation. There is none if one of JAX's own functions was traced directly."""
    found = calling_line(equation)
    if found is None:
        return ""
    filename, line = found
    return "" if filename.startswith(_THIS_FOLDER) else f"{short_path(filename)}:{line}"


def _held_dtype(jax_dtype: Any) -> torch.dtype:
    """Return the type of the tensors that hold one of JAX's types while a jaxpr runs."""
    dtype = torch_dtype(jax_dtype)
    return SIGNED.get(dtype, dtype)


def _as_held(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(SIGNED[tensor.dtype]) if tensor.dtype in SIGNED else tensor


def _is_unsigned(atom: Any) -> bool:
    return torch_dtype(atom.aval.dtype) in SIGNED


class Lowering:
    """One run of a jaxpr, in which float32 is computed as `float_type`."""

    def __init__(self, float_type: torch.dtype, closed_over: dict[int, Weight], arguments: list[Weight]) -> None:
        """`closed_over` has the weight for the `id` of each constant array. `arguments` are the other weights."""
        self._float_type = float_type
        self._closed_over = closed_over
        weights = [*closed_over.values(), *arguments]
        self._holders = {id(weight.tensor): weight.holder for weight in weights if weight.holder}
        self._from_weights = WeakValueDictionary({id(weight.tensor): weight.tensor for weight in weights})
        """These tensors, by their `id`, are weights or follow from weights alone."""
        self._sources: dict[int, str] = {}
        """Source lines are cached by the `id` of their equation, since a loop runs each equation many times."""
        self._unrolled_steps = 0

    def run_function(self, body: Any, arguments: Tensors) -> Tensors:
        """Run the outermost jaxpr, whose tensors have JAX's own unsigned types."""
        jaxpr, _ = jaxpr_and_constants(body)
        outputs = self._call(body, [_as_held(argument) for argument in arguments], (), "")
        return [
            reinterpret(output, torch_dtype(atom.aval.dtype)) if _is_unsigned(atom) else output
            for output, atom in zip(outputs, jaxpr.outvars, strict=True)
        ]

    def _run(
        self, jaxpr: Any, constants: Tensors, arguments: Tensors, scope: Scope, fixed_source: str | None
    ) -> Tensors:
        """Return the jaxpr's outputs. With `fixed_source`, every equation gets that line in place of its own."""
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(atom: Any) -> torch.Tensor:
            return self._constant(atom.val, atom.aval.dtype) if is_literal(atom) else values[atom]

        for equation, inner_scope in zip(jaxpr.eqns, self._scopes(jaxpr, values, scope), strict=True):
            source = fixed_source or self._source_of(equation)
            recording = current_recording()
            if recording is not None:
                recording.locations.fixed = (".".join(inner_scope), source)
            operands = [read(atom) for atom in equation.invars]
            results = self._run_equation(equation, operands, inner_scope, source)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _scopes(self, jaxpr: Any, values: dict[Any, torch.Tensor], outer: Scope) -> list[Scope]:
        """Return the module of each equation."""
        if not self._holders:
            names = [scope_names(equation) for equation in jaxpr.eqns]
            return [(*outer, *(part for name in own for part in name.split("/"))) for own in names]
        holders = {
            variable: self._holders[id(value)] for variable, value in values.items() if id(value) in self._holders
        }
        return modules_by_weights(jaxpr, holders, outer) if holders else [outer] * len(jaxpr.eqns)

    def _source_of(self, equation: Any) -> str:
        if id(equation) not in self._sources:
            self._sources[id(equation)] = _find_source(equation)
        return self._sources[id(equation)]

    def _dtype(self, jax_dtype: Any) -> torch.dtype:
        return self._float_type if jax_dtype == np.float32 else _held_dtype(jax_dtype)

    def _constant(self, value: Any, jax_dtype: Any) -> torch.Tensor:
        if id(value) in self._closed_over:
            return _as_held(self._closed_over[id(value)].tensor)
        dtype = self._dtype(jax_dtype)
        if is_key(jax_dtype):
            return to_torch(value)
        values = np.asarray(value)
        if torch_dtype(jax_dtype) in SIGNED:
            values = values.astype(jax_dtype).view(f"i{dtype.itemsize}")
        if values.ndim:
            return torch.tensor(values.tolist(), dtype=dtype).reshape(values.shape)
        number = values.item()
        if dtype.is_floating_point and math.isfinite(number):  # A mask's lowest value stays finite in a narrower type.
            number = math.copysign(min(abs(number), torch.finfo(dtype).max), number)
        return torch.full((), number, dtype=dtype)

    def _run_equation(self, equation: Any, operands: Tensors, scope: Scope, source: str) -> Tensors:
        match control_flow_of(equation):
            case None:
                if (body := random_body_of(equation)) is not None:
                    return self._call(body, operands, scope, source, is_jaxs_own=True)
                return self._run_primitive(equation, operands, source)
            case Call(body) if self._float_type != torch.float32 and is_sampler(body):
                return self._sample_in_fp32(equation, body, operands, scope, source)
            case Call(body):
                return self._call(body, operands, scope, source)
            case Cond(branches):
                chosen = int(operands[0])  # Reading the choice makes it a guard, as in PyTorch.
                return self._call(branches[chosen], operands[1:], scope, source)
            case While() as loop:
                return self._run_while(loop, operands, scope, source)
            case Scan() as scan:
                return self._run_scan(scan, operands, scope, source)

    def _run_primitive(self, equation: Any, operands: Tensors, source: str) -> Tensors:
        name = equation.primitive.name
        if name not in PRIMITIVES:
            raise _unsupported(name, source)
        dtypes = [self._dtype(variable.aval.dtype) for variable in equation.outvars]
        params = SimpleNamespace(**equation.params, result_dtype=dtypes[0] if dtypes else None)
        if name == "bitcast_convert_type":
            params.declared_dtypes = [_held_dtype(atom.aval.dtype) for atom in (*equation.invars, *equation.outvars)]
        are_weights = [id(operand) in self._from_weights for operand in operands]
        params.has_weight_on_left = are_weights == [True, False]
        is_from_weights = all(
            is_weight or not item.dim() for is_weight, item in zip(are_weights, operands, strict=True)
        )
        try:
            if name not in BLIND_TO_SIGN:
                operands = [
                    unsigned_value(operand) if _is_unsigned(atom) else operand
                    for operand, atom in zip(operands, equation.invars, strict=True)
                ]
            returned = PRIMITIVES[name](params, *operands)
        except NotImplementedError as error:
            raise _unsupported(name, source, str(error)) from None
        results = returned if isinstance(returned, list | tuple) else [returned]
        # A float beyond the signed type's range would not wrap around, as an integer does.
        results = [
            result.long() if result.is_floating_point() and _is_unsigned(variable) else result
            for result, variable in zip(results, equation.outvars, strict=True)
        ]
        results = [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]
        if is_from_weights and any(are_weights):
            self._from_weights.update({id(result): result for result in results})
        return results

    def _sample_in_fp32(self, equation: Any, body: Any, operands: Tensors, scope: Scope, source: str) -> Tensors:
        """Draw as JAX does, and cast afterwards. In 16 bits a uniform number can round to 1, whose normal is Inf."""
        arguments = [
            operand.to(_held_dtype(atom.aval.dtype)) for operand, atom in zip(operands, equation.invars, strict=True)
        ]
        narrow_type, self._float_type = self._float_type, torch.float32
        results = self._call(body, arguments, scope, source)
        self._float_type = narrow_type
        return [
            result.to(self._dtype(variable.aval.dtype))
            for result, variable in zip(results, equation.outvars, strict=True)
        ]

    def _call(self, body: Any, arguments: Tensors, scope: Scope, source: str, *, is_jaxs_own: bool = False) -> Tensors:
        jaxpr, values = jaxpr_and_constants(body)
        constants = [
            self._constant(value, variable.aval.dtype) for value, variable in zip(values, jaxpr.constvars, strict=True)
        ]
        # JAX traces each of its own functions once for all calls, so the lines inside one belong to the first call.
        fixed_source = source if is_jaxs_own or is_library_function(jaxpr) else None
        return self._run(jaxpr, constants, arguments, scope, fixed_source)

    def _run_while(self, loop: While, operands: Tensors, scope: Scope, source: str) -> Tensors:
        carried_start = loop.condition_constant_count + loop.body_constant_count
        condition_constants = operands[: loop.condition_constant_count]
        body_constants = operands[loop.condition_constant_count : carried_start]
        carried = operands[carried_start:]
        while bool(self._call(loop.condition, condition_constants + carried, scope, source)[0]):
            self._count_step(source)
            carried = self._call(loop.body, body_constants + carried, scope, source)
        return carried

    def _run_scan(self, scan: Scan, operands: Tensors, scope: Scope, source: str) -> Tensors:
        """Unroll a scan. Each step gets its number as a scope, like a layer in a list."""
        scanned_start = scan.constant_count + scan.carried_count
        constants = operands[: scan.constant_count]
        carried = operands[scan.constant_count : scanned_start]
        scanned = operands[scanned_start:]
        outer_scope = scope or ("scan",)
        steps = range(scan.length)
        outputs_of_step = {}
        for step in reversed(steps) if scan.is_reversed else steps:
            self._count_step(source)
            rows = [array[step] for array in scanned]
            for row, array in zip(rows, scanned, strict=True):
                if id(array) in self._from_weights:
                    self._from_weights[id(row)] = row
            results = self._call(scan.body, constants + carried + rows, (*outer_scope, str(step)), source)
            carried = results[: scan.carried_count]
            outputs_of_step[step] = results[scan.carried_count :]
        in_order = [outputs_of_step[step] for step in steps]
        stacked = [torch.stack(output_rows) for output_rows in zip(*in_order, strict=True)]
        return carried + stacked

    def _count_step(self, source: str) -> None:
        self._unrolled_steps += 1
        if self._unrolled_steps > MAX_UNROLLED_STEPS:
            raise CaptureError(
                f"Loops are unrolled, and the one at {source} passes {MAX_UNROLLED_STEPS:,} steps. Shorten it."
            )


def _unsupported(primitive: str, source: str, case: str = "") -> CaptureError:
    """Return the error for a primitive that is not supported at all, or not in a case such as "with dilation"."""
    verdict = f"is not supported {case}".rstrip()
    return CaptureError(
        f"JAX's primitive '{primitive}' at {source or 'an unknown line'} {verdict}. "
        "Write it with others, or compute it outside the function."
    )
