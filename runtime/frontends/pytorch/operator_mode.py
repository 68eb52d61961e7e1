"""Intercept each ATen operator, and send it to the current recording.

PyTorch hands a dispatch mode every operator just before its kernel would run. This mode decides what the graph sees
of it: most composite operators are taken apart, branches and loops are followed, and everything else is run and
recorded as one node.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.pytorch import DispatchMode, in_backward_pass, in_jit_trace, is_higher_order, op_info
from neuronscope.runtime.fences.torchscript import with_numbers_as_tensors
from neuronscope.runtime.frontends.pytorch.declared import is_declared
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.runtime.ops import operator_named
from neuronscope.traces.errors import CaptureError

# PyTorch reads these arguments' values in C++, where no operator shows it.
_READ_IN_CPP = {
    "aten._pack_padded_sequence": "lengths",
    "aten._pad_packed_sequence": "batch_sizes",
    "aten.tensor_split": "tensor_indices_or_sections",
}
# These views carry a lazy flag, which strides cannot express, so they are replaced by operators that compute.
_MADE_PHYSICAL = {"aten._conj": torch.conj_physical, "aten._neg_view": torch.neg}


class OperatorMode(DispatchMode):
    """Sends one thread's operators to its current recording. Without a recording, they run as usual."""

    def __init__(self) -> None:
        super().__init__()
        self.recording: Recording | None = None

    @contextmanager
    def sending_to(self, recording: Recording | None) -> Iterator[None]:
        """Switch to another recording for a while, or pause with None."""
        earlier = self.recording
        self.recording = recording
        try:
            yield
        finally:
            self.recording = earlier

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_numbers_as_tensors(func, args), kwargs or {}
        recording = self.recording
        # A backward pass is not recorded, because the compiler derives it from the forward graph.
        if recording is None or recording.failure or in_backward_pass() or in_jit_trace():
            return func(*args, **kwargs)
        if is_higher_order(func):
            return self._follow_control_flow(recording, func, args, kwargs)
        info = op_info(func)
        if info.name.startswith(("prim.", "profiler.")):
            return func(*args, **kwargs)
        named = dict(zip(info.argument_names, args, strict=False)) | kwargs
        if info.name in _READ_IN_CPP:
            for tensor in tensors_in([named.get(_READ_IN_CPP[info.name])]):
                recording.add_guard(tensor)

        # Some operators are replaced by others, each of which comes through this method again.
        if info.name == "aten.dropout" and named["train"] and named["p"] and not recording.watching:
            # This form makes one pass and keeps a mask of bytes, as an accelerator does.
            result, _mask = self.reenter(torch.native_dropout, *args)
            return result
        if info.is_composite and not operator_named(info.name).is_kept_whole and not is_declared(info.name):
            return self.expand(func, args, kwargs)
        if info.name in _MADE_PHYSICAL and not recording.watching:
            return self.reenter(_MADE_PHYSICAL[info.name], *args)

        # The operator runs outside the `try` blocks, since its own errors are the model's and not the recording's.
        try:
            if info.name == "aten.lift_fresh":
                recording.record_literal(args[0])
                return args[0]
            recording.record_numpy_writes(named.values())
            if info.mutates or "running_mean" in named:
                recording.prepare_writes(info, named)
        except Exception as error:
            recording.fail(error)
        result = recording.run_operator(func, info, named)
        try:
            recording.record_operator(info, named, result)
        except Exception as error:
            recording.fail(error)
        return result

    def _follow_control_flow(self, recording: Recording, func: Any, args: Any, kwargs: Any) -> Any:
        """Record a branch or a loop as it runs. Reading its condition with `bool` makes that a guard."""
        if func.name() == "cond":
            predicate, if_true, if_false, operands = args
            branch = if_true if self.reenter(bool, predicate) else if_false
            return self.reenter(branch, *operands)
        if func.name() == "while_loop":
            condition, body, carried, constants = args
            while self.reenter(bool, self.reenter(condition, *carried, *constants)):
                carried = self.reenter(body, *carried, *constants)
            return tuple(carried)
        recording.fail(CaptureError(f"The operator {func.name()} cannot be recorded. Write it with plain operators."))
        return func(*args, **kwargs)
