"""The project's own serialisable graph.

A graph is a list of operators over flat buffers. Every operand is a strided `View` of a buffer, so reshapes,
transposes and slices are not operators at all, and an in-place update is simply a second write to a buffer.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import SIZE_BYTES
from neuronscope.traces.settings.workload import Workload

Shape = tuple[int, ...]


class View(Struct, frozen=True, tag="view", omit_defaults=True, gc=False):
    """A tensor: a window on a buffer. Strides and offset count elements; an axis of length 1 has stride 0."""

    buffer: int
    shape: Shape
    strides: Shape
    dtype: str
    offset: int = 0

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def distinct_elements(self) -> int:
        """Count each element once, though broadcast axes and overlapping windows visit some more often."""
        return _distinct_elements(self.shape, self.strides)

    @property
    def span(self) -> int:
        """Count the buffer's elements from the view's first to its last, gaps included."""
        return _span(self.shape, self.strides)

    @property
    def innermost_axis(self) -> int | None:
        """Return the axis whose neighbours lie closest together in memory, or None if no axis has a stride."""
        return _innermost_axis(self.strides)

    def permuted(self, order: Sequence[int]) -> "View":
        shape = tuple(self.shape[axis] for axis in order)
        strides = tuple(self.strides[axis] for axis in order)
        return replace(self, shape=shape, strides=strides)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


# A model has few layouts, and every pass asks about them, so these remember their answers.


@lru_cache(maxsize=4096)
def _span(shape: Shape, strides: Shape) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=4096)
def _distinct_elements(shape: Shape, strides: Shape) -> int:
    if 0 in shape:
        return 0
    count = span = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        span += (length - 1) * stride
        if stride:
            count = min(count * length, span)
    return count


@lru_cache(maxsize=4096)
def _innermost_axis(strides: Shape) -> int | None:
    strided_axes = [axis for axis, stride in enumerate(strides) if stride]
    return min(strided_axes, key=strides.__getitem__, default=None)


def dense_strides(shape: Shape, like: Shape | None = None) -> Shape:
    """Return strides without gaps: row-major, or with the axes in the same memory order as the strides `like`."""
    order = list(range(len(shape)))
    if like is not None:
        order.sort(key=lambda axis: -like[axis])
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        if shape[axis] != 1:
            strides[axis] = step
            step *= shape[axis]
    return tuple(strides)


def compact(view: View) -> View:
    """Return the view with each broadcast axis cut to a length of one."""
    shape = tuple(length if stride else min(length, 1) for length, stride in zip(view.shape, view.strides, strict=True))
    return replace(view, shape=shape)


class Symbol(Struct, frozen=True, tag="symbol", gc=False):
    """An argument that JSON has no type for."""

    kind: Literal["dtype", "device", "layout", "memory_format", "float", "complex"]
    name: str


Scalar = bool | int | float | str | View | Symbol | None
Argument = Scalar | tuple[Scalar, ...]
BufferKind = Literal["parameter", "constant", "state", "input", "cache", "activation"]
Trait = Literal[
    "pointwise", "random", "executor", "dynamic", "backward", "optimizer", "output", "stand-in", "recomputed", "once"
]
"""A node with the trait `output` is a read by Python, whose operands the device must deliver to the host.
A `stand-in` is timed in place of operators that spell it out, and is never executed. A `recomputed` node repeats a
forward one in the backward pass, and a node with `once` runs only for the last of a step's batches."""

FIXED_KINDS = ("parameter", "constant")
"""Buffers of these kinds are known before any call."""
PERSISTENT_KINDS = ("state", "cache")
"""Buffers of these kinds are updated in place, and stay on the device between calls."""


class Buffer(Struct, frozen=True, omit_defaults=True, gc=False):
    """A flat block of memory. Views refer to it by its position in `Graph.buffers`."""

    kind: BufferKind
    elements: int
    dtype: str
    name: str = ""
    origin: int | None = None
    """The buffer is a cast, quantized, folded or sharded form of this parameter."""
    stored_bits: float | None = None
    """A quantized buffer takes this many bits for each element, scales included."""
    stored_as: str | None = None
    """A quantized buffer has this one of `storage.FORMATS`. A parameter has one if it ships pre-quantized."""
    is_trainable: bool = False
    optimizer: str | None = None
    """If a training loop chose an optimizer for this weight, this is its name, or `none`."""
    purpose: Literal["gradients", "optimizer state", "saved activations"] | None = None
    is_written_parameter: bool = False
    """The buffer is a parameter that the model updates in a call, which makes its kind `state`."""
    fan_in: int | None = None
    """If the buffer is the weight of a linear layer or a convolution, each output sums over this many inputs."""

    @property
    def is_parameter(self) -> bool:
        return self.kind == "parameter" or self.is_written_parameter

    @property
    def element_bytes(self) -> float:
        return SIZE_BYTES[self.dtype] if self.stored_bits is None else self.stored_bits / 8

    @property
    def size_bytes(self) -> int:
        return round(self.elements * self.element_bytes)


