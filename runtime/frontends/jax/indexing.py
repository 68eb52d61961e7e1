"""JAX's gather, scatter and dynamic slices, written with PyTorch's indexing."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor


def _arange_along(length: int, axis: int, axis_count: int) -> Tensor:
    """Return the numbers below `length` along one axis of a tensor whose other axes have length 1."""
    shape = [1] * axis_count
    shape[axis] = -1
    return torch.arange(length).reshape(shape)


class _Windows:
    """The windows of an operand that a gather reads or a scatter writes.

    The last axis of `indices` holds the start of a window, and its other axes are the positions, with one window each.
    `source[index]` has the axes of the positions, and then the axes of a window in the order `window_axes`. The axes
    that no index addresses stay slices, so that whole rows move together.
    """

    def __init__(
        self,
        operand: Tensor,
        indices: Tensor,
        sizes: Sequence[int],
        indexed_axes: Sequence[int],
        collapsed_axes: Sequence[int],
        batch_axes: dict[int, int],
    ) -> None:
        """Lay out the windows, each of which has the length `sizes[axis]` along an axis of the operand.

        A start has one coordinate for each of `indexed_axes`. The `collapsed_axes` have length 1, and are left out of
        a window. `batch_axes` maps each batch axis of the operand to the matching axis of `indices`.
        """
        addressed_axes = [*indexed_axes, *batch_axes]
        spanned_axes = [axis for axis in indexed_axes if axis not in collapsed_axes]
        sliced_axes = [axis for axis in range(operand.dim()) if axis not in addressed_axes]
        positions = indices.shape[:-1]
        self.window_axes = spanned_axes + [axis for axis in sliced_axes if axis not in collapsed_axes]
        self.shape = (*positions, *(sizes[axis] for axis in self.window_axes))

        whole = [slice(None)] * len(addressed_axes)
        cuts = [0 if axis in collapsed_axes else slice(sizes[axis]) for axis in sliced_axes]
        self.source = operand.permute((*addressed_axes, *sliced_axes))[(*whole, *cuts)]

        # The indices broadcast together over the positions and the spanned axes.
        index_axis_count = len(positions) + len(spanned_axes)
        start_shape = [*positions] + [1] * len(spanned_axes)
        self.index: list[Tensor] = []
        fits_along_axes = []
        for column, axis in enumerate(indexed_axes):
            start = indices[..., column].reshape(start_shape)
            index = start.clamp(0, operand.shape[axis] - sizes[axis])
            fits_along_axes.append(index == start)
            if axis in spanned_axes:
                index_axis = len(positions) + spanned_axes.index(axis)
                index = index + _arange_along(sizes[axis], index_axis, index_axis_count)
            self.index.append(index)
        for position_axis in batch_axes.values():
            self.index.append(_arange_along(positions[position_axis], position_axis, index_axis_count))

        fits = reduce(torch.logical_and, fits_along_axes, torch.ones((), dtype=torch.bool))
        new_axes = [None] * (len(self.window_axes) - len(spanned_axes))
        self.is_inside = fits[(..., *new_axes)]
        """This mask is false for each window that had to be moved to lie inside the operand."""

    def _index_with_leading_axis(self) -> tuple[Tensor, ...]:
        # PyTorch would read the value of an index without axes in Python, which would make it a guard.
        return tuple(index[None] for index in self.index)

    def read(self) -> Tensor:
        if not self.index:
            return self.source.expand(self.shape)
        return self.source[self._index_with_leading_axis()].reshape(self.shape)

    def write(self, updates: Tensor, *, accumulate: bool) -> None:
        if self.index:
            self.source.index_put_(self._index_with_leading_axis(), updates[None], accumulate)
        elif accumulate:
            self.source.copy_(self.source + updates)
        else:
            self.source.copy_(updates)

    def axes_in_operand_order(self) -> list[int]:
        """Return where the axes of a window lie in `shape`, listed in the order that the operand and JAX use."""
        position_axis_count = len(self.shape) - len(self.window_axes)
        return [position_axis_count + self.window_axes.index(axis) for axis in sorted(self.window_axes)]


def _gather(params: Any, operand: Tensor, indices: Tensor) -> Tensor:
    layout = params.dimension_numbers
    batch_axes = dict(zip(layout.operand_batching_dims, layout.start_indices_batching_dims, strict=True))
    windows = _Windows(
        operand, indices, params.slice_sizes, layout.start_index_map, layout.collapsed_slice_dims, batch_axes
    )
    values = windows.read()
    if params.mode.name == "FILL_OR_DROP":
        values = torch.where(windows.is_inside, values, params.fill_value)
    return values.movedim(windows.axes_in_operand_order(), list(layout.offset_dims))


def _scatter(params: Any, operand: Tensor, indices: Tensor, updates: Tensor, *, accumulate: bool) -> Tensor:
    layout = params.dimension_numbers
    indexed_axes = layout.scatter_dims_to_operand_dims
    collapsed_axes = layout.inserted_window_dims
    batch_axes = dict(zip(layout.operand_batching_dims, layout.scatter_indices_batching_dims, strict=True))
    sizes = [1] * operand.dim()
    window_axes = [axis for axis in range(operand.dim()) if axis not in (*collapsed_axes, *batch_axes)]
    for axis, update_axis in zip(window_axes, layout.update_window_dims, strict=True):
        sizes[axis] = updates.shape[update_axis]

    result = operand.clone()
    if indexed_axes and params.mode.name != "CLIP":
        # An update that lies outside the operand is dropped. It goes to spare rows, so that it overwrites nothing.
        axis = indexed_axes[0]
        spare_rows = torch.zeros_like(result.narrow(axis, 0, sizes[axis]))
        result = torch.cat([result, spare_rows], axis)
    windows = _Windows(result, indices, sizes, indexed_axes, collapsed_axes, batch_axes)
    if result.shape != operand.shape:
        is_inside = _Windows(operand, indices, sizes, indexed_axes, collapsed_axes, batch_axes).is_inside
        rows = windows.index[0]
        first_spare_row = operand.shape[indexed_axes[0]]
        windows.index[0] = torch.where(is_inside.reshape(is_inside.shape[: rows.dim()]), rows, first_spare_row)

    updates = updates.movedim(list(layout.update_window_dims), windows.axes_in_operand_order())
    windows.write(updates, accumulate=accumulate)
    without_spare_rows = tuple(slice(length) for length in operand.shape)
    return result[without_spare_rows]


def _dynamic_slice(params: Any, operand: Tensor, *starts: Tensor) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, params.slice_sizes, strict=True)):
        if size < operand.shape[axis]:
            rows = start.clamp(0, operand.shape[axis] - size) + torch.arange(size)
            operand = operand.index_select(axis, rows)
    return operand


def _dynamic_update_slice(params: Any, operand: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    indexed_axes = [axis for axis in range(operand.dim()) if update.shape[axis] < operand.shape[axis]]
    if not indexed_axes:
        return update
    result = operand.clone()
    start = torch.stack([starts[axis] for axis in indexed_axes])
    window = _Windows(result, start, update.shape, indexed_axes, collapsed_axes=(), batch_axes={})
    window.write(update.permute(window.window_axes), accumulate=False)
    return result


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "scatter": partial(_scatter, accumulate=False),
    "scatter-add": partial(_scatter, accumulate=True),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
