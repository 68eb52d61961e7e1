"""The trace's `ops` table: each operator's work, and its part of the time. docs/formats.md describes the columns."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from neuronscope.runtime.compiler.fuse import CountedNode, Kernel, template_of
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.critical_path import Blame, blame_kernels
from neuronscope.runtime.emulator.execution import Execution
from neuronscope.runtime.emulator.timing import EngineStep, KernelWork, Timing
from neuronscope.runtime.emulator.traffic import Transfer
from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.work import is_multiplication, split
from neuronscope.traces.schema import COUNT_COLUMNS, OVERHEAD_ROW

Row = dict[str, Any]
_Part = TypeVar("_Part", EngineStep, Transfer)
_MAX_SHAPES_SHOWN = 6


def operator_rows(program: Program, stage: int, works: Sequence[KernelWork], execution: Execution) -> Iterator[Row]:
    """Yield a row for each operator of a stage, in order. The caller numbers the rows."""
    schedule = execution.schedules[stage]
    kernels = program.stages[stage].kernels
    first_kernel = sum(len(earlier.kernels) for earlier in program.stages[:stage])
    is_training = program.graph.workload.phase == "train"
    blames = blame_kernels(schedule)
    known_rows: dict[object, list[Row]] = {}

    for index, (kernel, work, slot) in enumerate(zip(kernels, works, schedule.slots, strict=True)):
        starts_ns = execution.starts_of(stage, index)
        place = {
            "kernel": first_kernel + index,
            "stage": stage,
            "ranks": program.options.ranks,
            "start_ns": starts_ns[0] + slot.start_ns,
            "duration_ns": starts_ns[-1] - starts_ns[0] + slot.end_ns - slot.start_ns,
        }
        blame = blames[index]
        key = template_of(kernel), work, blame.time_ns, blame.is_dma, len(starts_ns)
        if key not in known_rows:
            known_rows[key] = list(_kernel_rows(kernel, work, slot.timing, blame, repeats=len(starts_ns)))
        for operator, row in zip(kernel, known_rows[key], strict=True):
            step_part = _step_part(operator) if is_training else None
            yield {**row, **place, "module": operator.node.module, "step_part": step_part}


def overhead_row(ops: list[Row], stage: int, execution: Execution, ranks: int) -> Row:
    """Make the row for the time in which a stage is busy outside its operators. The caller numbers its kernel."""
    operators_ns = sum(row["time_ns"] for row in ops if row["stage"] == stage)
    return dict.fromkeys(COUNT_COLUMNS, 0) | {
        "op": OVERHEAD_ROW,
        "module": "",
        "stage": stage,
        "ranks": ranks,
        "limiter": "overhead",
        "start_ns": 0,
        "duration_ns": execution.device_ns,
        "time_ns": execution.busy_ns[stage] - operators_ns,
        "modelled": True,
    }


def _step_part(operator: CountedNode) -> str:
    if operator.work.role == "collective":
        return "collective"
    if "recomputed" in operator.node.traits:
        return "recomputation"
    for part in ("backward", "optimizer"):
        if part in operator.node.traits:
            return part
    return "forward"


def _kernel_rows(kernel: Kernel, work: KernelWork, timing: Timing, blame: Blame, repeats: int) -> Iterator[Row]:
    """Yield the rows of a kernel that runs `repeats` times. Their FLOPs, bytes and times cover all those runs."""
    busy_ns = _busy_ns(len(kernel), work, timing)
    times_ns = _share_time_ns(blame, busy_ns, work, timing)
    is_limited_by_dma = blame.is_dma and not work.collective
    engines = _busiest_engines(busy_ns)
    steps, transfers = _by_position(work.steps, len(kernel)), _by_position(work.transfers, len(kernel))
    for position, operator in enumerate(kernel):
        node = operator.node
        engine, engine_dtype = _own_engine(steps[position])
        counts = _counts(operator, steps[position], transfers[position], engine)
        row: Row = {name: None if count is None else count * repeats for name, count in counts.items()}
        yield row | {
            "op": node.op,
            "source": node.source or None,
            "shapes": _describe_shapes(node),
            "dtype": _computing_dtype(operator),
            "engine": engine,
            "engine_dtype": engine_dtype,
            "limiter": "dma" if is_limited_by_dma else engines[position],
            "time_ns": times_ns[position] * repeats,
            "modelled": operator.work.modelled,
            "host_reason": node.host_reason,
        }


def _by_position(parts: Sequence[_Part], operators: int) -> list[list[_Part]]:
    """Return each operator's own steps or transfers."""
    own: list[list[_Part]] = [[] for _ in range(operators)]
    for part in parts:
        own[part.position].append(part)
    return own


