"""Add up the parts of each buffer's gradient, whatever views they arrive through."""

from typing import Any

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Argument, Buffer, Node, View, compact, flat_view, new_view
from neuronscope.traces.errors import InputError


class GradientBuffers:
    def __init__(self, buffers: list[Buffer]) -> None:
        self._buffers = buffers
        self.nodes: list[Node] = []
        self.place = Node("", {})
        """The forward operator whose module and line the new ones get."""
        self._sums: dict[tuple[int, bool], int] = {}
        """By buffer, and by whether the ranks must still add theirs together."""
        self._shared: set[int] = set()

    def emit(self, op: str, arguments: dict[str, Argument], *outputs: View, **fields: Any) -> None:
        self.nodes.append(Node(op, arguments, outputs, module=self.place.module, source=self.place.source, **fields))

    def _is_whole(self, view: View) -> bool:
        return view.elements == view.distinct_elements == self._buffers[view.buffer].elements

    def blank(self, view: View) -> View:
        """Room for a part of the gradient of `view`, in its layout."""
        view = compact(view)
        return new_view(self._buffers, view.shape, view.dtype, like=view.strides)

    def filled(self, op: str, view: View) -> View:
        result = self.blank(view)
        self.emit(op, {"size": result.shape}, result)
        return result

    def _copied(self, source: View, like: View) -> View:
        result = self.blank(like)
        self.emit("aten.clone", {"self": source}, result)
        return result

    def _own(self, key: tuple[int, bool]) -> int:
        """A sum that may be changed in place."""
        if key not in self._sums:
            self._sums[key] = self.filled("aten.zeros", flat_view(self._buffers, key[0])).buffer
        elif self._sums[key] in self._shared:
            self._sums[key] = self._copied(
                flat_view(self._buffers, self._sums[key]), flat_view(self._buffers, key[0])
            ).buffer
        return self._sums[key]

    def add(self, view: View, part: View, *, is_partial: bool) -> None:
        view, key = compact(view), (view.buffer, is_partial)
        if view.distinct_elements != view.elements:
            raise InputError(
                f"{self.place.op} at {self.place.source} reads overlapping windows, and their gradient is not "
                "modelled. Use a convolution or torch.nn.functional.unfold, or profile the forward pass."
            )
        pointwise: dict[str, Any] = {"overload": "Tensor", "traits": ("pointwise",)}
        if not self._is_whole(view):
            region = replace(view, buffer=self._own(key))
            self.emit("aten.add_", {"self": region, "other": part}, mutates=("self",), **pointwise)
        elif key in self._sums:
            total = self.blank(view)
            self.emit("aten.add", {"self": replace(view, buffer=self._sums[key]), "other": part}, total, **pointwise)
            self._sums[key] = total.buffer
        elif self._is_whole(part) and part.strides == view.strides:
            self._sums[key] = part.buffer
            self._shared.add(part.buffer)
        else:
            self._sums[key] = self._copied(part, view).buffer

    def total(self, buffer: int) -> int | None:
        if (partial := self._sums.pop((buffer, True), None)) is not None:
            summed = self.blank(flat_view(self._buffers, buffer))
            self.emit("neuronscope.all_reduce", {"self": flat_view(self._buffers, partial)}, summed)
            self.add(flat_view(self._buffers, buffer), summed, is_partial=False)
        return self._sums.get((buffer, False))

    def take(self, view: View, *, is_overwritten: bool) -> View | None:
        """The gradient of what an operator wrote. What was there before it has none of that."""
        total = self.total(view.buffer)
        if total is None:
            return None
        grad = replace(view, buffer=total)
        if self._is_whole(view):
            del self._sums[view.buffer, False]
        elif is_overwritten:
            grad = self._copied(grad, view)
            self.emit("aten.zero_", {"self": replace(view, buffer=self._own((view.buffer, False)))}, mutates=("self",))
        return grad
