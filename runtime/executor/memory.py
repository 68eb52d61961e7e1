"""The tensors behind a graph's buffers."""

from collections.abc import Iterable, Sequence

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.ir.graph import Buffer, View

Tensors = list[torch.Tensor]


def has_layout(tensor: torch.Tensor, view: View) -> bool:
    strides = zip(view.shape, tensor.stride(), view.strides, strict=True)
    is_plain = tensor.dtype == TORCH_DTYPES[view.dtype] and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and all(length == 1 or given == wanted for length, given, wanted in strides)


class Memory:
    def __init__(
        self, buffers: Sequence[Buffer], varying: set[int], tensors: dict[int, dict[int, torch.Tensor]]
    ) -> None:
        """`tensors` holds, by buffer and rank, a tensor that starts at the buffer's first element."""
        self._buffers, self._varying, self._tensors = buffers, varying, tensors

    def copy(self) -> "Memory":
        return Memory(self._buffers, self._varying, dict(self._tensors))

    def copy_to_ranks(self, buffers: Iterable[int], ranks: int) -> None:
        """Give each rank its own copy of those of `buffers` that the ranks will update in different ways.

        A weight or an input arrives as one tensor, which rank 0 keeps.
        """
        for buffer in self._varying.intersection(buffers):
            by_rank = self._tensors[buffer]
            whole = by_rank[0].as_strided((self._buffers[buffer].elements,), (1,))
            for rank in range(1, ranks):
                by_rank[rank] = whole.clone()

    def free(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            del self._tensors[buffer]

    def load(self, view: View, rank: int = 0) -> torch.Tensor:
        base, dtype = self._tensors[view.buffer][rank if view.buffer in self._varying else 0], TORCH_DTYPES[view.dtype]
        if base.dtype != dtype:
            offset = int(base.storage_offset()) * base.itemsize // dtype.itemsize
            base = torch.empty(0, dtype=dtype).set_(base.untyped_storage(), offset, (0,), (1,))
        # An axis of length 1 may have any stride. Some kernels insist on the one that a dense tensor would have.
        strides, step = list(view.strides), 1
        for axis in reversed(range(len(strides))):
            if view.shape[axis] == 1:
                strides[axis] = step
            step = max(strides[axis] * view.shape[axis], 1)
        return base.as_strided(view.shape, strides, base.storage_offset() + view.offset)

    def store(self, view: View, tensor: torch.Tensor, rank: int = 0) -> None:
        """A result is adopted as it is if it has the recorded type and layout, and is converted if not."""
        by_rank = self._tensors.setdefault(view.buffer, {})
        if has_layout(tensor, view):
            by_rank[rank] = tensor
        else:
            by_rank[rank] = torch.empty(self._buffers[view.buffer].elements, dtype=TORCH_DTYPES[view.dtype])
            self.load(view, rank).copy_(tensor)
