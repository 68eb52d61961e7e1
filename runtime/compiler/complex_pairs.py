"""Run products of complex numbers, such as rotary embeddings, on pairs of real ones, which any device has.

A complex tensor already lies in memory as such pairs, so only its views and its operators change. Operators that pass
complex values to one another are rewritten together or not at all. A product between two FFTs thus stays with them.
"""

from collections import defaultdict

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Buffer, Graph, Node, Symbol, View, new_view
from neuronscope.traces.notes import Note

_COMPLEX = "complex64"
_REAL = "fp32"
_PRODUCTS = ("aten.mul", "aten.mul_")
_CONSTRUCTORS = ("aten.polar", "aten.complex")
_ON_BOTH_PARTS = ("aten.add", "aten.sub", "aten.neg", "aten.clone", "aten.index", "aten.index_select", "aten.cat")
"""These operators treat the real and the imaginary parts alike, and never mix them."""


def as_real_pairs(graph: Graph) -> Graph:
    """Rewrite each chain of complex operators that has a product, if all its operators have a real form."""
    positions: set[int] = set()
    for chain in _chains(graph):
        nodes = [graph.nodes[position] for position in chain]
        if all(map(_has_real_form, nodes)) and any(node.op in _PRODUCTS for node in nodes):
            positions |= chain
    if not positions:
        return graph
    buffers = list(graph.buffers)
    rewritten: list[Node] = []
    for position, node in enumerate(graph.nodes):
        rewritten += _RealForm(node, buffers).nodes if position in positions else [node]
    note = Note(
        "Complex products, such as a rotary embedding's, run as pairs of real numbers. AWS's compiler refuses "
        "complex values (EVRF004), so a port to Neuron must write them that way too."
    )
    return replace(graph, buffers=tuple(buffers), nodes=tuple(rewritten)).noting(note)


def _chains(graph: Graph) -> list[set[int]]:
    """Group the positions of the nodes that are joined by complex values which the call computes."""
    chain_of: dict[int, set[int]] = {}
    users: dict[int, list[int]] = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        complex_buffers = {view.buffer for view in (*node.operands, *node.written) if view.dtype == _COMPLEX}
        if not complex_buffers or node.is_executor_only:
            continue
        chain = {position}
        for buffer in complex_buffers:
            if graph.buffers[buffer].kind not in FIXED_KINDS:
                if users[buffer]:
                    chain |= chain_of[users[buffer][-1]]
                users[buffer].append(position)
        chain_of |= dict.fromkeys(chain, chain)
    return [chain for position, chain in chain_of.items() if position == min(chain)]


def _has_real_form(node: Node) -> bool:
    if node.host_reason or "out" in node.arguments or "dynamic" in node.traits or node.output.dtype != _COMPLEX:
        return False
    if node.op in _PRODUCTS or node.op in _CONSTRUCTORS:
        return all(view.dtype in (_COMPLEX, _REAL) or _is_python_number(view) for view in node.operands)
    if node.op not in _ON_BOTH_PARTS or isinstance(node.get("alpha"), Symbol):
        return False
    values = [node[name] for name in ("self", "other") if name in node.arguments] or node["tensors"]
    return all(_is_complex_tensor(value) and value.elements for value in values)


def _is_python_number(view: View) -> bool:
    return view.dtype in ("fp64", "int64") and not view.shape


def _is_complex_tensor(value: Argument) -> bool:
    return isinstance(value, View) and value.dtype == _COMPLEX


def _pairs(view: View) -> View:
    """Return a complex view as a real one with a last axis of two. Any other view is returned as it is."""
    if view.dtype != _COMPLEX:
        return view
    strides = (*(2 * stride for stride in view.strides), 1)
    return View(view.buffer, (*view.shape, 2), strides, _REAL, 2 * view.offset)


