"""Add up the parts of each buffer's gradient, whatever views they arrive through."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Argument, Buffer, Node, View, compact, flat_view, new_view
from neuronscope.traces.errors import InputError


class _SumKey(NamedTuple):
    buffer: int
    is_partial: bool
    """A partial sum covers only this rank's uses of the buffer, so the ranks must still add theirs together."""


class GradientBuffers:
    """The running sum of each buffer's gradient, and the nodes of the backward pass so far."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self._buffers = buffers
        self.nodes: list[Node] = []
        self.owner = Node("", {})
        """New nodes are reported under the module and the source line of this forward node."""
        self._sums: dict[_SumKey, int] = {}
        """Each value is the buffer that holds a sum."""
        self._borrowed: set[int] = set()
        """These sums are a part's own buffer, which others may read, so they must not be changed in place."""

    def emit(self, op: str, arguments: dict[str, Argument], *outputs: View, **fields: Any) -> None:
        owner = self.owner
        node = Node(op, arguments, outputs, module=owner.module, source=owner.source, stage=owner.stage, **fields)
        self.nodes.append(node)

    def blank(self, view: View) -> View:
        """Make room for a part of the gradient of `view`, in the same layout."""
        view = compact(view)
        return new_view(self._buffers, view.shape, view.dtype, like=view.strides)

    def filled(self, op: str, view: View) -> View:
        """Return a part of the gradient of `view` that is made by `op`, such as `aten.ones`."""
        result = self.blank(view)
        self.emit(op, {"size": result.shape}, result)
        return result

    def add(self, view: View, part: View, *, is_partial: bool) -> None:
        """Add `part` to the gradient of the elements that `view` covers."""
        view = compact(view)
        if view.distinct_elements != view.elements:
            raise InputError(
                f"{self.owner.op} at {self.owner.source} reads overlapping windows, and their gradient is not "
                "modelled. Use a convolution or torch.nn.functional.unfold, or profile the forward pass."
            )
        key = _SumKey(view.buffer, is_partial)
        pointwise: dict[str, Any] = {"overload": "Tensor", "traits": ("pointwise",)}
        if not self._covers_buffer(view):
            region = replace(view, buffer=self._writable_sum(key))
            self.emit("aten.add_", {"self": region, "other": part}, mutates=("self",), **pointwise)
        elif key in self._sums:
            earlier = replace(view, buffer=self._sums[key])
            total = self.blank(view)
            self.emit("aten.add", {"self": earlier, "other": part}, total, **pointwise)
            self._sums[key] = total.buffer
        elif self._covers_buffer(part) and part.strides == view.strides:
            self._sums[key] = part.buffer
            self._borrowed.add(part.buffer)
        else:
            self._sums[key] = self._copied(part, like=view).buffer

    def total(self, buffer: int) -> int | None:
        """Return the buffer that holds a buffer's whole gradient so far, or None if it has no gradient."""
        partial_sum = self._sums.pop(_SumKey(buffer, is_partial=True), None)
        if partial_sum is not None:
            whole = flat_view(self._buffers, buffer)
            summed = self.blank(whole)
            self.emit("neuronscope.all_reduce", {"self": flat_view(self._buffers, partial_sum)}, summed)
            self.add(whole, summed, is_partial=False)
        return self._sums.get(_SumKey(buffer, is_partial=False))

    def take_sums(self, buffer: int) -> tuple[int | None, int | None]:
        """Remove and return the buffers of a gradient's partial sum and of its complete one, without adding them."""
        partial_sum = self._sums.pop(_SumKey(buffer, is_partial=True), None)
        return partial_sum, self._sums.pop(_SumKey(buffer, is_partial=False), None)

    def take(self, view: View, *, is_overwritten: bool) -> View | None:
        """Remove and return the gradient of what a node wrote. The values that the node replaced get none of it."""
        total = self.total(view.buffer)
        if total is None:
            return None
        key = _SumKey(view.buffer, is_partial=False)
        gradient = replace(view, buffer=total)
        if self._covers_buffer(view):
            del self._sums[key]
        elif is_overwritten:
            gradient = self._copied(gradient, like=view)
            region = replace(view, buffer=self._writable_sum(key))
            self.emit("aten.zero_", {"self": region}, mutates=("self",))
        return gradient

    def _covers_buffer(self, view: View) -> bool:
        """Whether a view covers each element of its buffer exactly once."""
        return view.elements == view.distinct_elements == self._buffers[view.buffer].elements

    def _copied(self, source: View, like: View) -> View:
        result = self.blank(like)
        self.emit("aten.clone", {"self": source}, result)
        return result

    def _writable_sum(self, key: _SumKey) -> int:
        """Return the buffer of a sum, after making sure that it exists and may be changed in place."""
        whole = flat_view(self._buffers, key.buffer)
        if key not in self._sums:
            self._sums[key] = self.filled("aten.zeros", whole).buffer
        elif self._sums[key] in self._borrowed:
            self._sums[key] = self._copied(flat_view(self._buffers, self._sums[key]), like=whole).buffer
        return self._sums[key]
