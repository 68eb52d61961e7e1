"""Run a jaxpr's equations with PyTorch, telling the recording each one's scope and source line.

Calls are inlined, loops are unrolled, and only the branch that is taken is run.
"""

import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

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
    jaxpr_and_constants,
    scope_names,
)
from neuronscope.runtime.frontends.jax.primitives import PRIMITIVES
from neuronscope.runtime.frontends.pytorch.locations import short_path
from neuronscope.runtime.frontends.pytorch.recorder import current_recording
from neuronscope.traces.errors import CaptureError

MAX_UNROLLED_STEPS = 100_000
_THIS_FOLDER = f"{Path(__file__).parent}{os.sep}"

Tensors = list[torch.Tensor]
Scope = tuple[str, ...]
"""The names of the scopes around an equation become the parts of its module path."""


def torch_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, str(dtype), None)
    if not isinstance(found, torch.dtype):
        raise CaptureError(f"JAX's type {dtype} is not supported. Use a plain floating-point or integer type.")
    return found


def _find_source(equation: Any) -> str:
    """Return the user's line for an equation. There is none if one of JAX's own functions was traced directly."""
    found = calling_line(equation)
    if found is None:
        return ""
    filename, line = found
    return "" if filename.startswith(_THIS_FOLDER) else f"{short_path(filename)}:{line}"


class Lowering:
    """One run of a jaxpr, in which float32 is computed as `float_type`."""

    def __init__(self, float_type: torch.dtype) -> None:
        self._float_type = float_type
        self._sources: dict[int, str] = {}
        """Source lines are cached by the `id` of their equation, since a loop runs each equation many times."""
        self._unrolled_steps = 0

    def run(
        self, jaxpr: Any, constants: Tensors, arguments: Tensors, scope: Scope = (), fixed_source: str | None = None
    ) -> Tensors:
        """Return the jaxpr's outputs. With `fixed_source`, every equation gets that line in place of its own."""
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(atom: Any) -> torch.Tensor:
            return self._constant(atom.val, atom.aval.dtype) if is_literal(atom) else values[atom]

        for equation in jaxpr.eqns:
            inner_scope = scope
            for name in scope_names(equation):
                inner_scope += tuple(name.split("/"))
            source = fixed_source or self._source_of(equation)
            recording = current_recording()
            if recording is not None:
                recording.locations.fixed = (".".join(inner_scope), source)
            operands = [read(atom) for atom in equation.invars]
            results = self._run_equation(equation, operands, inner_scope, source)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _source_of(self, equation: Any) -> str:
        if id(equation) not in self._sources:
            self._sources[id(equation)] = _find_source(equation)
        return self._sources[id(equation)]

    def _dtype(self, jax_dtype: Any) -> torch.dtype:
        return self._float_type if jax_dtype == np.float32 else torch_dtype(jax_dtype)

    def _constant(self, value: Any, jax_dtype: Any) -> torch.Tensor:
        values = np.asarray(value)
        dtype = self._dtype(jax_dtype)
        if values.ndim:
            return torch.tensor(values.tolist(), dtype=dtype).reshape(values.shape)
        number = values.item()
        if dtype.is_floating_point and math.isfinite(number):  # A mask's lowest value stays finite in a narrower type.
            number = math.copysign(min(abs(number), torch.finfo(dtype).max), number)
        return torch.full((), number, dtype=dtype)

    def _run_equation(self, equation: Any, operands: Tensors, scope: Scope, source: str) -> Tensors:
        match control_flow_of(equation):
            case None:
                return self._run_primitive(equation, operands, source)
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
        try:
            returned = PRIMITIVES[name](params, *operands)
        except NotImplementedError as error:
            raise _unsupported(name, source, str(error)) from None
        results = returned if isinstance(returned, list | tuple) else [returned]
        return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]

    def _call(self, body: Any, arguments: Tensors, scope: Scope, source: str) -> Tensors:
        jaxpr, values = jaxpr_and_constants(body)
        constants = [
            self._constant(value, variable.aval.dtype) for value, variable in zip(values, jaxpr.constvars, strict=True)
        ]
        # JAX traces each of its own functions once for all calls, so the lines inside one belong to the first call.
        fixed_source = source if is_library_function(jaxpr) else None
        return self.run(jaxpr, constants, arguments, scope, fixed_source)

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
