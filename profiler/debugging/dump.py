"""Collect the tensors that `--dump` asks for."""

from collections import Counter

import torch

from neuronscope.profiler.debugging.execution import is_rounding
from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.ir.graph import Graph, Node
from neuronscope.runtime.ir.patterns import check_patterns, matcher


class Dump:
    """Collects the results of the operators that the patterns choose, and names each by its module and operator."""

    def __init__(self, patterns: str | None, graph: Graph) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._is_chosen = matcher(patterns)
        self._counts: Counter[str] = Counter()
        self._folded_norms = _folded_norms(graph)
        names = {name for node in graph.nodes if not is_rounding(node) for name in self._names(node)}
        check_patterns("--dump", patterns, names)

    def take(self, node: Node, results: Tensors) -> None:
        """Keep a copy of a node's results if it is chosen. A name that recurs gets a number, as in `fc.linear#2`."""
        names = self._names(node)
        if not any(map(self._is_chosen, names)):
            return
        name = "+".join(names)
        for tensor in results:
            self._counts[name] += 1
            key = name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"
            self.tensors[key] = tensor.clone(memory_format=torch.contiguous_format)

    def _names(self, node: Node) -> list[str]:
        """A layer into which a batch norm was folded gives the norm's result, and has both names."""
        _, _, operator = node.op.partition(".")
        names = [f"{node.module}.{operator}".lstrip(".")]
        for view in node.operands:
            if view.buffer in self._folded_norms:
                names.append(f"{self._folded_norms[view.buffer]}.batch_norm")
        return names


def _folded_norms(graph: Graph) -> dict[int, str]:
    """Return the module of each folded batch norm, by the buffers that hold its bias or a rounded form of that."""
    modules = {node.output.buffer: node.module for node in graph.prelude if node.op == "neuronscope.fold_norm_bias"}
    for node in graph.prelude:
        if is_rounding(node) and node["self"].buffer in modules:
            modules[node.output.buffer] = modules[node["self"].buffer]
    return modules
