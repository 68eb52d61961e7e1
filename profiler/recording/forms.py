"""Tell which programs are shapes of one module."""

from collections import Counter
from collections.abc import Hashable, Sequence

from neuronscope.profiler.advice.trials import Advised
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.jobs import CallForm


class FormNamer:
    """Gives each program its form. A second module of one name becomes `name (2)`."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._counts: Counter[str] = Counter()
        self._variants: dict[Hashable, int] = {}

    def form_of(self, emulated: Advised, module: str | None) -> CallForm:
        graph = emulated.graph
        inputs = {
            graph.buffers[view.buffer].name: view for view in graph.inputs if graph.buffers[view.buffer].kind != "cache"
        }
        dtypes = tuple(view.dtype for view in inputs.values())
        variant = (emulated.program.options, dtypes, graph.workload.phase, _flags(graph), len(graph.outputs))
        return CallForm(
            module=module or self._name_of(graph),
            variant=self._variants.setdefault(variant, len(self._variants)),
            inputs={name: view.shape for name, view in inputs.items()},
        )

    def _name_of(self, graph: Graph) -> str:
        # A training step numbers its buffers in another order than the forward call.
        weights = frozenset((item.name, item.elements, item.dtype) for item in graph.buffers if item.is_parameter)
        key = graph.name, frozenset(weight for weight in weights if weight[0])
        if key not in self._names:
            self._counts[graph.name] += 1
            count = self._counts[graph.name]
            self._names[key] = graph.name if count == 1 else f"{graph.name} ({count})"
        return self._names[key]


def _flags(graph: Graph) -> Sequence[Hashable]:
    """Return the arguments that choose what a call does. A number may be only a position, so it is not one."""
    tree = graph.input_tree
    named = zip(tree.keys, tree.children, strict=False)
    return tuple(
        (key, child.value) for key, child in named if child.kind == "value" and type(child.value) in (bool, str)
    )
