"""What a call does to the model's own attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from neuronscope.runtime.fences.pytorch import ShapeOnlyTensor, tensor_tables
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.traces.errors import CaptureError
from neuronscope.traces.notes import Note

_Tables = list[tuple[dict[str, Any], dict[str, Any]]]


@contextmanager
def borrowed(model: torch.nn.Module | None) -> Iterator[_Tables]:
    """Swap meta tensors for ghosts, and afterwards put back every attribute. Yields each table with its first state."""
    tables = [table for module in (model.modules() if model is not None else ()) for table in tensor_tables(module)]
    originals = [dict(table) for table in tables]
    ghosts: dict[int, ShapeOnlyTensor] = {}

    def swap(value: Any) -> Any:
        if type(value) is list and any(isinstance(item, torch.Tensor) and item.is_meta for item in value):
            return [swap(item) for item in value]
        if isinstance(value, torch.Tensor) and value.is_meta:
            return ghosts.setdefault(id(value), ShapeOnlyTensor.of(value))
        return value

    try:
        for table in tables:
            table.update({name: swap(value) for name, value in table.items()})
        yield [(table, dict(table)) for table in tables]
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)


def keep_rebound_state(recording: Recording, tables: _Tables) -> None:
    """`self.total = self.total + x` carries a value to the next call, which the program must do too."""
    builder = recording.builder
    read = {view.buffer for node in builder.nodes for view in node.operands}
    updates = []
    for table, earlier in tables:
        for name, old in earlier.items():
            new = table.get(name)
            if new is old or not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
                continue
            target = builder.find(old)
            if target is None or target.buffer not in read or builder.find(new) == target:
                continue
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise CaptureError(
                    f"The model's attribute '{name}' changes from {list(old.shape)} to {list(new.shape)} in one call, "
                    "and a compiled program has fixed shapes. Allocate it at full size and update it in place."
                )
            builder.before_write(old)
            updates.append((target, builder.view(new)))
    for target, source in updates:
        recording.add("aten.copy_", {"self": target, "src": source}, mutates=("self",))


def frozen_counters(tables: _Tables) -> list[Note]:
    """A note on the Python numbers that the call changed, which a graph cannot follow."""
    names = {
        name
        for table, earlier in tables
        for name, old in earlier.items()
        if type(old) in (int, float) and isinstance(table.get(name), int | float) and table[name] != old
    }
    effect = "Every call of the compiled program computes as that first one did."
    return (
        [Note.warning(f"the model changes its Python attribute {', '.join(sorted(names))} in a call. {effect}")]
        if names
        else []
    )
