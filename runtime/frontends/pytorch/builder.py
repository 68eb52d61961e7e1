"""Grow a graph from live tensors, telling them apart by the memory that they occupy.

Each buffer of the graph stands for a range of bytes in one of PyTorch's storages. A tensor that lies inside a known
range becomes a view of that buffer, however it was sliced or reshaped. Any other tensor starts a new buffer.
"""

from collections.abc import Hashable, Iterable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from neuronscope.runtime.executor.arguments import dtype_name, encode_scalar
from neuronscope.runtime.fences.pytorch import ShapeOnlyTensor, storage_key
from neuronscope.runtime.frontends.pytorch.provenance import Provenance, provenance_of, storage_of
from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Buffer, BufferKind, Graph, Node, Shape, Tree, View
from neuronscope.traces.errors import CaptureError

CACHE_ARGUMENTS = ("past_key_values", "cache")
"""A tensor whose path contains one of these names stays on the device from one call to the next."""
_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


class _Region(NamedTuple):
    """The bytes of a storage that one buffer stands for."""

    start_byte: int
    end_byte: int
    buffer: int


def _locate(tensor: torch.Tensor) -> tuple[View, int, int]:
    """Return a tensor's layout, as a view of no buffer yet, and the bytes at which it starts and ends in storage."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CaptureError("Sparse and nested tensors are not supported. Convert them to dense, padded tensors.")
    view, span_bytes = _layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)
    start_byte = int(tensor.storage_offset()) * tensor.itemsize
    return view, start_byte, start_byte + span_bytes


@lru_cache(maxsize=4096)
def _layout(shape: Shape, strides: Shape, dtype: torch.dtype) -> tuple[View, int]:
    strides = tuple([0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True)])
    view = View(-1, shape, strides, dtype_name(dtype))
    return view, view.span * dtype.itemsize


def _is_trainable(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, ShapeOnlyTensor):
        return tensor.is_trainable
    return tensor.requires_grad and tensor.is_leaf


def is_cache_path(path: str) -> bool:
    return any(name in path for name in CACHE_ARGUMENTS)


class GraphBuilder:
    """The buffers and nodes of a graph that is being recorded."""

    def __init__(self, *, keep_values: bool, undeclared_kind: BufferKind = "constant") -> None:
        """A tensor that was neither declared nor made by a recorded operator gets a buffer of `undeclared_kind`."""
        self.buffers: list[Buffer] = []
        self.nodes: list[Node] = []
        self.values: dict[int, torch.Tensor] = {}
        """Each buffer that exists before a call has a tensor here, which starts at the buffer's first element."""
        self.trainable: set[int] = set()
        self.parameters: set[int] = set()
        """These buffers were used as a `Parameter`, whatever made them."""
        self.addresses: list[tuple[object, int]] = []
        """Each buffer's storage key and first byte identify it in the graphs of other builders too."""
        self._provenance = Provenance()
        self._keep_values = keep_values
        self._undeclared_kind = undeclared_kind
        self._regions: dict[object, list[_Region]] = {}
        """The regions of each storage are listed newest first."""
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each weight that the call wrote to is paired with a copy of its earlier values."""

    def find(self, tensor: torch.Tensor) -> View | None:
        """Return the tensor as a view of a known buffer, or None if it lies in none."""
        view, start_byte, end_byte = _locate(tensor)
        is_empty = start_byte == end_byte
        for region in self._regions.get(storage_key(tensor), ()):
            if region.start_byte <= start_byte and (end_byte <= region.end_byte or is_empty):
                offset = (start_byte - region.start_byte) // tensor.itemsize
                return replace(view, buffer=region.buffer, offset=offset)
        return None

    def weight_bytes(self) -> dict[Hashable, int]:
        """Return the size of each parameter, by an address that is equal in every module that holds it."""
        placed = zip(self.addresses, self.buffers, strict=False)
        return {address: buffer.size_bytes for address, buffer in placed if buffer.is_parameter}

    def knows_storage(self, tensor: torch.Tensor) -> bool:
        return storage_key(tensor) in self._regions

    def allocate(self, tensor: torch.Tensor, kind: BufferKind = "activation", name: str = "") -> View:
        """Add a buffer for the memory that the tensor occupies, and return the tensor as a view of it."""
        view, start_byte, end_byte = _locate(tensor)
        storage = storage_key(tensor)
        buffer = len(self.buffers)
        # An input may be a thin slice of a large data set, of which only its own elements reach the device.
        elements = view.distinct_elements if kind == "input" else view.span
        self.buffers.append(Buffer(kind, elements, view.dtype, name))
        if kind == "parameter":
            stored_as, stored_bits = storage_of(tensor)
            self.buffers[buffer] = replace(self.buffers[buffer], stored_as=stored_as, stored_bits=stored_bits)
            self._provenance = self._provenance.joined(provenance_of(tensor))
        self._regions.setdefault(storage, []).insert(0, _Region(start_byte, end_byte, buffer))
        self.addresses.append((storage, start_byte))
        if kind != "activation" and _is_trainable(tensor):
            self.trainable.add(buffer)
        if self._keep_values and kind in FIXED_KINDS:
            self.values[buffer] = tensor
        return replace(view, buffer=buffer)

    def view(self, tensor: torch.Tensor, kind: BufferKind | None = None, name: str = "") -> View:
        """Return the tensor as a view. If it lies in no known buffer, it gets one with this kind and name."""
        found = self.find(tensor)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if found is None:
            found = self.allocate(tensor, kind or ("parameter" if is_parameter else self._undeclared_kind), name)
        if is_parameter:
            self.parameters.add(found.buffer)
        return found

    def declare_weights(self, module: torch.nn.Module, prefix: str = "") -> None:
        """Give a named buffer to each tensor of a module, apart from those of lazy layers that have not run yet."""
        for name, parameter in module.named_parameters(prefix):
            if not torch.nn.parameter.is_lazy(parameter):
                self.view(parameter, "parameter", name)
        for name, tensor in module.named_buffers(prefix):
            if not torch.nn.parameter.is_lazy(tensor):
                self.view(tensor, "constant", name)
        for layer in module.modules():
            weight = dict(layer.named_parameters(recurse=False)).get("weight") if isinstance(layer, _LAYERS) else None
            if weight is not None and not torch.nn.parameter.is_lazy(weight):
                buffer = self.view(weight).buffer
                self.buffers[buffer] = replace(self.buffers[buffer], fan_in=prod(weight.shape[1:]))

    def declare_inputs(self, tensors: Iterable[torch.Tensor], tree: Tree) -> tuple[View, ...]:
        views = []
        for tensor, path in zip(tensors, tree.tensor_paths(), strict=True):
            kind: BufferKind = "cache" if is_cache_path(path) else "input"
            views.append(self.view(tensor, kind, path))
        return tuple(views)

    def encode(self, value: Any) -> Argument:
        """Convert an operator's argument to the form that a node stores."""
        if isinstance(value, torch.Tensor):
            return self.view(value)
        if isinstance(value, list | tuple):
            return tuple(self.view(item) if isinstance(item, torch.Tensor) else encode_scalar(item) for item in value)
        return encode_scalar(value)

    def before_write(self, tensor: torch.Tensor) -> None:
        """Turn a weight that is about to be updated into state, of which the program gets its own, earlier copy."""
        buffer = self.view(tensor).buffer
        if self.buffers[buffer].kind not in FIXED_KINDS:
            return
        is_parameter = self.buffers[buffer].is_parameter
        self.buffers[buffer] = replace(self.buffers[buffer], kind="state", is_written_parameter=is_parameter)
        original = self.values.get(buffer)
        if original is not None and not isinstance(original, ShapeOnlyTensor):
            flat = original.detach().as_strided((self.buffers[buffer].elements,), (1,))
            self.values[buffer] = flat.clone()
            self._overwritten.append((flat, self.values[buffer]))

    def undo_writes(self) -> None:
        """Give the model's weights the values that they had before the call."""
        for tensor, earlier in self._overwritten:
            tensor.copy_(earlier)

    def with_trainable(self, graph: Graph) -> Graph:
        """Return the graph with its trainable buffers marked."""
        buffers = [replace(buffer, is_trainable=index in self.trainable) for index, buffer in enumerate(graph.buffers)]
        return replace(graph, buffers=tuple(buffers))

    def finish(self, name: str, inputs: tuple[View, ...], outputs: Iterable[torch.Tensor], output_tree: Tree) -> Graph:
        """Return the graph. An activation that the model returns as part of a cache becomes a cache buffer."""
        views = tuple(self.view(tensor) for tensor in outputs)
        for view, path in zip(views, output_tree.tensor_paths(), strict=True):
            if is_cache_path(path) and self.buffers[view.buffer].kind == "activation":
                self.buffers[view.buffer] = replace(self.buffers[view.buffer], kind="cache")
        return Graph(
            name,
            tuple(self.buffers),
            tuple(self.nodes),
            inputs,
            views,
            output_tree=output_tree,
            cache_format=self._provenance.cache_format,
            notes=self._provenance.notes,
        )