def views_in(argument: Argument) -> tuple[View, ...]:
    """Return the tensors in an argument, which may be one tensor, a list, or neither."""
    if isinstance(argument, View):
        return (argument,)
    if isinstance(argument, tuple):
        return tuple(item for item in argument if isinstance(item, View))
    return ()


class Declared(Struct, frozen=True, omit_defaults=True, gc=False):
    """What the user says of an operator that has no cost rule here."""

    engine: str
    flops: int | None = None
    size_bytes: int | None = None
    processors: int | None = None
    """An operator written in C++ runs on this many of the GpSimd engine's processors."""


class Blocks(Struct, frozen=True, gc=False):
    """The static shape of a matmul with experts: `count` blocks of `rows` rows, each of which meets one expert."""

    count: int
    rows: int
    is_chosen: bool
    """The routing chooses each block's expert. Otherwise there is a block for every expert."""
    gathers: bool = False
    """Each block fetches its rows by index, as the first matmul of a layer's experts does in a long prefill."""
    scatters: bool = False
    """Each block writes its results back by index, as the last one does."""


class Gradient(Struct, frozen=True):
    """What a backward operator computes. The numbers are positions among the forward operator's operands."""

    forward: "Node"
    wanted: tuple[int, ...]
    saved: tuple[int, ...]


class Node(Struct, frozen=True, omit_defaults=True, dict=True):
    """One call of an operator."""

    op: str
    """The operator's name has its namespace, as in `aten.add`."""
    arguments: dict[str, Argument]
    """Arguments have their names from the operator's schema. Those left at their default are absent."""
    outputs: tuple[View | None, ...] = ()
    """There is a view for each result that is a new buffer."""
    overload: str = "default"
    mutates: tuple[str, ...] = ()
    """The operator updates these arguments in place."""
    module: str = ""
    source: str = ""
    traits: tuple[Trait, ...] = ()
    result: str | None = None
    """Python read this value from the operator during capture. A call that gives another took another path."""
    widen: bool = False
    """The operator computes in FP32 whatever its operands' types, and rounds the result to the output's type."""
    multiplies_as: str | None = None
    """If both sides of the operator's matmuls are quantized, they are multiplied in this type."""
    unique_share: float = 1.0
    """This share of a rank's work is neither padding nor repeated by another rank."""
    blocks: Blocks | None = None
    """A matmul with experts is padded to these blocks, on a core that needs static shapes."""
    window: int | None = None
    """Attention's mask is causal, and lets each query see at most this many keys."""
    cached_keys: int = 0
    """Attention's mask is causal, and this many keys come before that of the first query."""

    declared: Declared | None = None
    host_reason: str | None = None
    """If the operator falls back to the host, this says why."""
    frozen: tuple[int, ...] = ()
    """The operands at these positions get no gradient, as under `no_grad` or after `detach`."""
    gradient: Gradient | None = None
    seed: int | None = None
    """A random operator has a seed if it must draw the same numbers when it is run again."""
    checkpoint: int | None = None
    """Operators with the same number ran inside one call that the model itself checkpoints."""
    stage: int = 0
    """In a training step, the operator runs on this stage of the pipeline."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        """Return an argument, or `default` if it is absent or None."""
        value = self.arguments.get(name)
        return default if value is None else value

    @cached_property
    def operands(self) -> tuple[View, ...]:
        views = []
        for argument in self.arguments.values():
            if isinstance(argument, View):
                views.append(argument)
            elif isinstance(argument, tuple):
                views += views_in(argument)
        return tuple(views)

    @cached_property
    def written(self) -> tuple[View, ...]:
        """Return the new results, and then the operands that are updated in place."""
        views = [view for view in self.outputs if view is not None]
        for name in self.mutates:
            views += views_in(self.arguments[name])
        return tuple(views)

    @property
    def operand_names(self) -> list[str]:
        """Name the argument that each of `operands` belongs to."""
        return [name for name, argument in self.arguments.items() for _ in views_in(argument)]

    @property
    def output(self) -> View:
        return self.written[0]

    @property
    def is_executor_only(self) -> bool:
        """Guards, assertions and the like serve the executor; they are no part of what the device runs."""
        return self.result is not None or "executor" in self.traits

    def with_views(self, change: Callable[[View], View], **fields: Any) -> "Node":
        """Return a copy with `change` applied to each operand and output, and with any other fields replaced."""
        arguments = dict(self.arguments)
        for name, argument in self.arguments.items():
            if isinstance(argument, View):
                arguments[name] = change(argument)
            elif isinstance(argument, tuple) and View in map(type, argument):
                arguments[name] = tuple([change(item) if isinstance(item, View) else item for item in argument])
        outputs = tuple([None if view is None else change(view) for view in self.outputs])
        return replace(self, arguments=arguments, outputs=outputs, **fields)

    def with_buffers(self, renamed: dict[int, int]) -> "Node":
        """Return the node with some of its buffers exchanged for others. One that uses none of them is not copied."""
        if not any(view.buffer in renamed for view in (*self.operands, *self.written)):
            return self
        return self.with_views(lambda view: replace(view, buffer=renamed.get(view.buffer, view.buffer)))


Copies = Callable[[Node], int]
"""Where repeated layers are left out of a graph, this counts the nodes that one with matmuls stands for."""


def one_copy(_node: Node) -> int:
    return 1


class Tree(Struct, frozen=True, omit_defaults=True):
    """The Python structure around a call's tensors."""

    kind: Literal["tensor", "value", "opaque", "tuple", "list", "dict", "object"]
    children: tuple["Tree", ...] = ()
    keys: tuple[str | int, ...] = ()
    value: Scalar = None
    type_name: str = ""

    def tensor_paths(self, prefix: str = "") -> Iterator[str]:
        """Yield the path to each tensor in order, such as `hidden_states[0]`."""
        if self.kind == "tensor":
            yield prefix
        for index, child in enumerate(self.children):
            yield from child.tensor_paths(self.child_path(prefix, index))

    def child_path(self, prefix: str, index: int) -> str:
        if self.keys:
            return f"{prefix}.{self.keys[index]}".lstrip(".")
        return f"{prefix}[{index}]"


