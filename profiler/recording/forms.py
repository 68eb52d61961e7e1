"""Tell which programs are shapes of one module."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from neuronscope.profiler.advice.trials import Advised
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.jobs import CallForm
from neuronscope.traces.units import format_count


class _Module(NamedTuple):
    name: str
    weights: frozenset[tuple[str, int, str]]
    """Each weight has its name, its number of elements and its type."""

    @property
    def parameters(self) -> int:
        return sum(elements for _, elements, _ in self.weights)


def forms_of(
    programs: Sequence[Advised], given_names: Sequence[str | None], weight_bytes: Sequence[dict[Hashable, int]]
) -> list[CallForm]:
    """Return each program's form. A given name stands for a module that the program's own name does not tell."""
    modules = [
        _Module(name, frozenset()) if name else _module_of(emulated.graph)
        for emulated, name in zip(programs, given_names, strict=True)
    ]
    names = _distinct_names(modules)
    shares = _shares_held_by_others(modules, weight_bytes)
    variants: dict[Hashable, int] = {}
    forms = []
    for emulated, module in zip(programs, modules, strict=True):
        graph = emulated.graph
        inputs = {
            graph.buffers[view.buffer].name: view for view in graph.inputs if graph.buffers[view.buffer].kind != "cache"
        }
        dtypes = tuple(view.dtype for view in inputs.values())
        variant = (emulated.program.options, dtypes, graph.workload.phase, _flags(graph), len(graph.outputs))
        shapes = {name: view.shape for name, view in inputs.items()}
        number = variants.setdefault(variant, len(variants))
        forms.append(CallForm(module=names[module], variant=number, inputs=shapes, shared_weights=shares[module]))
    return forms


def _shares_held_by_others(
    modules: Sequence[_Module], weight_bytes: Sequence[dict[Hashable, int]]
) -> dict[_Module, float]:
    """Return the share of each module's weights that a larger one holds too, as a model holds its encoder's."""
    bytes_by_module: dict[_Module, dict[Hashable, int]] = {}
    for module, sizes in zip(modules, weight_bytes, strict=True):
        bytes_by_module[module] = bytes_by_module.get(module) or sizes
    shares = {}
    held: set[Hashable] = set()
    for module in sorted(bytes_by_module, key=lambda module: -module.parameters):
        sizes = bytes_by_module[module]
        shares[module] = sum(sizes[address] for address in held & sizes.keys()) / (sum(sizes.values()) or 1)
        held.update(sizes)
    return shares


def _module_of(graph: Graph) -> _Module:
    # The weights are a set, since a training step numbers its buffers in another order than the forward call.
    weights = ((item.name, item.elements, item.dtype) for item in graph.buffers if item.is_parameter and item.name)
    return _Module(graph.name, frozenset(weights))


def _distinct_names(modules: Sequence[_Module]) -> dict[_Module, str]:
    """The largest of a class keeps its name, whichever ran first, so that `diff` never sets a draft beside a target."""
    names = {}
    counts: Counter[str] = Counter()
    for module in sorted(dict.fromkeys(modules), key=lambda module: -module.parameters):
        name = module.name
        if counts[name]:
            name += f" ({format_count(module.parameters)} parameters)"
        counts[name] += 1
        names[module] = name if counts[name] == 1 else f"{name} #{counts[name]}"
    return names


def _flags(graph: Graph) -> Sequence[Hashable]:
    """Return the arguments that choose what a call does. A number may be only a position, so it is not one."""
    tree = graph.input_tree
    named = zip(tree.keys, tree.children, strict=False)
    return tuple(
        (key, child.value) for key, child in named if child.kind == "value" and type(child.value) in (bool, str)
    )
