"""Which part of an axis each rank holds."""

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
    """Where the units are query heads, the cut of the key and value heads that goes with it."""

    @property
    def unique_share(self) -> float:
        return self.units / (self.size * len(self.starts))

    def local_length(self, length: int) -> int:
        return length // self.units * self.size

    def arguments(self, axis: int, length: int) -> dict[str, int | tuple[int, ...]]:
        """In elements of an axis of this length, as the executor's operators take it."""
        each = length // self.units
        starts, counts = (tuple(value * each for value in values) for values in (self.starts, self.counts))
        return {"axis": axis, "size": self.size * each, "starts": starts, "counts": counts}


def even_cut(units: int, ranks: int) -> Cut:
    size = ceil_div(units, ranks)
    starts = tuple(min(rank * size, units - 1) for rank in range(ranks))
    return Cut(units, size, starts, tuple(max(0, min(size, units - rank * size)) for rank in range(ranks)))


def grouped_cut(heads: int, kv_heads: int, ranks: int) -> Cut:
    """Each rank gets whole groups, or with more ranks than groups, part of one group and a copy of its KV head."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        kv = even_cut(kv_heads, ranks)
        starts, counts = (tuple(value * group for value in values) for values in (kv.starts, kv.counts))
        return Cut(heads, kv.size * group, starts, counts, kv)
    copies = ranks // kv_heads
    within = even_cut(group, copies)
    owners = tuple(min(rank // copies, kv_heads - 1) for rank in range(ranks))
    starts = tuple(owner * group + within.starts[rank % copies] for rank, owner in enumerate(owners))
    counts = tuple(within.counts[rank % copies] if rank < copies * kv_heads else 0 for rank in range(ranks))
    return Cut(heads, within.size, starts, counts, Cut(kv_heads, 1, owners, (1,) * ranks))


def resized(view: View, axis: int, length: int, start: int = 0) -> View:
    shape = (*view.shape[:axis], length, *view.shape[axis + 1 :])
    strides = (*view.strides[:axis], view.strides[axis] * (length > 1), *view.strides[axis + 1 :])
    return replace(view, shape=shape, strides=strides, offset=view.offset + start * view.strides[axis])


class Window(Struct, frozen=True):
    """A stretch of one axis of a buffer, as the buffer was first written."""

    axis: int
    start: int
    length: int


def locate(view: View, axis: int, layout: View) -> Window | None:
    """The stretch of the layout that an axis of a view runs over, whatever reshapes and slices lie between them."""
    stride, extent = view.strides[axis], view.strides[axis] * view.shape[axis]
    for index, (step, length) in enumerate(zip(layout.strides, layout.shape, strict=True)):
        period = step * length
        if not 0 < step < extent <= period or extent % step or max(step, stride) % min(step, stride):
            continue
        start, inside = divmod(view.offset % period, max(stride, step))
        others = [(view.strides[other], view.shape[other]) for other in range(len(view.shape)) if other != axis]
        inside += sum(each * (count - 1) for each, count in others if each % period)
        start *= max(stride, step)
        if inside < stride and start + extent <= period and view.dtype == layout.dtype:
            return Window(index, start // step, extent // step)
    return None


def rebased(view: View, axis: int, length: int, layout: View, window: Window, piece: View) -> View:
    """The view on a rank's piece of the buffer. Axes outside the cut one move closer together."""
    step = layout.strides[window.axis]
    period, local_period = step * layout.shape[window.axis], step * piece.shape[window.axis]
    outer, inside = divmod(view.offset, period)
    strides = tuple(stride if stride % period else stride // period * local_period for stride in view.strides)
    offset = outer * local_period + inside - window.start * step
    return resized(replace(view, buffer=piece.buffer, strides=strides, offset=offset), axis, length)
