"""Record the calls that a pipeline makes to its models. Each distinct one is captured, and answered with zeros."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.call import Captured, capture
from neuronscope.runtime.ir.chain import Link
from neuronscope.traces.settings.workload import Workload


class _Named(torch.nn.Module):
    """One method of a component, under the component's name, with which the paths of its modules then start."""

    def __init__(self, name: str, model: torch.nn.Module, method: str) -> None:
        super().__init__()
        self.add_module(name, model)
        self._method = getattr(model, method)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)


class _Seen(NamedTuple):
    position: int
    captured: Captured


class Rehearsal:
    """The links and the calls of a pipeline so far. Two sets of cores share any call on `split_batch` samples."""

    def __init__(
        self, models: dict[str, torch.nn.Module], split_batch: int | None, progress: Callable[[str], None]
    ) -> None:
        self.links: list[Link] = []
        self.calls: list[int] = []
        self._models = models
        self._split_batch = split_batch
        self._progress = progress
        self._seen: dict[str, _Seen] = {}

    def call(self, name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a method of the named component."""
        live: trees.Live = {}
        # The order of the keywords is no part of what is called.
        tensors, tree = trees.flatten((args, dict(sorted(kwargs.items()))), live)
        first = args[0] if args else kwargs.get("hidden_states")
        is_listed = isinstance(first, list)  # Samples that may differ in size come as a list.
        batch = len(first) if isinstance(first, list) else _batch_of(tensors)
        copies = 2 if batch == self._split_batch and not is_listed else 1
        key = repr((name, method, tree, [(tensor.shape, tensor.dtype) for tensor in tensors]))
        if key not in self._seen:
            self._progress(f"Capturing {name}")
            own = (tensor[: batch // copies] if tensor.shape[:1] == (batch,) else tensor for tensor in tensors)
            own_args, own_kwargs = trees.rebuild(tree, own, live)
            captured = capture(_Named(name, self._models[name], method), own_args, own_kwargs, shape_only=True)
            tokens = [tensor.shape[1] for tensor in tensors if tensor.ndim == 2 and tensor.dtype == torch.int64]
            graph = replace(
                captured.graph,
                name=name if method == "__call__" else f"{name}.{method}",
                workload=Workload(batch=batch // copies, seq=tokens[0] if tokens else None),
            )
            self._seen[key] = _Seen(len(self.links), captured)
            self.links.append(Link(graph, name, copies))
        position, captured = self._seen[key]
        self.calls.append(position)
        return _zero_result(captured, copies)


def _batch_of(tensors: list[torch.Tensor]) -> int:
    """Return the first axis of the largest input among those with the most axes, which holds the samples."""
    return max(tensors, key=lambda tensor: (tensor.ndim, tensor.numel())).shape[0]


def _zero_result(captured: Captured, copies: int) -> Any:
    """Return what the captured call returns, with zeros for its values, and with the batches of all copies."""
    zeros = []
    for view in captured.graph.outputs:
        shape = (view.shape[0] * copies, *view.shape[1:]) if view.shape else ()
        zeros.append(torch.zeros(shape, dtype=TORCH_DTYPES[view.dtype]))
    return trees.rebuild(captured.graph.output_tree, iter(zeros), captured.live)
