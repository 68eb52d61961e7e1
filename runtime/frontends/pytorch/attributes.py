"""Follow what a captured call does to the model's own attributes, and undo it afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from neuronscope.runtime.fences.pytorch import ShapeOnlyTensor, forward_hooks, tensor_tables
from neuronscope.runtime.frontends.pytorch.provenance import with_marks_of
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.traces.errors import CaptureError
from neuronscope.traces.notes import Note

_MAY_HOLD_WEIGHTS = (list, torch.Tensor)


class AttributeTable(NamedTuple):
    """One of the dictionaries in which a module keeps its attributes, with a copy from before the call."""

    current: dict[str, Any]
    before_call: dict[str, Any]


@contextmanager
def borrowed(model: torch.nn.Module | None) -> Iterator[list[AttributeTable]]:
    """Swap the model's meta tensors for shape-only ones, and put every attribute back afterwards."""
    modules = [] if model is None else list(model.modules())
    tables = [table for module in modules for table in tensor_tables(module)]
    # A model that adds hooks in its first call would add them again, once the attribute that says so is put back.
    tables += [forward_hooks(module) for module in modules]
    originals = [dict(table) for table in tables]
    stand_ins: dict[int, ShapeOnlyTensor] = {}  # Tied weights must get the same stand-in.

    def swap(value: Any) -> Any:
        if type(value) is list and any(_is_meta_tensor(item) for item in value):
            return [swap(item) for item in value]
        if _is_meta_tensor(value):
            return stand_ins.setdefault(id(value), with_marks_of(value, ShapeOnlyTensor.of(value)))
        return value

    try:
        for table in tables:
            table.update({name: swap(value) for name, value in table.items() if isinstance(value, _MAY_HOLD_WEIGHTS)})
        yield [AttributeTable(current=table, before_call=dict(table)) for table in tables]
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)


def _is_meta_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def record_reassigned_state(recording: Recording, tables: list[AttributeTable]) -> None:
    """Record a copy into each tensor attribute that the call both read and replaced.

    `self.total = self.total + x` carries a value to the next call, which the program must do too.
    """
    builder = recording.builder
    read_buffers = {view.buffer for node in builder.nodes for view in node.operands}
    updates = []
    for name, old, new in _reassigned_tensors(tables):
        target = builder.find(old)
        if target is None or target.buffer not in read_buffers or builder.find(new) == target:
            continue
        # A normalizing hook starts its `weight` as an alias of the parameter. Replacing that writes nothing.
        if builder.buffers[target.buffer].is_parameter and not isinstance(old, torch.nn.Parameter):
            continue
        if old.shape != new.shape or old.dtype != new.dtype:
            raise CaptureError(
                f"The model's attribute '{name}' changes from {list(old.shape)} to {list(new.shape)} in one call, "
                "and a compiled program has fixed shapes. Allocate it at full size and update it in place."
            )
        builder.before_write(old)
        updates.append((target, builder.view(new)))
    for target, source in updates:
        recording.add_node("aten.copy_", {"self": target, "src": source}, mutates=("self",))


def _reassigned_tensors(tables: list[AttributeTable]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Yield the name, the old tensor and the new tensor of each attribute that now holds another tensor."""
    for table in tables:
        for name, old in table.before_call.items():
            new = table.current.get(name)
            if new is not old and isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
                yield name, old, new


def changed_number_notes(tables: list[AttributeTable]) -> list[Note]:
    """Warn of the Python numbers that the call changed, such as a step counter, which a graph cannot follow."""
    names = set()
    for table in tables:
        for name, old in table.before_call.items():
            new = table.current.get(name)
            if type(old) in (int, float) and isinstance(new, int | float) and new != old:
                names.add(name)
    if not names:
        return []
    return [
        Note.warning(
            f"the model changes its Python attribute {', '.join(sorted(names))} in a call. "
            "Every call of the compiled program computes as that first one did."
        )
    ]
