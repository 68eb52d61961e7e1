"""One graph in the making, and what each operator adds to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from neuronscope.runtime.executor.kernels import digest, run_as_eager
from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences import pytorch as torch_private
from neuronscope.runtime.fences.pytorch import OpInfo
from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder
from neuronscope.runtime.frontends.pytorch.declared import declared_for
from neuronscope.runtime.frontends.pytorch.locations import Locations
from neuronscope.runtime.frontends.pytorch.shape_only import ShapeRunner, UnknownValueError, attention_layout
from neuronscope.runtime.ir.graph import Graph, Node, Trait, View

_TRAITS: dict[str, Trait] = {
    "pointwise": "pointwise",
    "nondeterministic_seeded": "random",
    "dynamic_output_shape": "dynamic",
}
_detached = WeakIdKeyDictionary()


class Recording:
    def __init__(
        self, builder: GraphBuilder, *, watching: bool = False, shapes: ShapeRunner | None = None, trains: bool = False
    ) -> None:
        self.builder = builder
        self.locations = Locations(builder)
        self.shapes = shapes
        self.watching = watching
        """The user's own program is running: its results must not change, and a failure to record must not stop it."""
        self.failure: Exception | None = None
        self.trains = trains
        self.number = 0
        """Its place among the calls and stretches of a profile."""
        self.on_backward: Callable[[list[torch.Tensor], bool], None] | None = None
        """It is given the losses, and whether their graph is retained."""
        self.graph: Graph | None = None
        self.companions: list[Recording] = []
        """Earlier ones that ran inside an `autograd.Function`, where autograd leaves no trail to them."""
        self.is_checkpointed = False
        self.retract: Callable[[], None] = lambda: None
        """Takes its graph out of the profile again, when that turns out to be part of a training step."""

    @staticmethod
    def stop_gradient(tensor: torch.Tensor) -> None:
        _detached[tensor] = True

    def _frozen(self, operands: list[torch.Tensor]) -> tuple[int, ...]:
        if not (self.trains or self.watching):
            return ()
        is_off = not torch.is_grad_enabled() and not torch_private.in_autograd_function()
        return tuple(at for at, tensor in enumerate(operands) if is_off or (_detached and tensor in _detached))

    def run(self, func: Any, info: OpInfo, named: dict[str, Any]) -> Any:
        if self.shapes is not None:
            result = self.shapes.run(func, info, named)
        else:
            result = func(**named) if self.watching else run_as_eager(func, info.name, named)
        if info.name == "aten.scaled_dot_product_attention" and not isinstance(result, torch_private.ShapeOnlyTensor):
            strides = attention_layout(named["query"], tuple(result.shape))
            result = result.new_empty_strided(result.shape, strides).copy_(result)
        return result

    def fail(self, error: Exception) -> None:
        if not self.watching:
            raise error
        self.failure = error

    def before(self, info: OpInfo, named: dict[str, Any]) -> None:
        for tensor in tensors_in(named.get(name) for name in _mutated(info, named)):
            self.builder.before_write(tensor)

    def after(self, info: OpInfo, named: dict[str, Any], result: Any) -> None:
        builder = self.builder
        results = list(result) if isinstance(result, list | tuple) else [result]
        if info.name == "aten.resize_":
            return self._resized(named["self"])
        if "out" in info.mutates:
            self._resized(named["out"])
        if info.is_view:
            for tensor in tensors_in(named.values()):
                if not builder.knows_storage(tensor):
                    builder.view(tensor)
            if _detached and any(tensor in _detached for tensor in tensors_in(named.values())):
                _detached.update((tensor, True) for tensor in tensors_in(results))
            return None
        arguments = {name: builder.encode(value) for name, value in named.items()}
        outputs = tuple(
            builder.allocate(item) if is_new else None
            for item, is_new in [
                (item, isinstance(item, torch.Tensor) and not builder.knows_storage(item)) for item in results
            ]
        )
        read = [item for item in results if isinstance(item, bool | int | float | complex)]
        traits = tuple(trait for tag, trait in _TRAITS.items() if tag in info.tags and _has_trait(tag, info, named))
        mutates = _mutated(info, named)
        if result is None and not mutates:
            traits = ("executor",)
        if any(outputs) or mutates or read or result is None:
            fields: dict[str, Any] = {
                "overload": info.overload,
                "mutates": mutates,
                "traits": traits,
                "declared": declared_for(info, named),
            }
            fields["frozen"] = self._frozen(tensors_in(named.values()))
            self.add(info.name, arguments, outputs, result=repr(read) if read else None, **fields)
        return None

    def add(self, op: str, arguments: dict[str, Any], outputs: tuple[View | None, ...] = (), **fields: Any) -> None:
        where = self.locations
        self.builder.nodes.append(Node(op, arguments, outputs, module=where.module, source=where.source, **fields))

    def _resized(self, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and self.builder.find(tensor) is None:
            view = self.builder.allocate(tensor)
            self.add("aten.empty", {"size": view.shape}, (view,), overload="memory_format")

    def literal(self, tensor: torch.Tensor) -> None:
        """`torch.tensor(...)` makes a fresh tensor on each call, which the model may then update."""
        constant: View = self.builder.view(tensor if self.watching else tensor.clone())
        if not self.watching:
            self.add("aten.clone", {"self": constant}, (self.builder.allocate(tensor),))

    def guard(self, tensor: torch.Tensor) -> None:
        if self.watching:
            return
        if self.shapes is not None and self.shapes.is_unknown(tensor):
            raise UnknownValueError("reads the value of a tensor")
        self.add("neuronscope.digest", {"self": self.builder.view(tensor)}, result=repr([digest(tensor)]))


def _has_trait(tag: str, info: OpInfo, named: dict[str, Any]) -> bool:
    """A tag covers every use of an operator, but attention is random only with dropout, and so on."""
    if tag == "nondeterministic_seeded" and ("dropout_p" in info.argument_names or "dropout" in named):
        return bool(named.get("dropout_p") or (named.get("dropout") and named.get("train")))
    if tag == "dynamic_output_shape" and info.name in ("aten.one_hot", "aten.repeat_interleave"):
        return named.get("num_classes", -1) == -1 and named.get("output_size") is None
    if tag == "dynamic_output_shape" and info.name == "aten.index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(named["indices"]))
    return True


def _mutated(info: OpInfo, named: dict[str, Any]) -> tuple[str, ...]:
    if info.is_view:
        return ()
    # The schemas of the norms do not say that they update their running statistics.
    if named.get("running_mean") is not None and (named.get("training") or named.get("use_input_stats")):
        return "running_mean", "running_var"
    return tuple(name for name in info.mutates if named.get(name) is not None)