def _share_time_ns(blame: Blame, busy_ns: list[Counter[str]], work: KernelWork, timing: Timing) -> list[int]:
    """Divide a kernel's time among its operators.

    A matmul first gets all its time on the Tensor engine, so that what overlaps it cannot make it seem faster than
    the peak. The rest goes by how long each operator keeps the other limiting hardware busy.
    """
    tensor_ns = [by_engine["tensor"] for by_engine in busy_ns]
    other_ns = [by_engine.total() - by_engine["tensor"] for by_engine in busy_ns]
    if blame.is_dma:
        for transfer, duration_ns in zip(work.transfers, timing.transfer_ns, strict=True):
            other_ns[transfer.position] += duration_ns
    first_ns = min(blame.time_ns, sum(tensor_ns))
    parts_ns = zip(split(first_ns, tensor_ns), split(blame.time_ns - first_ns, other_ns), strict=True)
    return [first + rest for first, rest in parts_ns]


def _own_engine(steps: list[EngineStep]) -> tuple[str | None, str | None]:
    """Return the engine under whose roof an operator lies, and the type of its longest step there.

    That is Tensor for any operator with a matmul, and otherwise the engine that spends longest on its arithmetic.
    """
    arithmetic_ns: dict[str, float] = defaultdict(float)
    for step in steps:
        if step.flops:
            arithmetic_ns[step.engine] += step.ideal_ns
    if not arithmetic_ns:
        return None, None
    engine = "tensor" if "tensor" in arithmetic_ns else max(arithmetic_ns, key=arithmetic_ns.__getitem__)
    own_steps = [step for step in steps if step.engine == engine and step.flops]
    return engine, max(own_steps, key=lambda step: step.ideal_ns).dtype


def _busy_ns(operators: int, work: KernelWork, timing: Timing) -> list[Counter[str]]:
    """Return how long each operator of a kernel keeps each engine busy."""
    busy_ns: list[Counter[str]] = [Counter() for _ in range(operators)]
    for step, (start_ns, end_ns) in zip(work.steps, timing.step_spans_ns, strict=True):
        busy_ns[step.position][step.engine] += end_ns - start_ns
    return busy_ns


def _busiest_engines(busy_ns: list[Counter[str]]) -> list[str]:
    """Name each operator's busiest engine. One that uses none takes its kernel's, and failing that, DMA."""
    kernel_ns = sum(busy_ns, Counter[str]())
    kernel_engine = max(kernel_ns, key=kernel_ns.__getitem__, default="dma")
    return [max(by_engine, key=by_engine.__getitem__, default=kernel_engine) for by_engine in busy_ns]


def _counts(
    operator: CountedNode, steps: list[EngineStep], transfers: list[Transfer], own_engine: str | None
) -> dict[str, int | None]:
    """Return the `COUNT_COLUMNS` of one run of an operator. Its FLOPs are unknown if it has no cost rule."""
    is_modelled = operator.work.modelled
    return {
        "model_flops": round(operator.work.model_flops * operator.node.unique_share) if is_modelled else None,
        "flops": operator.work.flops if is_modelled else None,
        "engine_flops": sum(step.flops for step in steps if step.engine == own_engine),
        "tensor_flops": sum(step.flops for step in steps if step.engine == "tensor"),
        "padded_flops": sum(step.padded_flops for step in steps),
        "min_bytes": sum(access.size_bytes for access in (*operator.reads, *operator.writes)),
        "hbm_bytes": sum(transfer.size_bytes for transfer in transfers),
        "weight_bytes": sum(transfer.size_bytes for transfer in transfers if transfer.kind == "weights"),
        "cache_bytes": sum(transfer.size_bytes for transfer in transfers if transfer.kind == "cache"),
        "spill_bytes": sum(transfer.size_bytes for transfer in transfers if transfer.kind == "activations"),
        "written_bytes": sum(transfer.size_bytes for transfer in transfers if transfer.is_store),
    }


def _computing_dtype(operator: CountedNode) -> str:
    """Return the type of an operator's first matmul, or that of its result if it has none."""
    for step in operator.work.steps:
        if is_multiplication(step):
            return step.dtype
    return operator.node.output.dtype


def _describe_shapes(node: Node) -> str:
    """Write out the operands and the first result, as in `fp32[2, 3], fp32[3, 5] → fp32[2, 5]`."""
    text = ", ".join(map(str, node.operands[:_MAX_SHAPES_SHOWN]))
    if len(node.operands) > _MAX_SHAPES_SHOWN:
        text += ", …"
    if node.written:
        text += f" → {node.output}"
    return text
