"""JAX's gather, scatter and dynamic slices, as PyTorch's indexing."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor


class _Windows:
    """One window of an operand at each position of `indices`, whose last axis holds its start.

    `source[index]` has the positions' axes, then a window's axes in the order `axes`. Those that no index addresses
    stay slices, so that whole rows move together.
    """

    def __init__(
        self,
        operand: Tensor,
        indices: Tensor,
        sizes: Sequence[int],
        mapped: Sequence[int],
        dropped: Sequence[int],
        batched: dict[int, int],
    ) -> None:
        addressed = [*mapped, *batched]
        spanned = [axis for axis in mapped if axis not in dropped]
        rest = [axis for axis in range(operand.dim()) if axis not in addressed]
        self.axes = [*spanned, *(axis for axis in rest if axis not in dropped)]
        positions = indices.shape[:-1]
        picks = (0 if axis in dropped else slice(sizes[axis]) for axis in rest)
        self.source = operand.permute((*addressed, *rest))[(*[slice(None)] * len(addressed), *picks)]
        self.index: list[Tensor] = []
        inside = []

        def along(length: int, place: int) -> Tensor:
            return torch.arange(length).reshape(
                [-1 if at == place else 1 for at in range(len(positions) + len(spanned))]
            )

        for column, axis in enumerate(mapped):
            start = indices[..., column].reshape((*positions, *[1] * len(spanned)))
            clamped = start.clamp(0, operand.shape[axis] - sizes[axis])
            inside.append(clamped == start)
            self.index.append(
                clamped + along(sizes[axis], len(positions) + spanned.index(axis)) if axis in spanned else clamped
            )
        self.index += [along(positions[place], place) for place in batched.values()]
        self.inside = reduce(torch.logical_and, inside, torch.ones((), dtype=torch.bool))[
            (..., *[None] * (len(self.axes) - len(spanned)))
        ]
        self.shape = (*positions, *(sizes[axis] for axis in self.axes))

    def values(self) -> Tensor:
        # Without axes, PyTorch would read an index's value in Python.
        return (
            self.source[tuple(item[None] for item in self.index)].reshape(self.shape)
            if self.index
            else self.source.expand(self.shape)
        )

    def places(self, window_axes: Sequence[int]) -> tuple[list[int], list[int]]:
        """Where the window's axes lie here, and where in JAX's layout."""
        first = len(self.shape) - len(self.axes)
        return [first + self.axes.index(axis) for axis in sorted(self.axes)], list(window_axes)

    def put(self, updates: Tensor, *, accumulate: bool) -> None:
        self.source.index_put_(tuple(item[None] for item in self.index), updates[None], accumulate)


def gather(params: Any, operand: Tensor, indices: Tensor) -> Tensor:
    layout = params.dimension_numbers
    batched = dict(zip(layout.operand_batching_dims, layout.start_indices_batching_dims, strict=True))
    found = _Windows(operand, indices, params.slice_sizes, layout.start_index_map, layout.collapsed_slice_dims, batched)
    values = found.values()
    if params.mode.name == "FILL_OR_DROP":
        values = torch.where(found.inside, values, params.fill_value)
    return values.movedim(*found.places(layout.offset_dims))


def scatter(accumulate: bool, params: Any, operand: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    layout, result = params.dimension_numbers, operand.clone()
    batched = dict(zip(layout.operand_batching_dims, layout.scatter_indices_batching_dims, strict=True))
    lengths = (updates.shape[axis] for axis in layout.update_window_dims)
    sizes = [1 if axis in (*layout.inserted_window_dims, *batched) else next(lengths) for axis in range(operand.dim())]
    mapped = layout.scatter_dims_to_operand_dims
    if mapped and params.mode.name != "CLIP":  # What is dropped goes to spare rows, so that it overwrites nothing.
        result = torch.cat([result, torch.zeros_like(result.narrow(mapped[0], 0, sizes[mapped[0]]))], mapped[0])
    found = _Windows(result, indices, sizes, mapped, layout.inserted_window_dims, batched)
    if result.shape != operand.shape:
        inside = _Windows(operand, indices, sizes, mapped, layout.inserted_window_dims, batched).inside
        found.index[0] = torch.where(
            inside.reshape(inside.shape[: found.index[0].dim()]), found.index[0], operand.shape[mapped[0]]
        )
    here, there = found.places(layout.update_window_dims)
    updates = updates.movedim(there, here)
    if found.index:
        found.put(updates, accumulate=accumulate)
    else:
        found.source.copy_(found.source + updates if accumulate else updates)
    return result[tuple(map(slice, operand.shape))]


def dynamic_slice(params: Any, operand: Tensor, *starts: Tensor) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, params.slice_sizes, strict=True)):
        if size < operand.shape[axis]:
            operand = operand.index_select(axis, start.clamp(0, operand.shape[axis] - size) + torch.arange(size))
    return operand


def dynamic_update_slice(_: Any, operand: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    mapped = [axis for axis in range(operand.dim()) if update.shape[axis] < operand.shape[axis]]
    if not mapped:
        return update
    result = operand.clone()
    found = _Windows(result, torch.stack([starts[axis] for axis in mapped]), update.shape, mapped, (), {})
    found.put(update.permute(found.axes), accumulate=False)
    return result


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "scatter": partial(scatter, False),
    "scatter-add": partial(scatter, True),
    **{function.__name__: function for function in (gather, dynamic_slice, dynamic_update_slice)},
}
