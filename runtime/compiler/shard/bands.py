"""Follow an axis from one view of a buffer to another, whatever reshapes and slices lie between.

All distances count elements of the flat buffer.
"""

from math import gcd
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.cut import resized, unmerged
from neuronscope.runtime.ir.graph import View


class Band(NamedTuple):
    """The `extent` elements from `start` in every `period` of a buffer, such as the queries of a fused projection."""

    period: int
    start: int
    extent: int

    @property
    def end(self) -> int:
        return self.start + self.extent


class Window(NamedTuple):
    """The stretch of one axis of a view that runs over a band."""

    axis: int
    start: int
    length: int
    blocks: int = 1
    """The axis runs over the band this many times, as one that merges the batch with the heads does."""

    def of(self, view: View, axis: int) -> View:
        """Return this stretch of an axis of any view."""
        return resized(view, axis, self.length * self.blocks, self.start)


def band_of(view: View, axis: int, blocks: int, layout: View) -> Band | None:
    """Find the band that an axis of a view runs over, `blocks` times. The buffer was first written as `layout`."""
    if view.dtype != layout.dtype:
        return None
    if blocks > 1:
        view, axis = unmerged(view, axis, blocks), axis + 1
    stride = view.strides[axis]
    extent = stride * view.shape[axis]
    for step, length in zip(layout.strides, layout.shape, strict=True):
        if 0 < step < extent <= step * length:
            break
    else:
        return None
    others = [pair for other, pair in enumerate(zip(view.strides, view.shape, strict=True)) if other != axis]
    # The view may tell apart axes that the layout merges, and then the band comes round sooner.
    period = gcd(step * length, *(other_stride for other_stride, _ in others if other_stride >= extent))
    if period < step * length and period % extent == 0:
        period = extent  # The layout's axis is cut alike in every block, though this view may skip some.
    coarser, finer = max(step, stride), min(step, stride)
    if extent % step or coarser % finer or period % step:
        return None

    # The view's other axes must either jump by whole periods, or stay within one stride of the axis.
    reach = sum(other_stride * (other_length - 1) for other_stride, other_length in others if other_stride % period)
    offset = view.offset % period
    for alignment in (coarser, step):
        start = offset - offset % alignment
        if offset - start + reach < stride and start + extent <= period:
            return Band(period, start, extent)
    return None


def window_of(view: View, band: Band) -> Window | None:
    """Find the stretch of a view that runs over all of a band, or return None if no single axis does."""
    inside = [axis for axis, stride in enumerate(view.strides) if stride % band.period]
    if not inside:
        return None
    axis = max(inside, key=view.strides.__getitem__)
    stride, length = view.strides[axis], view.shape[axis]
    first, within_stride = divmod(view.offset % band.period, stride)
    reach = sum(view.strides[other] * (view.shape[other] - 1) for other in inside if other != axis)
    if band.start % stride or band.extent % stride or within_stride + reach >= stride:
        return None
    window = Window(axis, band.start // stride - first, band.extent // stride)
    if (first + length) * stride <= band.period:
        return window if 0 <= window.start <= length - window.length else None
    if first or band.extent != band.period or length % window.length:
        return None
    return window._replace(blocks=length // window.length)


def lies_within(view: View, band: Band) -> bool:
    """Whether every element of a view is in the band."""
    axes = zip(view.strides, view.shape, strict=True)
    reach = sum(stride * (length - 1) for stride, length in axes if stride % band.period)
    return band.start <= view.offset % band.period < band.end - reach


def gaps_between(bands: list[Band]) -> list[Band] | None:
    """Return the bands that these leave out, or None if they overlap or have different periods."""
    period = bands[0].period
    gaps = []
    end = 0
    for band in (*sorted(bands), Band(period, period, 0)):
        if band.period != period or band.start < end:
            return None
        if band.start > end:
            gaps.append(Band(period, end, band.start - end))
        end = band.end
    return gaps


def rebased(view: View, band: Band, buffer: int, local_extent: int) -> View:
    """Move a view onto a buffer that holds only `local_extent` elements of the band in each period."""
    periods_before, offset_in_period = divmod(view.offset, band.period)
    strides = tuple(stride if stride % band.period else stride // band.period * local_extent for stride in view.strides)
    offset = periods_before * local_extent + offset_in_period - band.start
    return replace(view, buffer=buffer, strides=strides, offset=offset)
