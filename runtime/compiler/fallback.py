"""Mark the operators that the device cannot run, which fall back to the host."""

from fnmatch import fnmatchcase
from functools import cache

from msgspec.structs import replace

from neuronscope.runtime.graph import Graph, Node, plain_name
from neuronscope.runtime.hardware.device import Device

_WIDE = {"fp64": "float64 values", "complex64": "complex values", "complex128": "complex values"}


def place_on_host(graph: Graph, device: Device) -> Graph:
    @cache
    def lacks(op: str) -> bool:
        names = op, plain_name(op)
        return any(fnmatchcase(name, pattern) for name in names for pattern in device.unsupported_ops)

    def reason(node: Node) -> str | None:
        if node.is_executor_only:
            return None
        if node.declared:
            needs_gpsimd = node.declared.processors and device.is_neuron and "gpsimd" not in device.elements_per_s
            if node.declared.engine == "host" or needs_gpsimd:
                return "no GpSimd engine" if needs_gpsimd else "declared for the host"
        elif device.is_neuron and "dynamic" in node.traits:
            return "data-dependent shape"
        # A Python number arrives as a float64 without axes, and is folded into the instruction.
        for view in (*node.operands, *node.written) if device.is_neuron else ():
            if view.dtype in _WIDE and (view.shape or view.dtype != "fp64"):
                return _WIDE[view.dtype]
        return "no device form" if lacks(node.op) and not node.declared else None

    nodes = tuple(replace(node, host_reason=why) if (why := reason(node)) else node for node in graph.nodes)
    return replace(graph, nodes=nodes)
