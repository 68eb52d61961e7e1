"""Describe which part of an axis each rank holds."""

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
    blocks: int = 1
    """The axis is this many blocks that are each cut alike, as when it merges the batch with the heads."""

    @property
    def is_copy(self) -> bool:
        """Whether every rank holds all of the axis."""
        return self.units == 1

    @property
    def unique_share(self) -> float:
        """This share of what the ranks hold is neither padding nor a copy."""
        return self.units / (self.size * len(self.starts))

    @property
    def whole_groups(self) -> "Cut | None":
        """Return the cut of the groups, if no rank holds only a part of one. It then selects the same heads."""
        if self.groups and self.size * self.groups.units == self.groups.size * self.units:
            return self.groups
        return None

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


def copied_cut(ranks: int) -> Cut:
    """Give every rank all of an axis."""
    return Cut(units=1, size=1, starts=(0,) * ranks, counts=(1,) * ranks)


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


def unmerged(view: View, axis: int, blocks: int) -> View:
    """Return the view with one axis divided in two: the blocks, and the positions within a block."""
    length, stride = view.shape[axis] // blocks, view.strides[axis]
    shape = (*view.shape[:axis], blocks, length, *view.shape[axis + 1 :])
    strides = (*view.strides[:axis], stride * length, stride, *view.strides[axis + 1 :])
    return replace(view, shape=shape, strides=strides)
