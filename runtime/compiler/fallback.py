"""Mark the operators that the device cannot run, which fall back to the host."""

from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache

from msgspec.structs import replace

from neuronscope.runtime.compiler.target import Target
from neuronscope.runtime.hardware.device import Device, Refusal
from neuronscope.runtime.ir.graph import Graph, Node, plain_name
from neuronscope.runtime.ops import forward_operator_of, operator_of
from neuronscope.runtime.ops.convolution import per_axis
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import FLOATS


def _forward(node: Node) -> Node:
    return node.gradient.forward if node.gradient else node


def _has_integers(node: Node) -> bool:
    """Say whether an operator's result holds integers or booleans. Its indices do not count."""
    return node.output.dtype not in FLOATS


def _exceeds_one(node: Node, setting: str) -> bool:
    return any(step > 1 for step in per_axis(_forward(node).get(setting, 1), 1))


def _dilates_input_and_kernel(node: Node) -> bool:
    """XLA writes a transposed convolution's stride as dilation of the input. So it does for an input's gradient."""
    if node.gradient:
        forward = node.gradient.forward
        spreads_input = forward["transposed"] or forward.operand_names.index("input") in node.gradient.wanted
    else:
        spreads_input = node["transposed"]
    return spreads_input and _exceeds_one(node, "stride") and _exceeds_one(node, "dilation")


def _multiplies_wide_integers(node: Node) -> bool:
    entry = operator_of(node)
    if entry.family != "matmul":
        return False
    return any(node[name].dtype in ("int32", "uint32", "int64", "uint64") for name in entry.factors)


_CONDITIONS: dict[str, Callable[[Node], bool]] = {
    "dynamic shape": lambda node: "dynamic" in node.traits and not node.declared,
    "integers": _has_integers,
    "accumulated integers": lambda node: _has_integers(node) and bool(node.get("reduce") or node.get("accumulate")),
    "dilated": lambda node: _exceeds_one(node, "dilation"),
    "dilated input and kernel": _dilates_input_and_kernel,
    # The right shift of an unsigned type is a logical one, which the compiler accepts.
    "signed and not 32 bits": lambda node: node.output.dtype in ("int8", "int16", "int64"),
    "wide integer factors": _multiplies_wide_integers,
}
"""These are the conditions that an entry of `refusals.toml` can name."""


class _Refusals:
    """Finds the entry of a device's table that refuses an operator."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._table = (*device.refusals, Refusal(reason="no device form", ops=device.unsupported_ops))
        self._entries_for = cache(self._matching_entries)
        # --auto-cast and --quantize stand for AWS's own FP8 type, which is not PyTorch's, although it is held in one.
        self._rounded_buffers = {
            view.buffer
            for node in (*graph.prelude, *graph.nodes)
            if forward_operator_of(node).family == "rounding"
            for view in node.written
        }

    def _matching_entries(self, op: str, dtypes: frozenset[str]) -> list[Refusal]:
        names = op, plain_name(op)
        entries = []
        for refusal in self._table:
            has_name = any(fnmatchcase(name, pattern) for name in names for pattern in refusal.ops)
            has_dtype = not refusal.dtypes or not dtypes.isdisjoint(refusal.dtypes)
            if has_name and has_dtype:
                entries.append(refusal)
        return entries

    def _dtypes(self, node: Node) -> frozenset[str]:
        """Return the types that the model itself gave to an operator's tensors."""
        dtypes = set()
        for view in (*node.operands, *node.written):
            # A Python number arrives as a float64 without axes, and is folded into the instruction.
            is_python_number = view.dtype == "fp64" and not view.shape
            if not is_python_number and view.buffer not in self._rounded_buffers:
                dtypes.add(view.dtype)
        return frozenset(dtypes)

    def of(self, node: Node) -> Refusal | None:
        # An operator with a declared cost is the user's own kernel, so its name says nothing.
        op = "" if node.declared else _forward(node).op
        for refusal in self._entries_for(op, self._dtypes(node)):
            if refusal.when is None or _CONDITIONS[refusal.when](node):
                return refusal
        return None


def place_on_host(graph: Graph, core: Target) -> Graph:
    """Set `host_reason` on each node that the core cannot run, and say what AWS's compiler does with such a model."""
    device = core.device
    refusals = _Refusals(graph, device)
    expert_modules = {node.module for node in graph.nodes if operator_of(node).routes_to_experts}
    refused: list[tuple[Node, Refusal]] = []
    notes = list(_folded_fp8_notes(graph, refusals))
    nodes = []
    for node in graph.nodes:
        # A stand-in is made only of operators that the device runs, whatever its own name.
        if node.is_executor_only or node.host_reason or "stand-in" in _forward(node).traits:
            reason = None
        elif node.declared and node.declared.engine == "host":
            reason = "declared for the host"
        else:
            reason = core.why_on_host(node)
            refusal = None if reason else refusals.of(node)
            if refusal and refusal.spares_routing and node.module in expert_modules and _has_integers(node):
                notes.append(_routing_note(refusal))
            elif refusal:
                refused.append((node, refusal))
                reason = refusal.reason
        nodes.append(replace(node, host_reason=reason) if reason else node)
    if refused and device.refusals:
        notes.append(_refusal_note(refused, device))
    return replace(graph, nodes=tuple(nodes)).noting(*dict.fromkeys(notes))


def _routing_note(refusal: Refusal) -> Note:
    return Note(
        "The sort that groups tokens by expert is timed on the device, as a stand-in for the routing of AWS's own "
        f"expert layers. AWS's compiler would refuse it as written ({refusal.code})."
    )


def _folded_fp8_notes(graph: Graph, refusals: _Refusals) -> Iterator[Note]:
    """Warn of FP8 weights that are widened on loading here. A traced model would hand them to the compiler."""
    for node in graph.prelude:
        refusal = refusals.of(node)
        if refusal and refusal.code and any(dtype.startswith("fp8") for dtype in refusal.dtypes):
            yield Note.warning(
                f"AWS's compiler refuses {refusal.reason} ({refusal.code}), which this model's constants hold. "
                "They are converted on loading here; on AWS, convert them before tracing."
            )


def _refusal_note(refused: Iterable[tuple[Node, Refusal]], device: Device) -> Note:
    if device.has_older_compiler:
        return Note(
            f"{device.chip} has an older compiler, which is assumed to leave to the host what the newer one refuses."
        )
    first_ops: dict[tuple[str, str | None], str] = {}
    for node, refusal in refused:
        first_ops.setdefault((refusal.reason, refusal.code), node.op.removeprefix("aten."))
    causes = ", ".join(f"{op} ({code or 'assumed'}: {reason})" for (reason, code), op in first_ops.items())
    return Note.warning(
        f"AWS's compiler refuses {causes}. On AWS this model fails to compile, unless partitioning is asked for with "
        "`partitioner_config`. The times here assume that it is, and that the host runs what is refused."
    )
