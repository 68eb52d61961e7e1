"""Divide a program's time among kinds of work, so that its error band can follow from what was measured."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from neuronscope.runtime.compiler.fuse import CountedNode, Kernel, template_of
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.critical_path import blame_kernels
from neuronscope.runtime.emulator.execution import Execution
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph
from neuronscope.runtime.ir.mesh import Group
from neuronscope.runtime.ops import forward_operator_of
from neuronscope.runtime.ops.work import ElementPass, Matmul

OVERHEAD = "launches and host copies"
FEW_RANKS = 8
"""Measured collectives fall into two groups: among at most this many ranks, and among 24 or more."""
LOOP_CALLS = 32
"""An operator that one line of one module calls this often is in a Python loop, which AWS's compiler unrolls."""


def shares_by_kind(program: Program, works: Sequence[Sequence[KernelWork]], execution: Execution) -> dict[str, float]:
    """Return each kind's share of the time of one call. The shares add up to 1."""
    times_ns: dict[str, float] = defaultdict(float)
    nodes = [counted.node for stage in program.stages for kernel in stage.kernels for counted in kernel]
    calls = Counter((node.op, node.module, node.source) for node in nodes if node.source)
    known_kinds: dict[tuple[int, KernelWork, bool], dict[str, float]] = {}
    for number, stage in enumerate(program.stages):
        blames = blame_kernels(execution.schedules[number])
        for index, (kernel, work, blame) in enumerate(zip(stage.kernels, works[number], blames, strict=True)):
            time_ns = blame.time_ns * len(execution.starts_of(number, index))
            node = kernel[0].node
            if calls[node.op, node.module, node.source] >= LOOP_CALLS:
                times_ns["Python loops"] += time_ns
                continue
            key = template_of(kernel), work, blame.is_dma
            if key not in known_kinds:
                known_kinds[key] = _kernel_kinds(kernel, work, program.graph, waits_for_dma=blame.is_dma)
            for kind, share in known_kinds[key].items():
                times_ns[kind] += share * time_ns

    whole_ns = execution.host_ns + sum(execution.busy_ns)
    times_ns[OVERHEAD] = whole_ns - sum(times_ns.values())
    return {kind: time_ns / whole_ns for kind, time_ns in times_ns.items() if time_ns > 0}


def collective_kind(group: Group) -> str:
    size = f"up to {FEW_RANKS}" if group.ranks <= FEW_RANKS else f"over {FEW_RANKS}"
    return f"collectives among {size} ranks"


def _kernel_kinds(kernel: Kernel, work: KernelWork, graph: Graph, *, waits_for_dma: bool) -> dict[str, float]:
    """Divide one kernel among kinds of work."""
    if work.collective:
        return {collective_kind(work.collective.group): 1.0}
    for counted in kernel:
        for access in counted.reads:
            buffer = graph.buffers[access.view.buffer]
            if buffer.stored_as:
                tensors = "weights" if buffer.kind in FIXED_KINDS else "caches and activations"
                return {_special_kind(counted) or f"{buffer.stored_as} {tensors}": 1.0}

    # The operators share the kernel by their time on the engines, or equally if they use none.
    engine_ns = [0.0] * len(kernel)
    for step in work.steps:
        engine_ns[step.position] += step.ideal_ns
    total_ns = sum(engine_ns)
    shares: dict[str, float] = defaultdict(float)
    for counted, own_ns in zip(kernel, engine_ns, strict=True):
        kind = _special_kind(counted) or ("memory traffic" if waits_for_dma else _common_kind(counted))
        shares[kind] += own_ns / total_ns if total_ns else 1 / len(kernel)
    return shares


def _special_kind(counted: CountedNode) -> str | None:
    """Name work that real software may do quite differently, whether it waits for memory or for an engine."""
    entry = forward_operator_of(counted.node)
    if entry.routes_to_experts:
        return "experts"
    if entry.family == "recurrent":
        return "recurrent layers"
    if entry.family == "convolution" and counted.node.get("transposed"):
        return "transposed convolutions"
    if counted.work.gathered:
        return "lookups and indexed writes"
    for step in counted.work.steps:
        if isinstance(step, Matmul) and step.groups > 1:
            return "depthwise and grouped convolutions"
        if isinstance(step, Matmul) and step.dtype not in ("fp32", "bf16", "fp16"):
            return f"{step.dtype} matmuls"
        if isinstance(step, ElementPass) and step.kind in ("scan", "index"):
            return "scans, sorting and index arithmetic"
    return None


def _common_kind(counted: CountedNode) -> str:
    family = forward_operator_of(counted.node).family
    matmul = next((step for step in counted.work.steps if isinstance(step, Matmul)), None)
    if matmul is None:
        return "element-wise work"
    if matmul.dtype == "fp32":
        return "fp32 matmuls"
    if family == "attention":
        return "flash attention"
    return "convolutions" if family == "convolution" else "16-bit matmuls"
