"""Describe which part of an axis each rank holds, and find that part in a view."""

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.ir.graph import View
from neuronscope.runtime.ops.work import ceil_div


class Cut(Struct, frozen=True, cache_hash=True):
    """An axis of any length, divided into `units` equal parts, such as heads.

    Every rank holds `size` of them, so that all ranks run one program. Rank r's own are `counts[r]` from `starts[r]`,
    and the rest are padding.
    """

    units: int
    size: int
    starts: tuple[int, ...]
    counts: tuple[int, ...]
    groups: "Cut | None" = None
    """Where the units are query heads, this is the cut of the key and value heads that goes with them."""

    @property
    def unique_share(self) -> float:
        """This share of what the ranks hold is neither padding nor a copy."""
        return self.units / (self.size * len(self.starts))

    def local_length(self, length: int) -> int:
        """Return how much of an axis of this length each rank holds."""
        return length // self.units * self.size

    def arguments(self, axis: int, length: int) -> dict[str, int | tuple[int, ...]]:
        """Return the cut in elements of an axis of this length, as the executor's operators take it."""
        unit_length = length // self.units
        return {
            "axis": axis,
            "size": self.size * unit_length,
            "starts": _scaled(self.starts, unit_length),
            "counts": _scaled(self.counts, unit_length),
        }


def _scaled(values: tuple[int, ...], factor: int) -> tuple[int, ...]:
    return tuple(value * factor for value in values)


def even_cut(units: int, ranks: int) -> Cut:
    """Give the ranks equal runs of units. If they do not divide evenly, the last ranks get padding."""
    size = ceil_div(units, ranks)
    starts = tuple(min(rank * size, units - 1) for rank in range(ranks))
    counts = tuple(max(0, min(size, units - rank * size)) for rank in range(ranks))
    return Cut(units, size, starts, counts)


def grouped_cut(heads: int, kv_heads: int, ranks: int) -> Cut:
    """Cut query heads that share KV heads in groups.

    Each rank gets whole groups. With more ranks than groups, it gets a part of one group and a copy of its KV head.
    """
    group_size = heads // kv_heads
    if ranks <= kv_heads:
        kv_cut = even_cut(kv_heads, ranks)
        starts = _scaled(kv_cut.starts, group_size)
        counts = _scaled(kv_cut.counts, group_size)
        return Cut(heads, kv_cut.size * group_size, starts, counts, kv_cut)
    copies = ranks // kv_heads
    within_group = even_cut(group_size, copies)
    kv_head_by_rank = tuple(min(rank // copies, kv_heads - 1) for rank in range(ranks))
    starts = tuple(kv_head_by_rank[rank] * group_size + within_group.starts[rank % copies] for rank in range(ranks))
    busy_ranks = copies * kv_heads  # The ranks that are left over hold only padding.
    counts = tuple(within_group.counts[rank % copies] if rank < busy_ranks else 0 for rank in range(ranks))
    kv_cut = Cut(kv_heads, size=1, starts=kv_head_by_rank, counts=(1,) * ranks)
    return Cut(heads, within_group.size, starts, counts, kv_cut)


def resized(view: View, axis: int, length: int, start: int = 0) -> View:
    """Return the view of `length` positions from `start` along one axis."""
    stride = view.strides[axis] if length > 1 else 0
    shape = (*view.shape[:axis], length, *view.shape[axis + 1 :])
    strides = (*view.strides[:axis], stride, *view.strides[axis + 1 :])
    return replace(view, shape=shape, strides=strides, offset=view.offset + start * view.strides[axis])


class Window(Struct, frozen=True):
    """A stretch of one axis of a buffer's layout, which is the view in which the buffer was first written."""

    axis: int
    start: int
    length: int


def locate(view: View, axis: int, layout: View) -> Window | None:
    """Find the stretch of the layout that an axis of a view runs over, whatever reshapes and slices lie between."""
    if view.dtype != layout.dtype:
        return None
    for layout_axis in range(len(layout.shape)):
        window = _window_on(view, axis, layout, layout_axis)
        if window is not None:
            return window
    return None


def _window_on(view: View, axis: int, layout: View, layout_axis: int) -> Window | None:
    """Return the window if the view's axis runs along this axis of the layout. All distances count elements."""
    stride = view.strides[axis]
    extent = stride * view.shape[axis]
    step = layout.strides[layout_axis]
    period = step * layout.shape[layout_axis]  # The layout's axis starts over after this distance.
    covers_whole_steps = 0 < step < extent <= period and extent % step == 0
    coarser, finer = max(step, stride), min(step, stride)
    if not covers_whole_steps or coarser % finer:
        return None

    # The view's other axes must either jump by whole periods, or stay within one stride of the axis.
    reach = view.offset % period % coarser
    start = view.offset % period - reach
    for other_axis, (other_stride, other_length) in enumerate(zip(view.strides, view.shape, strict=True)):
        if other_axis != axis and other_stride % period:
            reach += other_stride * (other_length - 1)
    if reach >= stride or start + extent > period:
        return None
    return Window(layout_axis, start // step, extent // step)


def rebased(view: View, axis: int, length: int, layout: View, window: Window, piece: View) -> View:
    """Move a view onto a rank's piece of its buffer. The axes outside the cut one move closer together."""
    step = layout.strides[window.axis]
    period = step * layout.shape[window.axis]
    local_period = step * piece.shape[window.axis]
    periods_before, offset_in_period = divmod(view.offset, period)
    strides = tuple(stride if stride % period else stride // period * local_period for stride in view.strides)
    offset = periods_before * local_period + offset_in_period - window.start * step
    return resized(replace(view, buffer=piece.buffer, strides=strides, offset=offset), axis, length)
