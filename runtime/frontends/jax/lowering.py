"""Run a jaxpr's equations with PyTorch, telling the recording each one's scope and source line."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import torch
from jax.extend import core

from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.frontends.jax.primitives import PRIMITIVES
from neuronscope.runtime.frontends.pytorch.locations import short_path
from neuronscope.runtime.frontends.pytorch.recorder import current_recording
from neuronscope.traces.errors import CaptureError

MAX_UNROLLED_STEPS = 100_000
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "remat")
_LIBRARIES = tuple(f"{Path(jax.__file__).parent}{end}" for end in (os.sep, "lib"))
_OWN = f"{Path(__file__).parent}{os.sep}"
Scope = tuple[str, ...]


def torch_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, str(dtype), None)
    if not isinstance(found, torch.dtype):
        raise CaptureError(f"JAX's type {dtype} is not supported. Use a plain floating-point or integer type.")
    return found


def _source(equation: Any) -> str:
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    own = next((frame for frame in frames if not frame.file_name.startswith(_LIBRARIES)), None)
    return f"{short_path(own.file_name)}:{own.line_num}" if own and not own.file_name.startswith(_OWN) else ""


class Lowering:
    def __init__(self, float_type: torch.dtype) -> None:
        self._float_type = float_type
        self._sources: dict[int, str] = {}
        self._steps = 0

    def _dtype(self, dtype: Any) -> torch.dtype:
        return self._float_type if dtype == np.float32 else torch_dtype(dtype)

    def _constant(self, value: Any, aval: Any) -> torch.Tensor:
        values, dtype = np.asarray(value), self._dtype(aval.dtype)
        if values.ndim:
            return torch.tensor(values.tolist(), dtype=dtype).reshape(values.shape)
        number = values.item()
        if dtype.is_floating_point and math.isfinite(number):  # A mask's lowest value stays finite in a narrower type.
            number = math.copysign(min(abs(number), torch.finfo(dtype).max), number)
        return torch.full((), number, dtype=dtype)

    def run(self, jaxpr: Any, constants: Tensors, arguments: Tensors, scope: Scope, line: str | None) -> Tensors:
        """`line` is that of the call, for the insides of JAX's own functions, which it traces once for all calls."""
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(atom: Any) -> torch.Tensor:
            return self._constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            names = [item.name for item in equation.source_info.name_stack.stack if type(item).__name__ == "Scope"]
            inner = (*scope, *(part for name in names for part in name.split("/")))
            if id(equation) not in self._sources:
                self._sources[id(equation)] = _source(equation)
            source = line or self._sources[id(equation)]
            if recording := current_recording():
                recording.locations.fixed = ".".join(inner), source
            results = self._apply(equation, [*map(read, equation.invars)], inner, source)
            values |= dict(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _call(self, called: Any, arguments: Sequence[torch.Tensor], scope: Scope, source: str) -> Tensors:
        jaxpr = getattr(called, "jaxpr", called)
        pairs = zip(getattr(called, "consts", ()), jaxpr.constvars, strict=True)
        is_library = any(folder in (jaxpr.debug_info.func_src_info or "") for folder in _LIBRARIES)
        constants = [self._constant(value, variable.aval) for value, variable in pairs]
        return self.run(jaxpr, constants, list(arguments), scope, source if is_library else None)

    def _step(self, source: str) -> None:
        self._steps += 1
        if self._steps > MAX_UNROLLED_STEPS:
            raise CaptureError(
                f"Loops are unrolled, and the one at {source} passes {MAX_UNROLLED_STEPS:,} steps. Shorten it."
            )

    def _apply(self, equation: Any, operands: Tensors, scope: Scope, source: str) -> Tensors:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self._call(params.get("jaxpr") or params["call_jaxpr"], operands, scope, source)
        if name == "scan":
            return self._scan(params, operands, scope, source)
        if name == "cond":  # The choice is a guard, as in PyTorch.
            return self._call(params["branches"][int(operands[0])], operands[1:], scope, source)
        if name == "while":
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carried = operands[second:]
            while bool(self._call(params["cond_jaxpr"], [*operands[:first], *carried], scope, source)[0]):
                self._step(source)
                carried = self._call(params["body_jaxpr"], [*operands[first:second], *carried], scope, source)
            return carried
        try:
            if name not in PRIMITIVES:
                raise NotImplementedError
            dtypes = [self._dtype(variable.aval.dtype) for variable in equation.outvars]
            made = PRIMITIVES[name](SimpleNamespace(**params, result_dtype=dtypes[0] if dtypes else None), *operands)
        except NotImplementedError as error:
            raise CaptureError(
                f"JAX's primitive '{name}' at {source or 'an unknown line'} is not supported{f' {error}'.rstrip()}. "
                "Write it with others, or compute it outside the function."
            ) from None
        results = made if isinstance(made, list | tuple) else [made]
        return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]

    def _scan(self, params: Any, operands: Tensors, scope: Scope, source: str) -> Tensors:
        """Each step is numbered like a layer."""
        fixed, end = params["num_consts"], params["num_consts"] + params["num_carry"]
        carried, rows = operands[fixed:end], {}
        for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
            self._step(source)
            given = [*operands[:fixed], *carried, *(item[step] for item in operands[end:])]
            results = self._call(params["jaxpr"], given, (*(scope or ("scan",)), str(step)), source)
            carried, rows[step] = results[: len(carried)], results[len(carried) :]
        return [*carried, *map(torch.stack, zip(*(rows[step] for step in sorted(rows)), strict=True))]