class Graph(Struct, frozen=True, omit_defaults=True):
    """One call of a model, as its operators in the order in which they ran."""

    name: str
    buffers: tuple[Buffer, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    input_tree: Tree = Tree("dict")
    """The input tree holds the call's arguments by name."""
    output_tree: Tree = Tree("tuple")
    positional: tuple[str, ...] = ()
    """The arguments of these names may be passed by position."""
    workload: Workload = Workload()
    microbatches: int = 1
    """If there are several, the graph is that of one microbatch, and a call runs it this many times."""
    batched_inputs: tuple[int, ...] = ()
    """A call divides the inputs at these positions into microbatches, along their first axis."""
    prelude: tuple[Node, ...] = ()
    """These operators work only on constants, and run once when the program is loaded."""
    narrowed_to: str | None = None
    """`--dtype` loaded the model in this 16-bit type."""
    cache_format: str | None = None
    """The model's checkpoint asks for its KV cache in this one of `storage.FORMATS`."""
    clips_gradients: bool = True
    """A training step clips its gradients by their norm, unless it is that of a user's loop that does not."""
    notes: tuple[Note, ...] = ()

    @property
    def call_shapes(self) -> list[Shape]:
        """Return the shapes of the inputs of a whole call, with all its microbatches."""
        return [
            (view.shape[0] * self.microbatches, *view.shape[1:]) if index in self.batched_inputs else view.shape
            for index, view in enumerate(self.inputs)
        ]

    @property
    def delivered(self) -> tuple[View, ...]:
        """Return the outputs, and then the other results that Python reads."""
        return (*self.outputs, *(view for node in self.nodes if "output" in node.traits for view in node.operands))

    def noting(self, *notes: Note) -> "Graph":
        """Return a copy with these notes added."""
        return replace(self, notes=(*self.notes, *notes))


def new_view(buffers: list[Buffer], shape: Shape, dtype: str, like: Shape | None = None, **fields: Any) -> View:
    """Add an activation to `buffers`, and return a dense view of all of it."""
    buffers.append(Buffer("activation", prod(shape), dtype, **fields))
    return View(len(buffers) - 1, shape, dense_strides(shape, like), dtype)


def flat_view(buffers: Sequence[Buffer], buffer: int) -> View:
    """Return a view of all of a buffer, as a vector."""
    shape = (buffers[buffer].elements,)
    return View(buffer, shape, dense_strides(shape), buffers[buffer].dtype)


def plain_name(op: str) -> str:
    """Return an operator's name as users know it.

    PyTorch records softmax as `_softmax`, and layer_norm sometimes as `native_layer_norm`.
    """
    return re.sub(r"(?<=\.)(_|native_)+|_$", "", op)


def origin_of(buffers: Sequence[Buffer], buffer: int) -> int | None:
    """Return the parameter that a buffer is, or is a form of. Return None if there is none."""
    return buffer if buffers[buffer].is_parameter else buffers[buffer].origin


def inherited(buffers: Sequence[Buffer], buffer: int) -> dict[str, Any]:
    """Return the fields that a cast, slice or other form of a buffer takes from it."""
    source = buffers[buffer]
    return {
        "name": source.name,
        "stored_bits": source.stored_bits,
        "stored_as": source.stored_as,
        "origin": origin_of(buffers, buffer),
    }


def mutated_buffers(nodes: Iterable[Node]) -> set[int]:
    """Return the buffers that any of the operators updates in place."""
    return {view.buffer for node in nodes for name in node.mutates for view in views_in(node[name])}
