"""`--auto-cast`, as `neuronx-cc` does it: FP32 matmuls, or all FP32 operators, run in a narrower type."""

from collections.abc import Callable

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import (
    FIXED_KINDS,
    Graph,
    Node,
    Symbol,
    View,
    flat_view,
    inherited,
    mutated_buffers,
    new_view,
    views_in,
)
from neuronscope.runtime.ir.patterns import matcher
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.settings.dtypes import LARGEST, NARROW_FLOATS


def cast(graph: Graph, mode: str, dtype: str, fp8_largest: float | None, keep: str | None = None) -> Graph:
    if mode == "none":
        return graph
    if mode == "all" and dtype != "tf32":  # Only the Tensor engine has TF32 or FP8 arithmetic.
        graph = _Caster(graph, "bf16" if dtype == "fp8_e4m3" else dtype, None, keep).everything()
    sources = ("fp32", "bf16", "fp16") if dtype == "fp8_e4m3" else ("fp32",)
    return _Caster(graph, dtype, fp8_largest if dtype == "fp8_e4m3" else None, keep).matmuls(sources)


def spare(graph: Graph, keep: str) -> Graph:
    """In a model that `--dtype` has cast, the modules to keep run and store their results in FP32."""
    assert graph.narrowed_to is not None
    is_kept, fixed = matcher(keep), mutated_buffers(graph.nodes) | reinterpreted_buffers(graph)
    kept = [node for node in graph.nodes if is_kept(node.module) and not node.is_executor_only]
    weights = {view.buffer for node in kept for view in node.operands if graph.buffers[view.buffer].kind in FIXED_KINDS}
    results = {view.buffer for node in kept for view in node.written if graph.buffers[view.buffer].kind == "activation"}
    widened = {buffer for buffer in (weights | results) - fixed if graph.buffers[buffer].dtype == graph.narrowed_to}
    return _Caster(in_fp32(graph, widened, is_kept), graph.narrowed_to, None, keep).boundaries(widened)


def reinterpreted_buffers(graph: Graph) -> set[int]:
    """Those whose bits are read as another type, which must therefore keep theirs."""
    views = (view for node in (*graph.prelude, *graph.nodes) for view in node.operands)
    return {view.buffer for view in (*views, *graph.outputs) if view.dtype != graph.buffers[view.buffer].dtype}


def in_fp32(graph: Graph, chosen: set[int], computes_wide: Callable[[str], bool]) -> Graph:
    """The chosen buffers are stored in FP32, and the operators of some modules compute in it."""

    def retype(view: View) -> View:
        return replace(view, dtype="fp32") if view.buffer in chosen else view

    def convert(node: Node) -> Node:
        node = node.with_views(retype)
        if not computes_wide(node.module) or node.is_executor_only:
            return node
        asked = node.get("dtype")
        wider = {"dtype": Symbol("dtype", "fp32")} if isinstance(asked, Symbol) and asked.name in NARROW_FLOATS else {}
        return replace(node, arguments=node.arguments | wider, widen=True)

    return replace(
        graph,
        buffers=tuple(replace(item, dtype="fp32") if at in chosen else item for at, item in enumerate(graph.buffers)),
        prelude=tuple(map(convert, graph.prelude)),
        nodes=tuple(map(convert, graph.nodes)),
        inputs=tuple(map(retype, graph.inputs)),
        outputs=tuple(map(retype, graph.outputs)),
    )


