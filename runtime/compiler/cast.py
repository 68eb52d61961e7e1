"""`--auto-cast`, as `neuronx-cc` does it: FP32 matmuls, or all FP32 operators, run in a narrower type."""

from collections.abc import Callable

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import (
    FIXED_KINDS,
    Argument,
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
    """Cast the operands of matmuls to `dtype` or, if `mode` is `all`, cast everything. Modules in `keep` are spared."""
    if mode == "none":
        return graph
    is_fp8 = dtype == "fp8_e4m3"
    # Only the Tensor engine has TF32 or FP8 arithmetic. The other operators stay in FP32 or use BF16, respectively.
    if mode == "all" and dtype != "tf32":
        graph = _Caster(graph, "bf16" if is_fp8 else dtype, keep).cast_everything()
    if is_fp8:
        return _Caster(graph, dtype, keep, largest=fp8_largest).cast_matmuls(("fp32", "bf16", "fp16"))
    return _Caster(graph, dtype, keep).cast_matmuls(("fp32",))


def keep_in_fp32(graph: Graph, keep: str) -> Graph:
    """In a model that `--dtype` has cast, make the modules in `keep` compute and store their results in FP32."""
    assert graph.narrowed_to is not None
    is_kept = matcher(keep)
    used: set[int] = set()
    for node in graph.nodes:
        if is_kept(node.module) and not node.is_executor_only:
            used.update(view.buffer for view in node.operands if graph.buffers[view.buffer].kind in FIXED_KINDS)
            used.update(view.buffer for view in node.written if graph.buffers[view.buffer].kind == "activation")
    unchangeable = mutated_buffers(graph.nodes) | reinterpreted_buffers(graph)
    widened = {buffer for buffer in used - unchangeable if graph.buffers[buffer].dtype == graph.narrowed_to}
    return _Caster(in_fp32(graph, widened, is_kept), graph.narrowed_to, keep).cast_boundaries(widened)


def reinterpreted_buffers(graph: Graph) -> set[int]:
    """Return the buffers whose bits are read as another type, and which must therefore keep their own type."""
    views = [view for node in (*graph.prelude, *graph.nodes) for view in node.operands]
    views += graph.outputs
    return {view.buffer for view in views if view.dtype != graph.buffers[view.buffer].dtype}


def in_fp32(graph: Graph, chosen: set[int], computes_wide: Callable[[str], bool]) -> Graph:
    """Store the `chosen` buffers in FP32, and compute in it in the modules for which `computes_wide` holds."""

    def retype(view: View) -> View:
        return replace(view, dtype="fp32") if view.buffer in chosen else view

    def convert(node: Node) -> Node:
        node = node.with_views(retype)
        if not computes_wide(node.module) or node.is_executor_only:
            return node
        arguments = dict(node.arguments)
        requested = node.get("dtype")
        if isinstance(requested, Symbol) and requested.name in NARROW_FLOATS:
            arguments["dtype"] = Symbol("dtype", "fp32")
        return replace(node, arguments=arguments, widen=True)

    buffers = list(graph.buffers)
    for buffer in chosen:
        buffers[buffer] = replace(buffers[buffer], dtype="fp32")
    return replace(
        graph,
        buffers=tuple(buffers),
        prelude=tuple(map(convert, graph.prelude)),
        nodes=tuple(map(convert, graph.nodes)),
        inputs=tuple(map(retype, graph.inputs)),
        outputs=tuple(map(retype, graph.outputs)),
    )


class _Caster:
    """Copies a graph node by node, inserting casts to the narrow type `dtype` and back. Use it only once."""

    def __init__(self, graph: Graph, dtype: str, keep: str | None, largest: float | None = None) -> None:
        self._graph = graph
        self._dtype = dtype
        self._largest = largest
        self._is_kept = matcher(keep)
        self._buffers = list(graph.buffers)
        self._groups: list[list[Node]] = []
        """Each group is a node, followed by the casts of what it wrote."""
        self._last_writer: dict[int, int] = {}
        """This maps a buffer to the group that wrote it last."""
        self._casts: dict[tuple[View, int | None], View] = {}
        """This maps a view and its last writer to the cast that was made of that value."""
        self._layouts = {view.buffer: view for view in graph.inputs}
        """This maps a buffer to the view in which it was made."""
        self._layouts |= {view.buffer: view for node in graph.nodes for view in node.outputs if view}

    def cast_matmuls(self, source_dtypes: tuple[str, ...]) -> Graph:
        """Round the operands that the Tensor engine multiplies. Sums stay in FP32, and results keep their type."""
        for node in self._graph.nodes:
            names = () if self._is_kept(node.module) else operator_of(node).multiplied
            chosen = {view for name in names for view in views_in(node.get(name)) if view.dtype in source_dtypes}
            self._add(self._with_narrow_operands(node, chosen - set(node.written)))
        return self._finish(self._graph.outputs)

    def cast_everything(self) -> Graph:
        """Store activations narrow. Inputs, outputs and state keep their type, and are converted at the edge."""
        graph = self._graph
        reinterpreted = reinterpreted_buffers(graph)
        unchangeable = mutated_buffers(graph.nodes) | reinterpreted
        narrowed = self._wide_activations() - reinterpreted
        for buffer in narrowed:
            self._buffers[buffer] = replace(self._buffers[buffer], dtype=self._dtype)

        def retype(view: View) -> View:
            return replace(view, dtype=self._dtype) if view.buffer in narrowed else view

        for original in graph.nodes:
            node = original.with_views(retype)
            is_retyped = node != original
            if self._is_kept(node.module):
                self._add(self._with_wide_operands(node, narrowed) if is_retyped else node)
                continue
            if is_retyped:
                node = replace(self._with_narrow_limits(node), widen=True)
            if not node.is_executor_only:
                wide = {view for view in node.operands if view.dtype == "fp32" and view.shape}
                node = self._with_narrow_operands(node, {view for view in wide if view.buffer not in unchangeable})
            self._add(node)

        outputs = []
        for view in graph.outputs:
            if view.buffer in narrowed:
                writer = self._groups[self._last_writer[view.buffer]][0]
                outputs.append(self._insert_cast(retype(view), "fp32", writer))
            else:
                outputs.append(view)
        return self._finish(tuple(outputs))

    def cast_boundaries(self, widened: set[int]) -> Graph:
        """Insert casts where values enter and leave the kept modules, whose `widened` buffers are in FP32."""
        for node in self._graph.nodes:
            if self._is_kept(node.module) and not node.is_executor_only:
                narrow_buffers = {view.buffer for view in node.operands if view.dtype == self._dtype}
                self._add(self._with_wide_operands(node, narrow_buffers))
            else:
                wide_views = {view for view in node.operands if view.buffer in widened}
                self._add(replace(self._with_narrow_operands(node, wide_views), widen=node.widen))
        no_reader = Node("", {})
        outputs = [self._narrow(view, no_reader) if view.buffer in widened else view for view in self._graph.outputs]
        return self._finish(tuple(outputs))

    def _wide_activations(self) -> set[int]:
        """Return the FP32 activations, apart from the results of kept modules."""
        graph = self._graph
        kept = {view.buffer for node in graph.nodes if self._is_kept(node.module) for view in node.outputs if view}
        return {
            index
            for index, buffer in enumerate(graph.buffers)
            if buffer.kind == "activation" and buffer.dtype == "fp32" and index not in kept
        }

    def _with_wide_operands(self, node: Node, narrow_buffers: set[int]) -> Node:
        """Make a node read FP32 casts of `narrow_buffers`, except of those that it writes."""
        to_widen = {view.buffer for view in node.operands if view.buffer in narrow_buffers}
        to_widen -= {view.buffer for view in node.written}

        def widen(view: View) -> View:
            return self._insert_cast(view, "fp32", node) if view.buffer in to_widen else view

        return replace(node.with_views(widen), widen=True)

    def _with_narrow_operands(self, node: Node, chosen: set[View]) -> Node:
        """Make a node read narrow casts of the `chosen` views."""
        if not chosen:
            return node

        def narrow(view: View) -> View:
            return self._narrow(view, node) if view in chosen else view

        return replace(node.with_views(narrow), widen=True)

    def _with_narrow_limits(self, node: Node) -> Node:
        """Replace FP32's limits by the narrow type's, so that a mask of the lowest value does not round to -Inf."""
        limits = {sign * LARGEST["fp32"]: sign * LARGEST[self._dtype] for sign in (-1, 1)}
        scalars = {name: limits.get(value, value) for name, value in node.arguments.items() if isinstance(value, float)}
        return replace(node, arguments=node.arguments | scalars)

    def _narrow(self, view: View, reader: Node) -> View:
        """Return the narrow form of a view.

        Where possible the whole buffer is cast, once for all its readers, even if only a part of it is read.
        """
        buffer = self._buffers[view.buffer]
        whole = flat_view(self._buffers, view.buffer) if buffer.kind in FIXED_KINDS else self._layouts.get(view.buffer)
        if whole is not None:
            is_dense = whole.span == whole.elements == buffer.elements
            if is_dense and whole.dtype == view.dtype == buffer.dtype:
                return replace(view, buffer=self._cast_once(whole, reader).buffer, dtype=self._dtype)
        return self._cast_once(view, reader)

    def _cast_once(self, view: View, reader: Node) -> View:
        key = view, self._last_writer.get(view.buffer)
        if key not in self._casts:
            self._casts[key] = self._insert_cast(view, self._dtype, reader)
        return self._casts[key]

    def _insert_cast(self, view: View, dtype: str, reader: Node) -> View:
        """Insert a cast straight after the node that wrote the value, where fusion makes it free."""
        fields = inherited(self._buffers, view.buffer)
        result = new_view(self._buffers, view.shape, dtype, like=view.strides, **fields)
        arguments: dict[str, Argument] = {"self": view, "to": dtype, "largest": self._largest}
        writer = self._last_writer.get(view.buffer)
        owner = reader if writer is None else self._groups[writer][0]
        node = Node("neuronscope.cast", arguments, (result,), module=owner.module, source=owner.source)
        if writer is None:
            self._groups.append([node])
        else:
            self._groups[writer].append(node)
        return result

    def _add(self, node: Node) -> None:
        for view in node.written:
            self._last_writer[view.buffer] = len(self._groups)
        self._groups.append([node])

    def _finish(self, outputs: tuple[View, ...]) -> Graph:
        nodes = tuple(node for group in self._groups for node in group)
        return replace(self._graph, buffers=tuple(self._buffers), nodes=nodes, outputs=outputs)
