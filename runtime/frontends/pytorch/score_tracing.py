"""Turn a `score_mod` or a `mask_mod` into a formula, by calling it on placeholders for one score and its position.

Whatever the function computes without a placeholder goes on to the recording, like the rest of the model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from neuronscope.runtime.executor.flex_attention import is_formula_operator
from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.pytorch import DispatchMode, map_tensors, op_info, without_modes
from neuronscope.runtime.ir.score_formula import LOOKUP, SCORE, FormulaStep, result_name, value_name, write_formula
from neuronscope.runtime.ops import operator_named
from neuronscope.traces.errors import CaptureError


def trace_formula(function: Callable[..., Any], inputs: tuple[str, ...]) -> tuple[str, list[Any]]:
    """Return the formula of a function of the named inputs, and the numbers and tensors that it refers to."""
    formula = _Formula()
    placeholders = [formula.placeholder(name, torch.float32 if name == SCORE else torch.int64) for name in inputs]
    with _Operators(formula), _Lookups(formula):
        returned = function(*placeholders)
    return write_formula(formula.steps, formula.name_of(returned)), formula.values


def _unsupported(what: str) -> CaptureError:
    return CaptureError(
        f"A score_mod or mask_mod of flex_attention {what}. Write it with element-wise operators on single numbers, "
        "such as torch.where and table[head, position]."
    )


class _Formula:
    """The steps that have been traced so far."""

    def __init__(self) -> None:
        self.steps: list[FormulaStep] = []
        self.values: list[Any] = []
        self.names = WeakIdKeyDictionary()
        """This gives the name of each placeholder."""
        self.partial_lookups = WeakIdKeyDictionary()
        """A table that still lacks indices, as in `table[head][position]`, has its table and its indices so far."""

    def placeholder(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        with without_modes():
            tensor = torch.zeros((), dtype=dtype)
        self.names[tensor] = name
        return tensor

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and (value in self.names or value in self.partial_lookups)

    def name_of(self, value: Any, *, is_table: bool = False) -> str:
        if isinstance(value, torch.Tensor):
            if value in self.names:
                return str(self.names[value])
            if not is_table and (value.numel() != 1 or value in self.partial_lookups):
                raise _unsupported(f"computes with a whole tensor of shape {list(value.shape)}")
        self.values.append(value)
        return value_name(len(self.values) - 1)

    def add(self, function: str, operands: list[str], dtype: torch.dtype) -> torch.Tensor:
        self.steps.append(FormulaStep(function, tuple(operands), result_name(len(self.steps))))
        return self.placeholder(self.steps[-1].result, dtype)


class _Lookups(TorchFunctionMode):
    """Traces indexing, for which PyTorch would read a placeholder's value."""

    def __init__(self, formula: _Formula) -> None:
        super().__init__()
        self._formula = formula

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        formula = self._formula
        if func is not torch.Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        source, index = args
        indices = index if isinstance(index, tuple) else (index,)
        if not any(map(formula.is_traced, (source, *indices))):
            return func(*args)
        if len(indices) > source.dim() or not all(isinstance(item, int | torch.Tensor) for item in indices):
            raise _unsupported("takes a slice of a tensor")
        table, earlier = formula.partial_lookups.get(source, (source, ()))
        if len(indices) == source.dim():
            operands = [formula.name_of(table, is_table=True), *map(formula.name_of, (*earlier, *indices))]
            return formula.add(LOOKUP, operands, table.dtype)
        with without_modes():
            rest = torch.zeros((), dtype=table.dtype).expand(source.shape[len(indices) :])
        formula.partial_lookups[rest] = table, (*earlier, *indices)
        return rest


class _Operators(DispatchMode):
    """Traces the operators that are applied to a placeholder."""

    def __init__(self, formula: _Formula) -> None:
        super().__init__()
        self._formula = formula

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        formula, kwargs = self._formula, kwargs or {}
        if not any(map(formula.is_traced, tensors_in([*args, *kwargs.values()]))):
            return func(*args, **kwargs)
        info = op_info(func)
        if info.is_composite:
            return self.expand(func, args, kwargs)
        entry = operator_named(info.name)
        if entry.family == "creation":  # `new_ones` and its kin read only their operand's type.
            return func(*args, **kwargs)
        if entry.is_clone or (info.is_view and args[0].dim() == 0):
            return args[0]
        if not is_formula_operator(info):
            raise _unsupported(f"calls {info.name}")

        named = dict(zip(info.argument_names, info.defaults, strict=True))
        named |= dict(zip(info.argument_names, args, strict=False)) | kwargs
        operands = [formula.name_of(value) for value in named.values()]
        with without_modes():
            ones = map_tensors(torch.Tensor, lambda tensor: torch.ones((), dtype=tensor.dtype), named)
            dtype = func(**ones).dtype
        return formula.add(f"{info.name.removeprefix('aten.')}.{info.overload}", operands, dtype)