class _Caster:
    def __init__(self, graph: Graph, dtype: str, largest: float | None, keep: str | None) -> None:
        self._graph, self._dtype, self._largest = graph, dtype, largest
        self._buffers, self._is_kept = list(graph.buffers), matcher(keep)
        self._groups: list[list[Node]] = []
        self._last_writer: dict[int, int] = {}
        self._made: dict[tuple[View, int | None], View] = {}
        self._whole = {view.buffer: view for view in graph.inputs}
        self._whole |= {view.buffer: view for node in graph.nodes for view in node.outputs if view}

    def matmuls(self, sources: tuple[str, ...]) -> Graph:
        """Operands are rounded; sums stay in FP32, and results keep their type."""
        for node in self._graph.nodes:
            names = () if self._is_kept(node.module) else operator_of(node).multiplied
            chosen = {view for name in names for view in views_in(node.get(name)) if view.dtype in sources}
            self._add(self._with_casts(node, chosen - set(node.written)))
        return self._finish(self._graph.outputs)

    def everything(self) -> Graph:
        """Activations are stored narrow. Inputs, outputs and state keep their type, and convert at the edge."""
        graph = self._graph
        reinterpreted = reinterpreted_buffers(graph)
        mutated = mutated_buffers(graph.nodes)
        spared = {view.buffer for node in graph.nodes if self._is_kept(node.module) for view in node.outputs if view}
        narrowed = {
            buffer
            for buffer, entry in enumerate(graph.buffers)
            if entry.kind == "activation" and entry.dtype == "fp32" and buffer not in reinterpreted
        } - spared
        for buffer in narrowed:
            self._buffers[buffer] = replace(self._buffers[buffer], dtype=self._dtype)

        def retype(view: View) -> View:
            return replace(view, dtype=self._dtype) if view.buffer in narrowed else view

        for original in graph.nodes:
            node = original.with_views(retype)
            if self._is_kept(node.module):
                self._add(self._widened(node, narrowed) if node != original else node)
                continue
            node = replace(self._with_narrow_limits(node), widen=True) if node != original else node
            wide = {view for view in node.operands if view.dtype == "fp32" and view.shape}
            kept = mutated | reinterpreted
            self._add(
                self._with_casts(node, {view for view in wide if view.buffer not in kept and not node.is_executor_only})
            )
        outputs = []
        for view in graph.outputs:
            if view.buffer in narrowed:
                writer = self._groups[self._last_writer[view.buffer]][0]
                outputs.append(self._insert_cast(retype(view), "fp32", writer))
            else:
                outputs.append(view)
        return self._finish(tuple(outputs))

    def boundaries(self, widened: set[int]) -> Graph:
        """Casts where values enter and leave the kept modules."""
        for node in self._graph.nodes:
            if self._is_kept(node.module) and not node.is_executor_only:
                self._add(self._widened(node, {view.buffer for view in node.operands if view.dtype == self._dtype}))
            else:
                narrowed = self._with_casts(node, {view for view in node.operands if view.buffer in widened})
                self._add(replace(narrowed, widen=node.widen))
        unnamed = Node("", {})
        return self._finish(
            tuple(self._narrow(view, unnamed) if view.buffer in widened else view for view in self._graph.outputs)
        )

    def _widened(self, node: Node, narrowed: set[int]) -> Node:
        written = {view.buffer for view in node.written}

        def wide(view: View) -> View:
            is_narrow = view.buffer in narrowed and view.buffer not in written
            return self._insert_cast(view, "fp32", node) if is_narrow else view

        return replace(node.with_views(wide), widen=True)

    def _with_narrow_limits(self, node: Node) -> Node:
        """Masks are filled with FP32's lowest value, which means the lowest finite one, and must not round to -Inf."""
        limits = {sign * LARGEST["fp32"]: sign * LARGEST[self._dtype] for sign in (-1, 1)}
        scalars = {name: limits.get(value, value) for name, value in node.arguments.items() if isinstance(value, float)}
        return replace(node, arguments=node.arguments | scalars)

    def _with_casts(self, node: Node, chosen: set[View]) -> Node:
        if not chosen:
            return node
        return replace(node.with_views(lambda view: self._narrow(view, node) if view in chosen else view), widen=True)

    def _narrow(self, view: View, reader: Node) -> View:
        """A buffer is cast once for all its readers. A weight is cast whole, even if only part of it is read."""
        buffer = self._buffers[view.buffer]
        is_weight = buffer.kind in ("parameter", "constant")
        whole = flat_view(self._buffers, view.buffer) if is_weight else self._whole.get(view.buffer)
        if (
            whole is not None
            and whole.span == whole.elements == buffer.elements
            and whole.dtype == view.dtype == buffer.dtype
        ):
            return replace(view, buffer=self._cast_once(whole, reader).buffer, dtype=self._dtype)
        return self._cast_once(view, reader)

    def _cast_once(self, view: View, reader: Node) -> View:
        key = view, self._last_writer.get(view.buffer)
        if key not in self._made:
            self._made[key] = self._insert_cast(view, self._dtype, reader)
        return self._made[key]

    def _insert_cast(self, view: View, dtype: str, reader: Node) -> View:
        """It goes straight after the operator that wrote the value, where fusion makes it free."""
        fields = inherited(self._buffers, view.buffer)
        result = new_view(self._buffers, view.shape, dtype, like=view.strides, **fields)
        arguments = {"self": view, "to": dtype, "largest": self._largest}
        writer = self._last_writer.get(view.buffer)
        owner = reader if writer is None else self._groups[writer][0]
        node = Node("neuronscope.cast", arguments, (result,), module=owner.module, source=owner.source)  # type: ignore[arg-type]
        if writer is None:
            self._groups.append([node])
        else:
            self._groups[writer].append(node)
        return result

    def _add(self, node: Node) -> None:
        self._last_writer |= {view.buffer: len(self._groups) for view in node.written}
        self._groups.append([node])

    def _finish(self, outputs: tuple[View, ...]) -> Graph:
        nodes = tuple(node for group in self._groups for node in group)
        return replace(self._graph, buffers=tuple(self._buffers), nodes=nodes, outputs=outputs)
