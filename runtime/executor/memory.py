"""The tensors behind a graph's buffers."""

from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.ir.graph import Buffer, View

Tensors = list[torch.Tensor]


def has_layout(tensor: torch.Tensor, view: View) -> bool:
    """Return whether a tensor has the view's type and strides, so that it can serve as the view without a copy."""
    if tensor.dtype != TORCH_DTYPES[view.dtype] or tensor.is_conj() or tensor.is_neg():
        return False
    axes = zip(view.shape, tensor.stride(), view.strides, strict=True)
    return all(length == 1 or given == wanted for length, given, wanted in axes)


class Memory:
    """The live buffers of an execution. A `varying` buffer has a tensor for each rank, and all ranks share the rest."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        varying: AbstractSet[int] = frozenset(),
        tensors: dict[int, dict[int, torch.Tensor]] | None = None,
    ) -> None:
        self._buffers = buffers
        self._varying = varying
        self._tensors = dict(tensors or {})
        """For each buffer and rank, this holds a tensor that starts at the buffer's first element."""

    def copy(self) -> "Memory":
        """Return a memory that shares these tensors, but gains and frees buffers on its own."""
        return Memory(self._buffers, self._varying, self._tensors)

    def store_values(self, values: dict[int, torch.Tensor]) -> None:
        """Store the weights, constants and state that were captured, each in its buffer's type.

        The types differ for the weights of a model that was cast, in the modules that are spared from the cast.
        """
        for buffer, value in values.items():
            entry = self._buffers[buffer]
            dtype = TORCH_DTYPES[entry.dtype]
            tensor = value.detach()
            # A trainable weight is copied too, so that training leaves the model as it is.
            if tensor.dtype != dtype or entry.is_trainable:
                tensor = tensor.as_strided((entry.elements,), (1,)).to(dtype, copy=True)
            self._tensors[buffer] = {0: tensor}

    def copy_to_ranks(self, buffers: Iterable[int], ranks: int) -> None:
        """Give each rank its own copy of those of `buffers` that the ranks will update in different ways.

        A weight or an input arrives as one tensor, which rank 0 keeps.
        """
        for buffer in buffers:
            if buffer in self._varying:
                by_rank = self._tensors[buffer]
                whole = by_rank[0].as_strided((self._buffers[buffer].elements,), (1,))
                for rank in range(1, ranks):
                    by_rank[rank] = whole.clone()

    def free(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            del self._tensors[buffer]

    def load(self, view: View, rank: int = 0) -> torch.Tensor:
        """Return the view as a tensor that shares the buffer's memory."""
        base = self._tensors[view.buffer][rank if view.buffer in self._varying else 0]
        dtype = TORCH_DTYPES[view.dtype]
        if base.dtype != dtype:  # The view reads the buffer's bits as another type.
            offset = int(base.storage_offset()) * base.itemsize // dtype.itemsize
            base = torch.empty(0, dtype=dtype).set_(base.untyped_storage(), offset, (0,), (1,))
        # An axis of length 1 may have any stride. Some kernels insist on the one that a dense tensor would have.
        strides = list(view.strides)
        dense_stride = 1
        for axis in reversed(range(len(strides))):
            if view.shape[axis] == 1:
                strides[axis] = dense_stride
            dense_stride = max(strides[axis] * view.shape[axis], 1)
        return base.as_strided(view.shape, strides, base.storage_offset() + view.offset)

    def store(self, view: View, tensor: torch.Tensor, rank: int = 0) -> None:
        """A result is adopted as it is if it has the recorded type and layout, and is converted if not."""
        by_rank = self._tensors.setdefault(view.buffer, {})
        if has_layout(tensor, view):
            by_rank[rank] = tensor
        else:
            by_rank[rank] = torch.empty(self._buffers[view.buffer].elements, dtype=TORCH_DTYPES[view.dtype])
            self.load(view, rank).copy_(tensor)
