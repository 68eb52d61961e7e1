"""Grow a graph from live tensors, telling them apart by the memory that they occupy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from neuronscope.runtime.executor.arguments import dtype_name, encode_scalar
from neuronscope.runtime.fences.pytorch import ShapeOnlyTensor, storage_key
from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Buffer, BufferKind, Graph, Node, Tree, View
from neuronscope.traces.errors import CaptureError

CACHE_ARGUMENTS = ("past_key_values", "cache")
"""Tensors under names that hold these stay on the device from one call to the next."""


class _Region(NamedTuple):
    start_byte: int
    end_byte: int
    buffer: int


def _locate(tensor: torch.Tensor) -> tuple[object, int, int, View]:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CaptureError("Sparse and nested tensors are not supported. Convert them to dense, padded tensors.")
    shape = tuple(tensor.shape)
    strides = tuple([0 if length == 1 else stride for length, stride in zip(shape, tensor.stride(), strict=True)])
    view = View(-1, shape, strides, dtype_name(tensor.dtype))
    start_byte = int(tensor.storage_offset()) * tensor.itemsize
    return storage_key(tensor), start_byte, start_byte + view.span * tensor.itemsize, view


def is_cache_path(path: str) -> bool:
    return any(name in path for name in CACHE_ARGUMENTS)


class GraphBuilder:
    def __init__(self, *, keep_values: bool, strangers: BufferKind = "constant") -> None:
        """`strangers` is what to call a tensor that was neither declared nor made by a recorded operator."""
        self.buffers: list[Buffer] = []
        self.nodes: list[Node] = []
        self.values: dict[int, torch.Tensor] = {}
        """For each buffer that exists before a call, a tensor that starts at its first element."""
        self.trainable: set[int] = set()
        self.addresses: list[tuple[object, int]] = []
        """Where each buffer starts in memory, which tells it in another builder too."""
        self._keep_values = keep_values
        self._strangers = strangers
        self._regions: dict[object, list[_Region]] = {}
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def find(self, tensor: torch.Tensor) -> View | None:
        key, start_byte, end_byte, view = _locate(tensor)
        for region in self._regions.get(key, ()):
            if region.start_byte <= start_byte and (end_byte <= region.end_byte or start_byte == end_byte):
                return replace(view, buffer=region.buffer, offset=(start_byte - region.start_byte) // tensor.itemsize)
        return None

    def knows_storage(self, tensor: torch.Tensor) -> bool:
        return storage_key(tensor) in self._regions

    def allocate(self, tensor: torch.Tensor, kind: BufferKind = "activation", name: str = "") -> View:
        key, start_byte, end_byte, view = _locate(tensor)
        buffer = len(self.buffers)
        # An input may be a thin slice of a large data set, of which only its own elements reach the device.
        self.buffers.append(Buffer(kind, view.distinct_elements if kind == "input" else view.span, view.dtype, name))
        self._regions.setdefault(key, []).insert(0, _Region(start_byte, end_byte, buffer))
        self.addresses.append((key, start_byte))
        if kind != "activation" and (
            tensor.is_trainable if isinstance(tensor, ShapeOnlyTensor) else tensor.requires_grad and tensor.is_leaf
        ):
            self.trainable.add(buffer)
        if self._keep_values and kind in FIXED_KINDS:
            self.values[buffer] = tensor
        return replace(view, buffer=buffer)

    def view(self, tensor: torch.Tensor, kind: BufferKind | None = None, name: str = "") -> View:
        kind = kind or ("parameter" if isinstance(tensor, torch.nn.Parameter) else self._strangers)
        return self.find(tensor) or self.allocate(tensor, kind, name)

    def declare_weights(self, module: torch.nn.Module, prefix: str = "") -> None:
        for kind, named in (("parameter", module.named_parameters(prefix)), ("constant", module.named_buffers(prefix))):
            for name, tensor in named:
                if not torch.nn.parameter.is_lazy(tensor):
                    self.view(tensor, kind, name)  # type: ignore[arg-type]

    def declare_inputs(self, tensors: Iterable[torch.Tensor], tree: Tree) -> tuple[View, ...]:
        named = zip(tensors, tree.tensor_paths(), strict=True)
        return tuple(self.view(tensor, "cache" if is_cache_path(path) else "input", path) for tensor, path in named)

    def encode(self, value: Any) -> Argument:
        if isinstance(value, torch.Tensor):
            return self.view(value)
        if isinstance(value, list | tuple):
            return tuple(self.view(item) if isinstance(item, torch.Tensor) else encode_scalar(item) for item in value)
        return encode_scalar(value)

    def before_write(self, tensor: torch.Tensor) -> None:
        """A weight that the model updates is state. The program gets its own copy, as it was before the call."""
        buffer = self.view(tensor).buffer
        if self.buffers[buffer].kind in FIXED_KINDS:
            self.buffers[buffer] = replace(self.buffers[buffer], kind="state")
            original = self.values.get(buffer)
            if original is not None and not isinstance(original, ShapeOnlyTensor):
                flat = original.detach().as_strided((self.buffers[buffer].elements,), (1,))
                self.values[buffer] = flat.clone()
                self._overwritten.append((flat, self.values[buffer]))

    def undo_writes(self) -> None:
        for tensor, earlier in self._overwritten:
            tensor.copy_(earlier)

    def with_trainable(self, graph: Graph) -> Graph:
        marked = (replace(item, is_trainable=at in self.trainable) for at, item in enumerate(graph.buffers))
        return replace(graph, buffers=tuple(marked))

    def finish(self, name: str, inputs: tuple[View, ...], outputs: Iterable[torch.Tensor], output_tree: Tree) -> Graph:
        views = tuple(self.view(tensor) for tensor in outputs)
        for view, path in zip(views, output_tree.tensor_paths(), strict=True):
            if is_cache_path(path) and self.buffers[view.buffer].kind == "activation":
                self.buffers[view.buffer] = replace(self.buffers[view.buffer], kind="cache")
        return Graph(name, tuple(self.buffers), tuple(self.nodes), inputs, views, output_tree=output_tree)
