"""Mark the operators that the device cannot run, which fall back to the host."""

from fnmatch import fnmatchcase
from functools import cache

from msgspec.structs import replace

from neuronscope.runtime.compiler.target import Target
from neuronscope.runtime.ir.graph import Graph, Node, plain_name


def place_on_host(graph: Graph, core: Target) -> Graph:
    """Set `host_reason` on each node that the core cannot run."""

    @cache
    def is_unsupported(op: str) -> bool:
        names = op, plain_name(op)
        return any(fnmatchcase(name, pattern) for name in names for pattern in core.device.unsupported_ops)

    def host_reason(node: Node) -> str | None:
        if node.is_executor_only:
            return None
        if node.declared and node.declared.engine == "host":
            return "declared for the host"
        if core_reason := core.why_on_host(node):
            return core_reason
        if not node.declared and is_unsupported(node.op):
            return "no device form"
        return None

    nodes = []
    for node in graph.nodes:
        reason = host_reason(node)
        nodes.append(replace(node, host_reason=reason) if reason else node)
    return replace(graph, nodes=tuple(nodes))
