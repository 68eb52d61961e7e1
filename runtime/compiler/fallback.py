"""Mark the operators that the device cannot run, which fall back to the host."""

from fnmatch import fnmatchcase
from functools import cache

from msgspec.structs import replace

from neuronscope.runtime.compiler.target import Target
from neuronscope.runtime.ir.graph import Graph, Node, plain_name


def place_on_host(graph: Graph, core: Target) -> Graph:
    @cache
    def lacks(op: str) -> bool:
        names = op, plain_name(op)
        return any(fnmatchcase(name, pattern) for name in names for pattern in core.device.unsupported_ops)

    def reason(node: Node) -> str | None:
        if node.is_executor_only:
            return None
        if node.declared and node.declared.engine == "host":
            return "declared for the host"
        if limit := core.why_on_host(node):
            return limit
        if not node.declared and lacks(node.op):
            return "no device form"
        return None

    nodes = tuple(replace(node, host_reason=why) if (why := reason(node)) else node for node in graph.nodes)
    return replace(graph, nodes=nodes)