def _parts(value: Argument) -> tuple[Argument, Argument | None]:
    """Return the real and the imaginary part of a tensor or a number. A real one has no imaginary part."""
    if isinstance(value, Symbol) and value.kind == "complex":
        return complex(value.name).real, complex(value.name).imag
    if not isinstance(value, View) or value.dtype != _COMPLEX:
        return value, None
    pairs = _pairs(value)
    real = replace(pairs, shape=value.shape, strides=pairs.strides[:-1])
    return real, replace(real, offset=real.offset + 1)


class _RealForm:
    """The real operators that replace one complex operator."""

    def __init__(self, node: Node, buffers: list[Buffer]) -> None:
        self._node = node
        self._buffers = buffers
        self._frozen_buffers = {node.operands[position].buffer for position in node.frozen}
        self.nodes: list[Node] = []
        if not node.mutates:
            result = buffers[node.output.buffer]
            buffers[node.output.buffer] = replace(result, elements=2 * result.elements, dtype=_REAL)

        if node.op in _PRODUCTS:
            self._join(*self._product(node["self"], node["other"]))
        elif node.op == "aten.polar":
            cosine, sine = (self._apply(op, node["angle"]) for op in ("aten.cos", "aten.sin"))
            self._join(self._apply("aten.mul", cosine, node["abs"]), self._apply("aten.mul", sine, node["abs"]))
        elif node.op == "aten.complex":
            self._join(self._broadcast(node["real"]), self._broadcast(node["imag"]))
        else:
            self._on_both_parts()

    def _product(self, left: View, right: Argument) -> tuple[View, View]:
        """(a + bi)(c + di) is (ac - bd) + (ad + bc)i."""
        factors = (left, right) if _is_complex_tensor(left) or not isinstance(right, View) else (right, left)
        (a, b), (c, d) = map(_parts, factors)
        real = self._apply("aten.mul", a, c)
        if d is None:
            return real, self._apply("aten.mul", b, c)
        imaginary = self._apply("aten.mul", a, d)
        if b is None:
            return real, imaginary
        real = self._apply("aten.sub", real, self._apply("aten.mul", b, d))
        return real, self._apply("aten.add", imaginary, self._apply("aten.mul", b, c))

    def _on_both_parts(self) -> None:
        node = self._node.with_views(_pairs)
        arguments = {name: value for name, value in node.arguments.items() if name != "memory_format"}
        if "dim" in arguments:  # Counted from the end, it would now be one axis out.
            arguments["dim"] = node["dim"] % len(self._node.output.shape)
        self.nodes.append(replace(node, arguments=arguments))

    def _broadcast(self, view: View) -> View:
        shape = self._node.output.shape
        return replace(view, shape=shape, strides=(0,) * (len(shape) - len(view.shape)) + view.strides)

    def _apply(self, op: str, first: Argument, second: Argument = None) -> View:
        """Add an element-wise operator, whose result has the shape of the complex one."""
        assert isinstance(first, View)
        output = self._node.output
        result = new_view(self._buffers, output.shape, _REAL, like=output.strides)
        arguments: dict[str, Argument] = {"self": self._broadcast(first)}
        if second is not None:
            arguments["other"] = second
        overload = "default" if second is None else "Tensor"
        self._add(Node(op, arguments, (result,), overload, traits=("pointwise",)))
        return result

    def _join(self, real: View, imaginary: View) -> None:
        """Interleave the two parts in the complex operator's result."""
        target = _pairs(self._node.output)
        joined = new_view(self._buffers, target.shape, _REAL) if self._node.mutates else target
        self._add(Node("aten.stack", {"tensors": (real, imaginary), "dim": -1}, (joined,)))
        if self._node.mutates:
            self._add(Node("aten.copy_", {"self": target, "src": joined}, (None,), mutates=("self",)))

    def _add(self, node: Node) -> None:
        frozen = tuple(index for index, view in enumerate(node.operands) if view.buffer in self._frozen_buffers)
        self.nodes.append(replace(node, module=self._node.module, source=self._node.source, frozen=frozen))
